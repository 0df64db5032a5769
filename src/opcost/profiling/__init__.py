"""Timing operators, and finding those that run slower than their cost allows."""

from opcost.profiling.profiler import profile

__all__ = ["profile"]
