"""The cost record and the conventions that price it in FLOPs. Imports no torch."""

from opcost.costs.conventions import CONVENTIONS, SPECIAL_FUNCTIONS, Convention, ConventionLike
from opcost.costs.record import Cost

__all__ = ["CONVENTIONS", "SPECIAL_FUNCTIONS", "Convention", "ConventionLike", "Cost"]
