"""Rules for ATen's views, and for the copies that only rearrange elements.

A view costs nothing in a kernel: its rule only says which axes each dimension of the result has.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from opcost.compiler.graph import Node, cast, equal, where
from opcost.compiler.program import Dims
from opcost.lowering.indexing import INDEXING, cat_by_padding
from opcost.lowering.pointwise import convert
from opcost.lowering.values import OpContext, TensorExpr

MAX_SELECTED_PARTS = 4  # A `cat` that selects among its parts computes all of them at each element.
SLICES = frozenset(("slice", "select", "split", "split_with_sizes", "unbind"))
"""The views of part of a tensor. The kernel is given that part as an input of its own."""


def _reshape(c: OpContext, x: TensorExpr, *_: object) -> Dims:
    return c.scope.axes.regroup(x.dims, c.shape)


def _permute(c: OpContext, x: TensorExpr, order: Sequence[int]) -> Dims:
    return tuple(x.dims[position] for position in order)


def _transpose(c: OpContext, x: TensorExpr, first: int = 0, second: int = -1) -> Dims:
    dims = list(x.dims)
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return tuple(dims)


def _unsqueeze(c: OpContext, x: TensorExpr, position: int) -> Dims:
    position %= len(x.dims) + 1
    return (*x.dims[:position], (), *x.dims[position:])


def _expand(c: OpContext, x: TensorExpr, *_: object, **__: object) -> Dims:
    return c.scope.axes.broadcast(x.dims, c.scope.axes.fresh(c.shape))


def _repeat(c: OpContext, x: TensorExpr, counts: Sequence[int]) -> tuple[Node, Dims]:
    """Lower `repeat` by giving each repeated dimension an outer axis, along which the value is constant."""
    padded = ((),) * (len(counts) - len(x.dims)) + x.dims
    dims = []
    for count, dim in zip(counts, padded, strict=True):
        dims.append(dim if count == 1 else (c.scope.axes.new(count), *dim))
    return x.node, tuple(dims)


def _cat(c: OpContext, parts: Sequence[TensorExpr], dim: int = 0) -> tuple[Node, Dims]:
    """Lower `cat`. A few parts of one shape get one more axis, and the position along it selects the part."""
    axes = c.scope.axes
    if len({tuple(map(axes.size, part.dims)) for part in parts}) > 1 or len(parts) > MAX_SELECTED_PARTS:
        return cat_by_padding(c, parts, dim)
    dims = list(axes.broadcast(*(part.dims for part in parts)))
    choice = axes.new(len(parts))
    dims[dim] = (choice, *dims[dim])
    position = c.scope.positions((choice,))
    *others, node = [cast(convert(c, part), c.compute_dtype) for part in parts]
    for index, other in enumerate(others):
        node = where(equal(position, index), other, node)
    return node, tuple(dims)


def _triangle(keep: Callable[[Node, Node], Node]) -> Callable[..., tuple[Node, Dims]]:
    """Make the rule for `tril` or `triu`, which keeps the elements where `keep(column - row, diagonal)`."""

    def rule(c: OpContext, x: TensorExpr, diagonal: int = 0) -> tuple[Node, Dims]:
        row, column = map(c.scope.positions, x.dims[-2:])
        kept = keep(column - row, c.number(diagonal))
        if x.node.compute_dtype == "bool":
            return x.node & kept, x.dims
        return where(kept, x.node, 0), x.dims

    return rule


def _same(c: OpContext, x: TensorExpr, *_: object) -> Dims:
    return x.dims


VIEWS: dict[str, Callable[..., Dims]] = {
    "view.default": _reshape,
    "_unsafe_view": _reshape,
    "_reshape_alias": _reshape,
    "squeeze": _reshape,
    "unsqueeze": _unsqueeze,
    "permute": _permute,
    "transpose": _transpose,
    "t": _transpose,
    "expand": _expand,
    "alias": _same,
    "detach": _same,
}
DATA_MOVEMENT: dict[str, Callable[..., tuple[Node, Dims]]] = {
    **INDEXING,
    "repeat": _repeat,
    "cat": _cat,
    "tril": _triangle(operator.le),
    "triu": _triangle(operator.ge),
}
"""The operators that copy elements to new positions. Each rule returns an expression and its dims."""
