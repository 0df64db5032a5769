"""Rules for the operators that read a tensor at other positions: pads, rolls, flips, pools and gathers.

Each rule mirrors its operator's signature, and describes the read as an index map (`compiler.indexing`). The
tensor has to be in memory, so the work that computes it belongs to an earlier kernel.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce

import torch

from opcost.compiler.graph import Node, at_least, at_most, cast
from opcost.compiler.indexing import Boundary, DimMap, IndexMap, IndexMode
from opcost.compiler.program import Dims
from opcost.lowering.pointwise import convert
from opcost.lowering.refusals import Refusal, Unsupported
from opcost.lowering.sizes import Size, quotient
from opcost.lowering.values import Number, OpContext, TensorExpr

MAX_LOADS = 27  # One element of a result may read this many, enough for a 5x5 or a 3x3x3 window.
MAX_PADDED_PARTS = 8  # `cat_by_padding` takes up to this many tensors.


def _dim_map(
    c: OpContext, x: TensorExpr, dim: int, mapping: IndexMode, shift: Size = 0, *window: int
) -> DimMap:
    """Describe how dimension `dim` of `x` is read. `window` is a pool's stride and width."""
    length = c.scope.axes.size(x.dims[dim])
    from_end = dim % len(x.dims) - len(x.dims)
    return DimMap(from_end, mapping, c.number(length).attr, c.number(shift).attr, *window)


def _read(c: OpContext, x: TensorExpr, dims: Sequence[DimMap], fill: Node | None = None) -> TensorExpr:
    """Read `x` through these dimension maps. Positions that lie outside `x` get the number `fill`."""
    if math.prod(along.piece_count for along in dims) > MAX_LOADS:
        raise Unsupported(Refusal.ARGUMENTS, f"reads more than {MAX_LOADS} elements for each result")
    if not dims:
        return x
    return c.scope.read_mapped(c, x, IndexMap(tuple(dims), None if fill is None else fill.attr), None)


def _pad(
    mapping: Boundary, c: OpContext, x: TensorExpr, pad: Sequence[Size], value: Number = 0
) -> tuple[Node, Dims]:
    if mapping != "constant" and not all(isinstance(size, int) and size >= 0 for size in pad):
        raise Unsupported(Refusal.ARGUMENTS, "both crops and pads")
    if (
        c.dtype.is_floating_point
        and isinstance(value, int | float)
        and torch.finfo(c.dtype).max < abs(value) < math.inf
    ):
        raise Unsupported(Refusal.ARGUMENTS, "has a value that overflows the dtype")
    sides = list(enumerate(zip(pad[::2], pad[1::2], strict=True), 1))
    for back, pair in sides:
        # torch raises if more is cropped than there is. A symbolic size is at least 2.
        length = c.scope.axes.size(x.dims[-back])
        cropped = -sum(size for size in pair if isinstance(size, int) and size < 0)
        if cropped > (length if isinstance(length, int) else 2):
            raise Unsupported(Refusal.ARGUMENTS, "may crop more than the tensor has")
    dims = [_dim_map(c, x, -back, mapping, front) for back, (front, end) in sides if (front, end) != (0, 0)]
    return _read(c, x, dims, c.number(value) if mapping == "constant" else None)[:2]


def _roll(c: OpContext, x: TensorExpr, shifts: Sequence[Size], dims: Sequence[int] = ()) -> tuple[Node, Dims]:
    if not dims or len({dim % len(x.dims) for dim in dims}) < len(dims):
        raise Unsupported(Refusal.ARGUMENTS, "rolls along no dimension, or along one twice")
    if any(isinstance(shift, int) and abs(shift) > 2**53 for shift in shifts):
        raise Unsupported(Refusal.ARGUMENTS, "has a shift that is too large for a kernel's numbers")
    maps = [_dim_map(c, x, dim, "roll", shift) for shift, dim in zip(shifts, dims, strict=True)]
    return _read(c, x, maps)[:2]


def _flip(c: OpContext, x: TensorExpr, dims: Sequence[int]) -> tuple[Node, Dims]:
    """Lower `flip`. The same kernel may compute its operand, and then reads its inputs in reverse."""
    axes = frozenset(axis for dim in dims if x.dims for axis in x.dims[dim])
    return Node("mirror", (x.node,), x.node.compute_dtype, axes), x.dims


