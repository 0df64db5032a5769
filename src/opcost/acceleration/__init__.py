"""Finding, checking, timing, swapping and restoring the modules that a generated kernel runs faster."""

from opcost.acceleration.accelerator import accelerate
from opcost.acceleration.result import Acceleration

__all__ = ["Acceleration", "accelerate"]
