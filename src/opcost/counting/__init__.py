"""Counting what each operator costs."""

from opcost.costs import Cost
from opcost.counting.counter import Counter, count
from opcost.counting.registry import rule

__all__ = ["Cost", "Counter", "count", "rule"]
