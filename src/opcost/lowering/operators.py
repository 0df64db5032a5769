"""The ATen operators that kernels take, gathered from their families."""

from __future__ import annotations

from functools import cache
from typing import Any

from opcost.lowering.pointwise import POINTWISE
from opcost.lowering.products import PRODUCTS
from opcost.lowering.reductions import REDUCTIONS
from opcost.lowering.views import DATA_MOVEMENT, SLICES, VIEWS
from opcost.torch_private.dispatch import schema_of

COMPUTE_OPS = frozenset((*POINTWISE, *REDUCTIONS, *DATA_MOVEMENT))
"""The names of the operators that kernels compute, as opposed to views and products."""
_NAMES = COMPUTE_OPS | {*VIEWS, *SLICES, *PRODUCTS}


@cache
def name_of(op: Any) -> str:
    """Return an operator's name in the rule tables, such as `add` for both `add.Tensor` and `add_.Scalar`.

    The name has the overload, as in `max.dim`, only if a table lists that overload.
    """
    schema = schema_of(op)
    name = schema.name.removeprefix("aten.")
    name = name.removesuffix("_") if schema.writes and not name.endswith("__") else name
    exact = f"{name}.{schema.overload}"
    return exact if exact in _NAMES else name


def supports(op: Any) -> bool:
    """Return whether an ATen overload can be part of an elementwise or reducing kernel."""
    name = name_of(op)
    known = name in COMPUTE_OPS or name in VIEWS or name in SLICES
    return known and not any(p.written and p.keyword_only for p in schema_of(op).parameters)
