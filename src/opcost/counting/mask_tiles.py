"""Counting the visible entries of a meta attention mask that is too large to evaluate whole.

A mask for 128k tokens has 17 billion entries, but is an elementwise function of a few vectors. Interval
arithmetic shows most of its tiles to be all visible or all hidden. Only those along an edge are computed.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opcost.counting.lazy_values import CPU, LazyStorage, LazyView, ValuesUnavailable
from opcost.torch_private.dispatch import is_operator, schema_of

Interval = tuple[float, float]

_WHOLE_BYTES = 1 << 22  # A storage up to this size is evaluated whole.
_TILE = 1 << 18  # The most entries in one matrix of a tile that is evaluated.
_MOST_COMPUTED = 1 << 31  # We give up after evaluating this many entries, which takes some seconds.
_ANYTHING = (-math.inf, math.inf)
_COPIES = ("_to_copy", "clone")
_TRIANGLES = ("tril", "triu")
_CONSTANTS = {"ones": 1, "zeros": 0, "ones_like": 1, "zeros_like": 0, "new_ones": 1, "new_zeros": 0}


def count_above(mask: LazyView, threshold: float) -> int:
    """Count the entries above ``threshold`` in a mask of two or more dimensions.

    Raises `ValuesUnavailable` if they can't be evaluated.
    """
    assert mask.contents is not None
    if _name(mask.contents) == "cat" and mask.shape == mask.contents.layout.shape:
        parts = mask.contents.args[0]
        if all(isinstance(part, LazyView) and part.contents and len(part.shape) > 1 for part in parts):
            return sum(count_above(part, threshold) for part in parts)
    key = (mask.shape, mask.stride, mask.offset, threshold)
    if key not in mask.contents.answers:
        mask.contents.answers[key] = None
        mask.contents.answers[key] = _count_by_tiles(mask, threshold)
    if (answer := mask.contents.answers[key]) is None:
        raise ValuesUnavailable
    return int(answer)


def count_in(values: Tensor, threshold: float) -> int:
    """Count the entries above ``threshold`` in a real tensor. A broadcast axis is read only once."""
    distinct = values[tuple(slice(None) if stride else slice(0, 1) for stride in values.stride())]
    is_own_answer = values.dtype == torch.bool and 0 <= threshold < 1
    above = distinct if is_own_answer else distinct > threshold
    return int(above.count_nonzero()) * (values.numel() // max(distinct.numel(), 1))


def _count_by_tiles(mask: LazyView, threshold: float) -> int:
    """Halve the mask's matrices until each tile is decided by its bounds, or is small enough to evaluate."""
    *leading, height, width = mask.shape
    total = computed = 0
    pending = [(range(height), range(width))]
    while pending:
        rows, columns = pending.pop()
        area = len(rows) * len(columns)
        if not area:
            continue
        low, high = _bounds(mask, rows, columns)
        if high <= threshold:
            continue
        if low > threshold:
            total += math.prod(leading) * area
        elif area <= _TILE or _is_evaluated_whole(mask):
            tile = _tile(mask, rows, columns)
            total += count_in(tile.expand(*leading, len(rows), len(columns)), threshold)
            computed += tile.numel()
            if computed > _MOST_COMPUTED:
                raise ValuesUnavailable
        elif len(rows) > len(columns):
            pending += [(half, columns) for half in _halves(rows)]
        else:
            pending += [(rows, half) for half in _halves(columns)]
    return total


