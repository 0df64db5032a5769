"""Index maps describe inputs that a kernel pads, rolls, pools or gathers as it reads them.

The program sees such an input as the tensor that the operator would give, though that is never in memory.
Along each mapped dimension, the positions fall into a few pieces, and each piece is a strided run of the real
tensor. So a kernel needs only loads that are masked to a piece's range. Only a gather computes an address.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

Boundary = Literal["constant", "reflect", "replicate"]
IndexMode = Literal[Boundary, "roll", "window", "padded_window", "gather"]
_PIECES = {"reflect": 3, "replicate": 3, "roll": 2}


class Piece(NamedTuple):
    """In a piece, each position p from `begin` up to `end` reads the real element `step * p + offset`."""

    step: int
    offset: int
    begin: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.begin


class DimMap(NamedTuple):
    """A dim map says how one dimension of an input is padded, rolled, pooled or gathered."""

    dim: int
    """`dim` is negative, counted from the end, so that a batch dimension in front doesn't move it."""
    mode: IndexMode
    length: int
    """`numbers[length]`, among the call's numbers, is the real tensor's size along the dimension."""
    shift: int
    """`numbers[shift]` is the padding in front, or the distance of a roll."""
    step: int = 1
    width: int = 1
    """`step` and `width` are a pooling window's stride and size. The elements of a window are added up."""

    @property
    def piece_count(self) -> int:
        """Return the number of pieces, which doesn't depend on any size."""
        return _PIECES.get(self.mode, self.width)

    @property
    def is_masked(self) -> bool:
        """Return whether a piece may cover only some of the positions, so that its load needs a mask."""
        return self.mode not in ("window", "gather")

    def pieces(self, numbers: Sequence[float], size: int) -> list[Piece]:
        """Split a mapped dimension of this size into pieces, each clipped to stay inside the real tensor."""
        length, shift = int(numbers[self.length]), int(numbers[self.shift])
        last = length - 1
        middle = Piece(1, -shift, 0, size)
        if self.mode == "constant":
            runs = [middle]
        elif self.mode == "reflect":
            runs = [middle, Piece(-1, shift, 0, shift), Piece(-1, 2 * last + shift, shift + length, size)]
        elif self.mode == "replicate":
            runs = [middle, Piece(0, 0, 0, shift), Piece(0, last, shift + length, size)]
        elif self.mode == "roll":
            runs = [Piece(1, start - shift % length, 0, size) for start in (0, length)]
        elif self.mode == "gather":
            runs = [Piece(0, 0, 0, size)]
        else:
            runs = [Piece(self.step, tap - shift, 0, size) for tap in range(self.width)]
        return [_clipped(run, last, size) for run in runs]


def _clipped(piece: Piece, last: int, size: int) -> Piece:
    """Shrink a piece to the positions in [0, size) that read an element in [0, last]."""
    step, offset, begin, end = piece
    if step > 0:
        begin, end = max(begin, -(offset // step)), min(end, (last - offset) // step + 1)
    elif step < 0:
        begin, end = max(begin, offset - last), min(end, offset + 1)
    begin = min(max(begin, 0), size)
    return Piece(step, offset, begin, min(max(begin, end), size))


class IndexMap(NamedTuple):
    """An index map says how a whole input is read, with one `DimMap` for each mapped dimension."""

    dims: tuple[DimMap, ...]
    fill: int | None = None
    """`numbers[fill]`, among the call's numbers, is the value at positions that no piece covers.

    Two index maps have the same `fill` only if they read parts of one `cat`.
    """
    indices: int | None = None
    """For a gather, `indices` is the number of the program input that holds the indices."""

    @property
    def adds(self) -> bool:
        """Return whether the pieces overlap and are added up, as in an average pool."""
        return self.dims[0].mode in ("window", "padded_window")

    def source_shape(self, shape: Sequence[int], numbers: Sequence[float]) -> tuple[int, ...]:
        """Return the real tensor's shape, given the shape that the program sees."""
        lengths = {len(shape) + along.dim: int(numbers[along.length]) for along in self.dims}
        return tuple(lengths.get(dim, size) for dim, size in enumerate(shape))
