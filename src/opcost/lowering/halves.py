"""Read the halves of a tensor from the whole tensor, in a kernel that reads the whole too.

A rotary embedding adds x to a `cat` of x's halves. As three inputs, these would get three gradients, which
torch would then join and add. As one input, which is also read mirrored, they get one gradient in one pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from opcost.compiler.graph import Node, equal, substitute, walk, where
from opcost.lowering.fragment import AtenCall
from opcost.lowering.inputs import InputTable
from opcost.lowering.operators import name_of
from opcost.lowering.values import TensorExpr
from opcost.torch_private.dispatch import schema_of


class Half(NamedTuple):
    """The first or the second half of a tensor along a dimension, or its even or its odd elements."""

    part: TensorExpr
    whole: TensorExpr
    dim: int
    number: int
    """Which half this is, 0 or 1."""
    interleaved: bool


def as_half(part: TensorExpr, whole: TensorExpr, call: AtenCall, index: int) -> list[Half]:
    """Return result `index` of a slice or a split as a list of one `Half`, or [] if it is some other part."""
    name = name_of(call.op)
    if name not in ("slice", "split", "split_with_sizes"):
        return []
    given = schema_of(call.op).bind(call.args, call.kwargs)
    dim = given["dim"] % len(whole.dims)
    length, size = call.args[0].spec.shape[dim], call.results[index].spec.shape[dim]
    if size * 2 != length:
        return []
    if name != "slice":
        return [Half(part, whole, dim, index, False)] if len(call.results) == 2 else []
    starts = {1: (0, size), 2: (0, 1)}.get(given["step"], ())
    start = given["start"] or 0
    if isinstance(start, int) and start < 0:
        start = start + length
    return [Half(part, whole, dim, starts.index(start), given["step"] == 2)] if start in starts else []


def read_from_wholes(results: Sequence[Node], halves: Sequence[Half], table: InputTable) -> Sequence[Node]:
    """Rewrite `results` to read each half from its whole tensor, where their axes line up."""
    if not halves:
        return results
    used = set(walk(results))
    swaps = {}
    for part, whole, dim, number, interleaved in halves:
        own = list(map(table.axes.resolve, part.dims))
        dims = list(map(table.axes.resolve, whole.dims))
        if not (part.node in used and whole.node in used and dims[dim]):
            continue
        # `pair` is the axis of size 2 that chooses between the halves.
        if interleaved:
            pair = dims[dim][-1:]
            own[dim] = own[dim] + pair
        else:
            pair = dims[dim][:1]
            own[dim] = pair + own[dim]
        if own == dims:
            opposite = Node("mirror", (whole.node,), whole.node.compute_dtype, frozenset(pair))
            swaps[part.node] = where(equal(table.positions(pair), number), whole.node, opposite)
    return substitute(results, swaps) if swaps else results