def _halves(span: range) -> tuple[range, range]:
    return span[: len(span) // 2], span[len(span) // 2 :]


def _is_evaluated_whole(view: LazyView) -> bool:
    """Return whether to evaluate a view whole, because it is small or can't be evaluated tile by tile."""
    return view.contents is None or view.contents.size <= _WHOLE_BYTES or not _is_tiled(view, view.contents)


def _is_tiled(view: LazyView, contents: LazyStorage) -> bool:
    """Return whether a view's matrices are those an elementwise operator made, or their top left corners."""
    made, name = contents.layout, _name(contents)
    is_pointwise = torch.Tag.pointwise in getattr(contents.op, "tags", ())
    is_elementwise = is_pointwise or name in _COPIES or name in _TRIANGLES
    if not (is_elementwise or _constant(contents) is not None) or min(len(view.shape), len(made.shape)) < 2:
        return False
    area = math.prod(made.shape[-2:])
    is_dense = made.offset == 0 and math.prod(made.shape) * made.dtype.itemsize == contents.size
    is_aligned = all(
        n == 1 or step % area == 0 for n, step in zip(view.shape[:-2], view.stride, strict=False)
    )
    is_corner = (
        view.offset % area == 0 and view.shape[-2] <= made.shape[-2] and view.shape[-1] <= made.shape[-1]
    )
    same_rows = view.stride[-2:] == made.stride[-2:] == (made.shape[-1], 1)
    return is_dense and is_aligned and is_corner and same_rows and view.dtype == made.dtype


def _name(contents: LazyStorage) -> str:
    """Return the bare name of the ATen operator that made a storage, such as "add", or "" if none did."""
    if not is_operator(contents.op):
        return ""
    return schema_of(contents.op).name.removeprefix("aten.").rstrip("_")


def _constant(contents: LazyStorage) -> Any:
    """Return the number that a storage was filled with, or None if it wasn't made by a fill."""
    name = _name(contents)
    is_fill = name in ("full", "full_like", "new_full", "fill")
    if is_fill and not isinstance(contents.args[-1], LazyView | Tensor):
        return contents.args[-1]
    return _CONSTANTS.get(name)


def _cut(values: Tensor, rows: range, columns: range) -> Tensor:
    """Slice a tile out of a tensor, keeping broadcast axes at length 1."""
    for dim, span in list(zip((-1, -2), (columns, rows), strict=True))[: values.dim()]:
        is_broadcast = values.size(dim) == 1 or values.stride(dim) == 0
        values = values.narrow(dim, 0, 1) if is_broadcast else values.narrow(dim, span.start, len(span))
    return values


def _tile(view: LazyView, rows: range, columns: range) -> Tensor:
    """Evaluate one tile of a view, by running its operator on the same tile of each operand."""
    if _is_evaluated_whole(view):
        return _cut(view.evaluate(), rows, columns)
    contents = view.contents
    assert contents is not None
    made, name = contents.layout, _name(contents)
    area, shape = math.prod(made.shape[-2:]), (len(rows), len(columns))
    flat = torch.empty(
        contents.size // made.dtype.itemsize // area * math.prod(shape), dtype=made.dtype, device=CPU
    )

    def tile_of(layout: LazyView) -> Tensor:
        strides = [step // area * math.prod(shape) for step in layout.stride[:-2]]
        start = layout.offset // area * math.prod(shape)
        return flat.as_strided((*layout.shape[:-2], *shape), (*strides, shape[1], 1), start)

    def operand(value: LazyView) -> Tensor:
        return _tile(value, rows, columns)

    result = tile_of(made)
    try:
        if (constant := _constant(contents)) is not None:
            result.fill_(constant)
        elif name in _TRIANGLES:
            diagonal = sum(contents.args[1:]) + rows.start - columns.start
            getattr(result.copy_(operand(contents.args[0])), f"{name}_")(diagonal)
        elif contents.index is None:
            contents.run(operand, result.copy_(operand(contents.args[0])))
        else:
            result.copy_(contents.run(operand))
    except (RuntimeError, TypeError) as error:
        raise ValuesUnavailable from error
    return tile_of(view)


def _bounds(value: object, rows: range, columns: range) -> Interval:
    """Return a lower and an upper bound on the entries of a tile, by interval arithmetic."""
    if isinstance(value, bool | int | float):
        return float(value), float(value)
    if not isinstance(value, LazyView | Tensor):
        return _ANYTHING
    if isinstance(value, Tensor) or _is_evaluated_whole(value):
        tile = _cut(value if isinstance(value, Tensor) else value.evaluate(), rows, columns)
        return float(tile.min()), float(tile.max())
    contents = value.contents
    assert contents is not None
    name, is_boolean = _name(contents), value.dtype == torch.bool
    if (constant := _constant(contents)) is not None:
        return _bounds(bool(constant) if is_boolean else constant, rows, columns)
    operands = [_bounds(argument, rows, columns) for argument in contents.args]
    if name in _TRIANGLES:
        diagonal = sum(contents.args[1:])
        beyond = (columns[0] - rows[-1] - diagonal, columns[-1] - rows[0] - diagonal)
        return _where(_RULES["le" if name == "tril" else "ge"](beyond, (0, 0)), operands[0], (0, 0))
    are_integral = all(map(_is_integral, contents.args))
    are_truths = are_integral and all(low >= 0 and high <= 1 for low, high in operands)
    if name == "bitwise_not" and is_boolean:
        return _not(operands[0])
    if name in _LOGIC and are_truths:
        return _LOGIC[name](*operands)
    if name in _COPIES and (are_truths or value.dtype == getattr(contents.args[0], "dtype", None)):
        return operands[0]
    if name in _RULES and not contents.kwargs and not (is_boolean and name in ("add", "sub")):
        arity = 3 if name in ("where", "masked_fill") else 2
        return _RULES[name](*operands) if len(operands) == arity else _ANYTHING
    return (0, 1) if is_boolean else _ANYTHING


def _is_integral(value: object) -> bool:
    """Return whether a number or a tensor is of an integer or boolean type."""
    if isinstance(value, LazyView | Tensor):
        return not value.dtype.is_floating_point
    return isinstance(value, int)


def _less(a: Interval, b: Interval) -> Interval:
    return a[1] < b[0], a[0] < b[1]


def _not(a: Interval) -> Interval:
    return 1 - a[1], 1 - a[0]


def _and(a: Interval, b: Interval) -> Interval:
    return min(a[0], b[0]), min(a[1], b[1])


def _or(a: Interval, b: Interval) -> Interval:
    return max(a[0], b[0]), max(a[1], b[1])


def _equal(a: Interval, b: Interval) -> Interval:
    return a[0] == a[1] == b[0] == b[1], a[0] <= b[1] and b[0] <= a[1]


def _where(condition: Interval, a: Interval, b: Interval) -> Interval:
    if condition[0] > 0:
        return a
    if condition[1] < 1:
        return b
    return min(a[0], b[0]), max(a[1], b[1])


_RULES: dict[str, Callable[..., Interval]] = {
    "lt": _less,
    "gt": lambda a, b: _less(b, a),
    "le": lambda a, b: _not(_less(b, a)),
    "ge": lambda a, b: _not(_less(a, b)),
    "eq": _equal,
    "ne": lambda a, b: _not(_equal(a, b)),
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "sub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "where": _where,
    "masked_fill": lambda a, condition, b: _where(condition, b, a),
}
_LOGIC: dict[str, Callable[..., Interval]] = {
    "bitwise_and": _and,
    "logical_and": _and,
    "mul": _and,
    "bitwise_or": _or,
    "logical_or": _or,
    "logical_not": _not,
}
