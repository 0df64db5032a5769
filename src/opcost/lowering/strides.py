"""Work out a view's strides and offset from sizes and strides alone, which may be symbolic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from opcost.lowering.fragment import StridedSpec
from opcost.lowering.sizes import Size, Symbolic, hint, product, quotient

Sizes = Sequence[Size]


class ViewLayout(NamedTuple):
    """Where a view lies in the tensor that it is taken of."""

    strides: tuple[Size, ...]
    offset: Size = 0
    """The offset of the view's first element, in elements."""


def _reshape(x: StridedSpec, shape: Sizes, index: int, *_: object) -> ViewLayout | None:
    """Return a reshape's layout, or None if it needs a copy.

    Dimensions that are contiguous with each other are merged into runs, and the new shape must divide those
    runs.
    """
    runs: list[tuple[Size, Size]] = []  # Each run has a length and a stride, and the fastest is first.
    for size, stride in zip(reversed(x.shape), reversed(x.strides), strict=True):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        elif size != 1:
            runs.append((size, stride))
    strides: list[Size] = []
    left: Size | None = 1
    step: Size = 1
    for size in reversed(shape):
        if left == 1 and size != 1 and runs:
            left, step = runs.pop(0)
        strides.append(step)
        if left is None or (left := quotient(left, size)) is None:
            return None
        step = step * size
    return ViewLayout(tuple(reversed(strides))) if left == 1 and not runs else None


def _permute(x: StridedSpec, shape: Sizes, index: int, order: Sequence[int]) -> ViewLayout:
    return ViewLayout(tuple(x.strides[at] for at in order))


def _transpose(x: StridedSpec, shape: Sizes, index: int, first: int = 0, second: int = -1) -> ViewLayout:
    strides = list(x.strides)
    if strides:
        strides[first], strides[second] = strides[second], strides[first]
    return ViewLayout(tuple(strides))


def _expand(x: StridedSpec, shape: Sizes, index: int, *_: object, **__: object) -> ViewLayout | None:
    new = len(shape) - len(x.shape)
    kept = list(zip(x.shape, shape[new:], x.strides, strict=True))
    if any(size not in (1, wanted) for size, wanted, _ in kept):
        return None
    strides = tuple(stride if size == wanted else 0 for size, wanted, stride in kept)
    return ViewLayout((0,) * new + strides)


def _position(index: Size | None, size: Size) -> Size:
    """Normalise an index as a slice does: count from the end if it is negative, and clamp it to the size."""
    if not index:
        return 0
    found = slice(hint(index), None).indices(hint(size))[0]
    if isinstance(index, int) and isinstance(size, int):
        return found
    return Symbolic.of(f"slice({index}, None).indices({size})[0]", found)


def _slice(
    x: StridedSpec,
    shape: Sizes,
    index: int,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: Size = 1,
) -> ViewLayout:
    """Return the strides and the offset of a slice of `x`."""
    strides = list(x.strides)
    strides[dim] = strides[dim] * step
    return ViewLayout(tuple(strides), _position(start, x.shape[dim]) * x.strides[dim])


def _select(x: StridedSpec, shape: Sizes, index: int, dim: int, at: Size) -> ViewLayout:
    strides = list(x.strides)
    offset = _position(at, x.shape[dim]) * strides.pop(dim)
    return ViewLayout(tuple(strides), offset)


def _split(x: StridedSpec, shape: Sizes, index: int, sizes: Size | Sizes, dim: int = 0) -> ViewLayout:
    start = sum(sizes[:index], 0) if isinstance(sizes, Sequence) else sizes * index
    return ViewLayout(x.strides, start * x.strides[dim])


VIEW_LAYOUTS: dict[str, Callable[..., ViewLayout | None]] = {
    **dict.fromkeys(("view.default", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"), _reshape),
    **dict.fromkeys(("alias", "detach"), lambda x, shape, index: ViewLayout(x.strides)),
    "permute": _permute,
    "transpose": _transpose,
    "t": _transpose,
    "expand": _expand,
    "slice": _slice,
    "select": _select,
    "split": _split,
    "split_with_sizes": _split,
    "unbind": lambda x, shape, index, dim=0: _select(x, shape, index, dim, index),
}
"""Each rule takes the parent's spec, the view's shape, the result's index, and the other arguments."""


def merged_stride(sizes: Sizes, strides: Sizes) -> Size | None:
    """Return the one stride that steps through these dimensions in order, or None if there is none."""
    flat = _reshape(StridedSpec(tuple(sizes), tuple(strides), None, None), [product(sizes)], 0)  # type: ignore[arg-type]
    return None if flat is None else flat.strides[0]
