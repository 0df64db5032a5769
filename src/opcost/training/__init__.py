"""Measuring a training run as it goes."""

from opcost.training.meter import Meter

__all__ = ["Meter"]
