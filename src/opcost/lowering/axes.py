"""Work out one iteration space for all the tensors of a traced function.

Each dimension is a tuple of axes. Broadcasting shows that two dimensions are the same axes, and a
reshape may cut an axis in two, for every tensor that has it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from opcost.compiler.program import Dims
from opcost.errors import FuseError
from opcost.lowering.sizes import Size, hint, product, quotient

Dim = tuple[int, ...]


class AxisSolver:
    def __init__(self) -> None:
        self.sizes: list[Size] = []
        self._replacements: dict[int, Dim] = {}

    def new(self, size: Size) -> int:
        self.sizes.append(size)
        return len(self.sizes) - 1

    def fresh(self, shape: Sequence[Size]) -> Dims:
        return tuple((self.new(size),) for size in shape)

    def resolve(self, dim: Iterable[int]) -> Dim:
        """These axes, as they are known now."""
        found: list[int] = []
        for axis in dim:
            if axis in self._replacements:
                self._replacements[axis] = self.resolve(
                    self._replacements[axis]
                )  # The next look-up takes one step.
                found += self._replacements[axis]
            else:
                found.append(axis)
        return tuple(found)

    def size(self, dim: Iterable[int]) -> Size:
        return product(self.sizes[axis] for axis in dim)

    def _split(self, axis: int, outer: Size) -> Dim:
        if (inner := quotient(self.sizes[axis], outer)) is None:
            raise FuseError("it regroups elements in a way that no loop nest follows")
        self._replacements[axis] = (self.new(outer), self.new(inner))
        return self._replacements[axis]

    def _unify(self, first: Dim, second: Dim) -> None:
        """Two dimensions of one size."""
        while (first := self.resolve(first)) and (second := self.resolve(second)):
            a, b = first[0], second[0]
            if self.sizes[a] == self.sizes[b]:
                if a != b:
                    self._replacements[max(a, b)] = (min(a, b),)
                first, second = first[1:], second[1:]
            else:
                small, large = sorted((a, b), key=lambda axis: hint(self.sizes[axis]))
                self._split(large, self.sizes[small])

    def _drop(self, dim: Dim) -> None:
        """Nothing varies along a dimension of size 1."""
        self._replacements |= dict.fromkeys(self.resolve(dim), ())

    def broadcast(self, *shapes: Dims) -> Dims:
        result: list[Dim] = []
        for back in range(max(map(len, shapes), default=0), 0, -1):
            dims = [self.resolve(shape[-back]) for shape in shapes if len(shape) >= back]
            lead = max(dims, key=lambda dim: (self.size(dim) != 1, len(dim)))
            for dim in dims:
                if self.size(dim) == self.size(lead):
                    self._unify(lead, dim)
                elif self.size(dim) == 1:
                    self._drop(dim)
                else:
                    raise FuseError("it has sizes that can't be shown to be equal")
            result.append(lead)
        return tuple(result)

    def regroup(self, dims: Dims, shape: Sequence[Size]) -> Dims:
        """The same elements, in the same order, under another shape."""
        axes = self.resolve(axis for dim in dims for axis in dim)
        self._drop(tuple(axis for axis in axes if self.sizes[axis] == 1))
        left, result = list(self.resolve(axes)), []
        for size in shape:
            dim: Dim = ()
            while self.size(dim) != size:
                if not left or (missing := quotient(size, self.size(dim))) is None:
                    raise FuseError("it regroups elements in a way that no loop nest follows")
                if hint(self.sizes[left[0]]) > hint(missing):
                    left[:1] = self._split(left[0], missing)
                dim += (left.pop(0),)
            result.append(dim)
        return tuple(result)
