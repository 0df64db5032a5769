"""Counting what each operator costs."""

from opcost.costs import Cost
from opcost.counting import kernels as kernels  # Importing it registers the rule for our own kernels.
from opcost.counting.counter import Counter, count
from opcost.counting.explanation import explain
from opcost.counting.registry import rule

__all__ = ["Cost", "Counter", "count", "explain", "rule"]
