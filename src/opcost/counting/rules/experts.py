"""Cost rules for grouped products, by which a mixture of experts sends each row to one expert's matrix."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from opcost.costs import Cost
from opcost.counting import known_values
from opcost.counting.assumptions import BALANCED_ROUTING
from opcost.counting.registry import formula
from opcost.counting.rules.common import Results, count_given, with_bytes, work
from opcost.counting.rules.products import macs, values_per_element
from opcost.runtime.tensors import distinct_bytes, size, tensors_in

_WORDS = (
    "m n k MACs, where each row or column goes to one group only. The matrix of an empty group isn't read"
)


def _groups_in_use(ends: Tensor, rows: int) -> int:
    """Count the groups that get at least one row. ``ends`` holds the row at which each group ends."""
    if (values := known_values.values_of(ends)) is None:
        known_values.note(BALANCED_ROUTING)
        return min(ends.numel(), rows)
    return len(set(values.tolist()) - {0})


def _with_used_bytes(
    cost: Cost, a: Tensor, b: Tensor, ends: Tensor | None, operands: Any, out: Results
) -> Cost:
    """Return ``cost`` with its bytes. The stacked matrices, scales and biases of empty groups aren't read."""
    if ends is None or a.dim() == b.dim() or not ends.numel():
        return cost
    flat, groups = (a if a.dim() == 2 else b), ends.numel()
    used = _groups_in_use(ends, a.size(0) if flat is a else b.size(1))
    stacked: list[Tensor] = []
    others: list[Tensor] = []
    for tensor in tensors_in(*operands):
        if tensor is not flat and tensor.dim() > 1 and tensor.size(0) == groups:
            stacked.append(tensor)
        else:
            others.append(tensor)
    return with_bytes(cost, reads=others, writes=out, extra=distinct_bytes(stacked) * used // groups)


def _product(a: Tensor, b: Tensor) -> Cost:
    groups = a.size(0) if a.dim() == b.dim() == 3 else 1
    return macs(groups * a.size(-2) * a.size(-1) * b.size(-1), a) * values_per_element(a)


@formula("_grouped_mm transformers.grouped_mm_fallback", f"{_WORDS}; and the bias", by_shape=False)
def grouped_product(
    a: Tensor, b: Tensor, *, offs: Tensor | None, bias: Tensor | None = None, out: Tensor
) -> Cost:
    cost = _product(a, b) + work(size(out) * count_given(bias))
    return _with_used_bytes(cost, a, b, offs, [a, b, offs, bias], out)


@formula(
    "transformers.grouped_mm_fallback_backward",
    "a grouped product for each of the two gradients",
    by_shape=False,
)
def grouped_gradients(*, arguments: dict[str, Any], out: Results) -> Cost:
    x, weight = arguments["input"], arguments["weight"]
    return _with_used_bytes(_product(x, weight) * 2, x, weight, arguments["offs"], arguments.values(), out)


@formula(
    "_scaled_grouped_mm _scaled_grouped_mm_v2",
    "a grouped product, and two scalings for each result",
    by_shape=False,
)
def scaled_grouped_product(a: Tensor, b: Tensor, *, arguments: dict[str, Any], out: Tensor) -> Cost:
    cost = _product(a, b) + work(size(out) * (2 + count_given(arguments["bias"])))
    return _with_used_bytes(cost, a, b, arguments["offs"], arguments.values(), out)
