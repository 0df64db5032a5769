"""This module collects a kernel's lines, and writes the index arithmetic of its tile.

Loops are numbered by level, the fastest 0. In the generated code, the tile starts at `start0` along level 0.
If that level is a dimension of the tile, it has the offsets `lanes0` and, if they may hang over the end, the
mask `inside0`. Starts and strides are 64-bit. Lanes are 32-bit and are added last, so that they cost each
element nothing.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from opcost.backends.cuda.stage import CudaVariant
from opcost.compiler.operands import POSITION


class TileBuilder:
    """A tile builder collects the lines and parameters of one Triton function."""

    def __init__(self, variant: CudaVariant) -> None:
        self.variant, self.blocks = variant, variant.tiling.blocks
        self.dims = [level for level in reversed(range(len(self.blocks))) if self.blocks[level] > 1] or [0]
        """`dims` gives the level of each dimension of the tile, slowest first."""
        self.lines: list[str] = []
        self.parameters: dict[str, str] = {}
        """`parameters` gives the Triton type of each number that the kernel takes."""
        self._depth, self._names = 1, 0
        self._started: set[int] = set()

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def let(self, expression: str, prefix: str = "v") -> str:
        """Assign an expression to a new variable, and return its name.

        Names are never reused, since Triton treats a variable that a loop assigns again as loop-carried.
        """
        self._names += 1
        self.line(f"{prefix}{self._names} = {expression}")
        return f"{prefix}{self._names}"

    def parameter(self, name: str, triton_type: str = "i64", vectors: bool = False) -> str:
        """Declare a numeric parameter, and return the expression for its value.

        A parameter that is passed in `vectors` is multiplied back here, which proves its alignment to Triton.
        """
        self.parameters[name] = triton_type
        return f"({name} * {self.variant.vector})" if vectors and self.variant.vector > 1 else name

    def size(self, level: int) -> str:
        """Return the expression for the size of the loop at this level."""
        return self.parameter(f"size{level}", vectors=level == 0)

    def locate(self, levels: Sequence[int]) -> None:
        """Write the split of the program id into `place<level>` for these levels.

        The grid has one axis, since only the first may be longer than 65,535.
        """
        rest = "tl.program_id(0)"
        for level in levels[:-1]:
            count = self.parameter(f"programs{level}", "i32")
            self.line(f"place{level} = ({rest} % {count}).to(tl.int64)")
            rest = self.let(f"{rest} // {count}", "rest")
        if levels:
            self.line(f"place{levels[-1]} = {rest}.to(tl.int64)")

    def enter(self, level: int, tile: str | None) -> None:
        """Write a level's start, lanes and mask for tile number `tile`, or for its only tile if None."""
        block = self.blocks[level]
        if tile:
            self._started.add(level)
            start = f"{tile} * {block}" if block > 1 else tile
            self.line(f"start{level} = {start}")
        if level in self.dims:
            lanes = f"tl.arange(0, {block})"
            if len(self.dims) > 1:
                spread = ", ".join(":" if dim == level else "None" for dim in self.dims)
                lanes += f"[{spread}]"
            self.line(f"lanes{level} = {lanes}")
        if self.mask([level]):
            size = self.size(level)
            left = f"tl.minimum({size} - start{level}, {block})" if tile else size
            self.line(f"inside{level} = lanes{level} < {left}.to(tl.int32)")

    @contextmanager
    def walk(self, level: int) -> Iterator[None]:
        """Write a loop over a level's tiles: this program's span of them if the level is serial, else all."""
        block = self.blocks[level]
        tiles = f"({self.size(level)} + {block - 1}) // {block}" if block > 1 else self.size(level)
        if level == self.variant.serial:
            span = self.parameter("span")
            tiles = f"place{level} * {span}, tl.minimum((place{level} + 1) * {span}, {tiles})"
        self.line(f"for tile{level} in range({tiles}):")
        self._depth += 1
        self.enter(level, f"tile{level}")
        yield
        self._depth -= 1

    def shape(self, levels: Collection[int]) -> list[int]:
        """Return the shape of a value that varies along these levels."""
        return [self.blocks[level] if level in levels else 1 for level in self.dims]

    def mask(self, levels: Collection[int]) -> str:
        """Return the mask of the lanes that lie inside the loops at these levels, or "" if all lanes do."""
        return " & ".join(f"inside{at}" for at in self.dims if at in levels and self.variant.ragged[at])

    def address_levels(self, index: int) -> frozenset[int]:
        """Return the levels along which an operand's address changes."""
        classes = self.variant.stride_classes[index]
        return frozenset(level for level, stride in enumerate(classes) if stride != "none")

    def address(self, index: int, summed: Sequence[int] = ()) -> str:
        """Return the expression for an operand's pointers. `summed` selects a total's slot."""
        operand, classes = self.variant.schedule.operands[index], self.variant.stride_classes[index]
        lanes = []
        terms = [] if operand.dtype == POSITION else [f"t{index}"]
        if operand.shifted:
            terms.append(self.parameter(f"offset{index}"))
        for level in summed:
            if not self.variant.reduced[level]:
                slot = self.parameter(f"slot{index}_{level}", vectors=classes[0] == "unit")
                terms.append(f"place{level} * {slot}")
        for level in sorted(self.address_levels(index), reverse=True):
            times = ""
            if classes[level] != "unit":
                times = " * " + self.parameter(f"stride{index}_{level}", vectors=classes[level] == "aligned")
            if level in self._started:
                terms.append(f"start{level}{times}")
            if level in self.dims:
                lanes.append(f"lanes{level}{times}")
        return " + ".join(terms + lanes)