def _gather(
    c: OpContext, x: TensorExpr, dim: int, index: TensorExpr, sparse_grad: bool = False
) -> tuple[Node, Dims]:
    """Lower `gather`. An index out of range reads nothing, and the decomposition's check raises for it."""
    if not c.dtype.is_floating_point:  # The decomposition checks no indices for these.
        raise Unsupported(Refusal.DTYPE, "gathers booleans")
    others = [at for at in range(len(x.dims)) if at != dim % len(x.dims)]
    if sparse_grad or not x.dims or any(c.scope.axes.size(x.dims[at]) != c.shape[at] for at in others):
        raise Unsupported(Refusal.SHAPES, "has indices that don't cover the tensor's other dimensions")
    return c.scope.read_mapped(c, x, IndexMap((_dim_map(c, x, dim, "gather"),)), index)[:2]


def cat_by_padding(c: OpContext, parts: Sequence[TensorExpr], dim: int) -> tuple[Node, Dims]:
    """Lower `cat` as the sum of its parts, each padded with -0.0, which changes no value it is added to."""
    if len(parts) > MAX_PADDED_PARTS or c.dtype == torch.int64:
        raise Unsupported(Refusal.INTEGERS, "joins many tensors, or 64-bit integers")
    start: Size = 0
    padded, fill = [], c.number(-0.0)
    for part in parts:
        padded.append(_read(c, part, [_dim_map(c, part, dim, "constant", start)], fill))
        start = start + c.scope.axes.size(part.dims[dim])
    combine = operator.or_ if c.dtype == torch.bool else operator.add
    node = reduce(combine, (convert(c, part) for part in padded))
    return node, c.scope.axes.broadcast(*(part.dims for part in padded))


def _average_pool(
    rank: int,
    c: OpContext,
    x: TensorExpr,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> tuple[Node, Dims]:
    """Lower an average pool in `rank` dimensions, as the sum over each window divided by its size."""
    options = (
        list(values) * (rank // len(values)) for values in (kernel_size, stride or kernel_size, padding)
    )
    windows = list(zip(range(-rank, 0), *options, strict=True))
    if not all(isinstance(size, int) for window in windows for size in window):
        raise Unsupported(Refusal.ARGUMENTS, "has a window that varies from call to call")
    maps = [
        _dim_map(c, x, dim, "padded_window" if pad or ceil_mode else "window", pad, step, width)
        for dim, width, step, pad in windows
    ]
    sums = _read(c, x, maps)
    if divisor_override is not None:
        return sums.node / c.wide(divisor_override), sums.dims
    divisor = c.wide(1)
    for dim, width, step, pad in windows:
        if ceil_mode or (pad and not count_include_pad):
            # A window that hangs over the edge holds fewer elements.
            margin = pad if count_include_pad else 0
            first = cast(c.scope.positions(sums.dims[dim]), "f64") * step - pad
            end = at_most(first + width, c.number(c.scope.axes.size(x.dims[dim])) + margin)
            divisor = divisor * cast(end - at_least(first, -margin), c.compute_dtype)
        else:
            divisor = divisor * width
    return sums.node / divisor, sums.dims


def _adaptive_average_pool(c: OpContext, x: TensorExpr, output_size: Sequence[Size]) -> tuple[Node, Dims]:
    """Lower an adaptive pool whose windows all have one size, as a plain average pool."""
    lengths = map(c.scope.axes.size, x.dims[-len(output_size) :])
    widths = [width for width in map(quotient, lengths, output_size) if isinstance(width, int)]
    if len(widths) < len(output_size):
        raise Unsupported(Refusal.ARGUMENTS, "has windows that differ in size")
    return _average_pool(len(widths), c, x, widths)


INDEXING: dict[str, Callable[..., tuple[Node, Dims]]] = {
    "constant_pad_nd": partial(_pad, "constant"),
    **{f"reflection_pad{rank}d": partial(_pad, "reflect") for rank in (1, 2, 3)},
    **{f"replication_pad{rank}d": partial(_pad, "replicate") for rank in (1, 2, 3)},
    "roll": _roll,
    "flip": _flip,
    "gather": _gather,
    **{f"avg_pool{rank}d": partial(_average_pool, rank) for rank in (2, 3)},
    **dict.fromkeys(("_adaptive_avg_pool2d", "_adaptive_avg_pool3d"), _adaptive_average_pool),
}
