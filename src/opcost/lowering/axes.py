"""Work out one set of loops for all the tensors of a fragment.

An *axis* is one loop, and each dimension of a tensor is a tuple of axes, the outermost first. Broadcasting
shows that two dimensions have the same axes. A reshape may split an axis in two, for every tensor that has
it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from opcost.compiler.program import Dims
from opcost.lowering.refusals import Refusal, Unsupported
from opcost.lowering.sizes import Size, hint, product, quotient

Dim = tuple[int, ...]


class AxisSolver:
    """A union-find structure over axes, in which an axis may be merged with another, split or dropped."""

    def __init__(self) -> None:
        self.sizes: list[Size] = []
        self._replacements: dict[int, Dim] = {}
        """What each axis that is gone became: one axis if merged, two if split, none if dropped."""

    def new(self, size: Size) -> int:
        """Return a new axis of this size."""
        self.sizes.append(size)
        return len(self.sizes) - 1

    def fresh(self, shape: Sequence[Size]) -> Dims:
        """Return dimensions for a shape, each with a new axis of its own."""
        return tuple((self.new(size),) for size in shape)

    def resolve(self, dim: Iterable[int]) -> Dim:
        """Return the axes that these have become, after all merges and splits so far."""
        found: list[int] = []
        for axis in dim:
            if axis in self._replacements:
                # Storing the result makes the next look-up take one step.
                self._replacements[axis] = self.resolve(self._replacements[axis])
                found += self._replacements[axis]
            else:
                found.append(axis)
        return tuple(found)

    def size(self, dim: Iterable[int]) -> Size:
        return product(self.sizes[axis] for axis in dim)

    def _split(self, axis: int, outer: Size) -> Dim:
        """Split an axis into an outer one of size `outer` and an inner one, and return the two."""
        if (inner := quotient(self.sizes[axis], outer)) is None:
            raise Unsupported(Refusal.SHAPES, "regroups elements in a way that no loop nest follows")
        self._replacements[axis] = (self.new(outer), self.new(inner))
        return self._replacements[axis]

    def _unify(self, first: Dim, second: Dim) -> None:
        """Give two dimensions of equal size the same axes, splitting axes where their sizes differ."""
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
        """Remove the axes of a dimension of size 1, along which nothing varies."""
        self._replacements |= dict.fromkeys(self.resolve(dim), ())

    def broadcast(self, *shapes: Dims) -> Dims:
        """Unify the dimensions that broadcasting lines up, and return those of the result."""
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
                    raise Unsupported(Refusal.SHAPES, "has sizes that can't be shown to be equal")
            result.append(lead)
        return tuple(result)

    def regroup(self, dims: Dims, shape: Sequence[Size]) -> Dims:
        """Return a tensor's dimensions after a reshape to `shape`, splitting axes where needed."""
        axes = self.resolve(axis for dim in dims for axis in dim)
        self._drop(tuple(axis for axis in axes if self.sizes[axis] == 1))
        left, result = list(self.resolve(axes)), []
        for size in shape:
            dim: Dim = ()
            while self.size(dim) != size:
                if not left or (missing := quotient(size, self.size(dim))) is None:
                    raise Unsupported(Refusal.SHAPES, "regroups elements in a way that no loop nest follows")
                if hint(self.sizes[left[0]]) > hint(missing):
                    left[:1] = self._split(left[0], missing)
                dim += (left.pop(0),)
            result.append(dim)
        return tuple(result)
