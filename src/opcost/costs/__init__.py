"""The cost record, and the conventions that turn it into FLOPs. This package imports no torch."""

from opcost.costs.conventions import CONVENTIONS, SPECIAL_FUNCTIONS, Convention, ConventionLike
from opcost.costs.record import Cost

__all__ = ["CONVENTIONS", "SPECIAL_FUNCTIONS", "Convention", "ConventionLike", "Cost"]
