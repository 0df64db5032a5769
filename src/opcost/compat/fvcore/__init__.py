"""fvcore.nn's interface: ``from opcost.compat.fvcore import FlopCountAnalysis``. Its flops are MACs."""

from opcost.compat.fvcore.analysis import FlopCountAnalysis, flop_count
from opcost.compat.fvcore.tables import flop_count_table, parameter_count, parameter_count_table

__all__ = ["FlopCountAnalysis", "flop_count", "flop_count_table", "parameter_count", "parameter_count_table"]
