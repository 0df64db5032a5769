"""The ATen operators that kernels take, gathered from their families."""

from __future__ import annotations

from functools import cache

import torch

from opcost.lowering.pointwise import POINTWISE
from opcost.lowering.products import PRODUCTS
from opcost.lowering.reductions import REDUCTIONS
from opcost.lowering.views import DATA_MOVEMENT, SLICES, VIEWS
from opcost.torch_private.dispatch import Operator, schema_of

COMPUTE_OPS = frozenset((*POINTWISE, *REDUCTIONS, *DATA_MOVEMENT))
"""The names of the operators that kernels compute, as opposed to views and products."""
_NAMES = COMPUTE_OPS | {*VIEWS, *SLICES, *PRODUCTS}


@cache
def name_of(op: object) -> str:
    """Return an operator's name in the rule tables, such as `add` for both `add.Tensor` and `add_.Scalar`.

    The name has the overload, as in `max.dim`, only if a table lists that overload.
    """
    schema = schema_of(op)
    name = schema.name.removeprefix("aten.")
    if schema.writes and not name.endswith("__"):
        name = name.removesuffix("_")
    exact = f"{name}.{schema.overload}"
    return exact if exact in _NAMES else name


def has_tag(op: Operator, tag: torch.Tag) -> bool:
    """Return whether an ATen overload has one of torch's tags. A higher-order operator has none."""
    return tag in getattr(op, "tags", ())


def is_random(op: Operator) -> bool:
    return has_tag(op, torch.Tag.nondeterministic_seeded)


def supports(op: object) -> bool:
    """Return whether an ATen overload can be part of an elementwise or reducing kernel."""
    name = name_of(op)
    known = name in COMPUTE_OPS or name in VIEWS or name in SLICES
    return known and not schema_of(op).has_out
