"""Where a kernel's inputs come from: the fragment's inputs, an `arange`, or a product's sums."""

from __future__ import annotations

from typing import Any, NamedTuple

from opcost.lowering.sizes import Size
from opcost.torch_private.dispatch import Operator


class ViewOp(NamedTuple):
    """A view to take of a tensor: the operator, its arguments after the tensor, and which result is meant."""

    op: Operator
    args: tuple[Any, ...]
    result: int
    shapes: tuple[tuple[Size, ...], ...]
    """The shapes of all the operator's results."""


class InputSource(NamedTuple):
    """The fragment's input at `position`, with these views taken of it in order."""

    position: int
    views: tuple[ViewOp, ...] = ()

    def then(self, view: ViewOp) -> InputSource:
        """Return this source with one more view taken of it."""
        return InputSource(self.position, (*self.views, view))


class Positions(NamedTuple):
    """The tensor `arange(length)`, which the kernel's caller supplies."""

    length: Size


class Accumulator(NamedTuple):
    """The sums of the product that is the fragment's call `call_index`. They never reach memory."""

    call_index: int
