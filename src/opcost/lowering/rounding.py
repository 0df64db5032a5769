"""Round each operator's 16-bit result as eager torch does, since a program can tell when that is skipped.

`isinf(a + b)` sees an overflow, and a Kahan sum measures the rounding error itself. Only the roundings that
change nothing are left out.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

from opcost.compiler.elementary import maximum, with_gradient_of
from opcost.compiler.graph import Node, round_to
from opcost.lowering.fragment import leaves, map_leaves
from opcost.lowering.values import HALF_DTYPES, dtype_name

R = TypeVar("R")
# Each of these gives one of its operands' values, at most with another sign or without its fraction.
_SELECTING = ("neg", "abs", "floor", "where", "max", "mirror", "detach")


def rounded(node: Node, dtype: torch.dtype, exact: Collection[Node]) -> Node:
    """Return an operator's result as a tensor of `dtype` holds it. The nodes in `exact` need no rounding."""
    if dtype not in HALF_DTYPES or _is_exact(node, dtype_name(dtype), exact):
        return node
    return round_to(node, dtype_name(dtype))


def _is_exact(node: Node, dtype: str, exact: Collection[Node]) -> bool:
    """Return whether a 16-bit dtype is sure to hold every value of an expression."""
    if node in exact or node.compute_dtype == "bool":
        return True
    if node.op == "const":
        return abs(node.attr) in (0, 1, math.inf)
    if node.op in _SELECTING or node.attr in (maximum, with_gradient_of):
        return all(_is_exact(arg, dtype, exact) for arg in node.args)
    return node.op == "round" and node.attr == dtype


def before_store(node: Node, dtype: torch.dtype) -> Node:
    """Return a kernel's result without its last rounding, which storing it does anyway."""
    return node.args[0] if node.op == "round" and node.attr == dtype_name(dtype) else node


def rounding_once(function: Callable[..., R]) -> Callable[..., R]:
    """Make a function of several operators compute in float32, and round only its results to 16 bits."""

    @wraps(function)
    def widened(*args: Any, **kwargs: Any) -> Any:
        floats = [x for x in leaves(args) if isinstance(x, Tensor) and x.is_floating_point()]
        # As in torch's promotion, a tensor with no dimensions decides only if no other can.
        dtypes = {x.dtype for x in floats if x.dim()} or {x.dtype for x in floats}
        result = function(*map_leaves(args, to_float32), **kwargs)
        if len(dtypes) > 1 or dtypes.isdisjoint(HALF_DTYPES):
            return result
        [dtype] = dtypes
        return map_leaves(result, lambda y: y.to(dtype) if isinstance(y, Tensor) else y)

    return widened


def is_autocast(x: Tensor) -> bool:
    """Return whether autocast is on for a tensor's device."""
    return torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type)


def to_float32(value: R) -> R | Tensor:
    """Widen a 16-bit tensor, and return anything else as it is."""
    return value.float() if isinstance(value, Tensor) and value.dtype in HALF_DTYPES else value
