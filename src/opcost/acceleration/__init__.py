"""Capturing a model's graphs, checking and timing them, and putting them in its place."""

from opcost.acceleration.interface import Acceleration, accelerate

__all__ = ["Acceleration", "accelerate"]
