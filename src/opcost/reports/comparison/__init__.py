"""Several reports side by side, a row for each: the table of a paper."""

from opcost.reports.comparison.interface import Comparison, table

__all__ = ["Comparison", "table"]
