"""Where a kernel's inputs come from: the fragment's tensors, and views of them."""

from __future__ import annotations

from typing import Any, NamedTuple

from opcost.lowering.sizes import Size


class ViewOp(NamedTuple):
    """An ATen operator that takes a tensor first, with its other arguments and the result that is meant."""

    op: Any
    args: tuple[Any, ...]
    result: int
    shapes: tuple[tuple[Size, ...], ...]
    """Those of all its results."""


class InputSource(NamedTuple):
    position: int
    views: tuple[ViewOp, ...] = ()

    def then(self, view: ViewOp) -> InputSource:
        return InputSource(self.position, (*self.views, view))


class Positions(NamedTuple):
    """The tensor 0, 1, 2... which the caller makes."""

    length: Size


class Accumulator(NamedTuple):
    """The sums of a matrix product or a convolution, which never reach memory."""

    call_index: int
