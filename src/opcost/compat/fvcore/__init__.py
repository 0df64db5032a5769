"""fvcore.nn's interface: ``from opcost.compat.fvcore import FlopCountAnalysis``. Its flops are MACs.

Norms, pooling and resampling have no MACs, so they count 0, while attention and recurrent layers do count. A
handle of None turns an operator's count off, where fvcore leaves its built-in handle in force.

``set_op_handle`` takes existing handles, for an operator ("aten::add") or an autograd Function
("prim::PythonOp.Name"). Nothing is traced, so a handle gets imitations of TorchScript's values, with
``isCompleteTensor()``, ``type().sizes()``, ``toIValue()``, ``node().inputs()`` and ``debugName()``.
"""

from opcost.compat.fvcore import jit_handles as jit_handles
from opcost.compat.fvcore.analysis import (
    ActivationCountAnalysis,
    FlopCountAnalysis,
    activation_count,
    flop_count,
)
from opcost.compat.fvcore.tables import (
    flop_count_str,
    flop_count_table,
    parameter_count,
    parameter_count_table,
)

__all__ = [
    "ActivationCountAnalysis",
    "FlopCountAnalysis",
    "activation_count",
    "flop_count",
    "flop_count_str",
    "flop_count_table",
    "parameter_count",
    "parameter_count_table",
]
