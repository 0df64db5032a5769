"""Inputs that a kernel reads at other positions than its own: padded, rolled, pooled or gathered.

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
    """Each position p from `begin` up to `end` reads element `step * p + offset` of the real tensor."""

    step: int
    offset: int
    begin: int
    end: int


class DimMap(NamedTuple):
    """How one dimension is read. `length` and `shift` are positions among the call's numbers."""

    dim: int
    """Counted from the end, so that a batch dimension in front doesn't move it."""
    mapping: IndexMode
    length: int
    """The real tensor's size along the dimension."""
    shift: int
    """The padding in front, or the distance of a roll."""
    step: int = 1
    width: int = 1
    """A window's stride and size. The elements of a window are added up."""

    @property
    def piece_count(self) -> int:
        """The number of pieces, which doesn't depend on any size."""
        return _PIECES.get(self.mapping, self.width)

    @property
    def is_masked(self) -> bool:
        """Whether a piece may cover only some of the positions."""
        return self.mapping not in ("window", "gather")

    def pieces(self, numbers: Sequence[float], size: int) -> list[Piece]:
        """The pieces of a result with this size. Each is clipped so that it stays inside the real tensor."""
        length, shift = int(numbers[self.length]), int(numbers[self.shift])
        last, middle = length - 1, (1, -shift, 0, size)
        runs = {
            "constant": [middle],
            "reflect": [middle, (-1, shift, 0, shift), (-1, 2 * last + shift, shift + length, size)],
            "replicate": [middle, (0, 0, 0, shift), (0, last, shift + length, size)],
            "roll": [(1, start - shift % length, 0, size) for start in (0, length)],
            "gather": [(0, 0, 0, size)],
        }.get(self.mapping) or [(self.step, tap - shift, 0, size) for tap in range(self.width)]
        return [_clipped(Piece(*run), last, size) for run in runs]


def _clipped(piece: Piece, last: int, size: int) -> Piece:
    step, offset, begin, end = piece
    if step > 0:
        begin, end = max(begin, -(offset // step)), min(end, (last - offset) // step + 1)
    elif step < 0:
        begin, end = max(begin, offset - last), min(end, offset + 1)
    begin = min(max(begin, 0), size)
    return Piece(step, offset, begin, min(max(begin, end), size))


class IndexMap(NamedTuple):
    """How a whole tensor is read."""

    dims: tuple[DimMap, ...]
    fill: int | None = None
    """The position among the call's numbers of the value that stands where no piece reaches."""
    indices: int | None = None
    """For a gather, the position of the input that holds the indices."""

    @property
    def adds(self) -> bool:
        """Whether the pieces overlap and are added up, as in a pool."""
        return self.dims[0].mapping in ("window", "padded_window")

    def source_shape(self, shape: Sequence[int], numbers: Sequence[float]) -> tuple[int, ...]:
        """The real tensor's shape, given that of the tensor that the program sees."""
        lengths = {len(shape) + along.dim: int(numbers[along.length]) for along in self.dims}
        return tuple(lengths.get(dim, size) for dim, size in enumerate(shape))
