"""The text of a kernel as it grows, and where each lane of its tile lies in memory.

Loops are numbered by level, the fastest 0. Along level 0 the tile starts at `start0`. If that level
is a dimension of the tile, it has `lanes0` and, if they may hang over the end, `inside0`. Starts and
strides are 64-bit. Lanes are 32-bit and are added last, so that they cost each element nothing.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from opcost.backends.cuda.stage import CudaVariant
from opcost.compiler.operands import POSITION


class Tile:
    def __init__(self, variant: CudaVariant) -> None:
        self.variant, self.blocks = variant, variant.tiling.blocks
        self.dims = [level for level in reversed(range(len(self.blocks))) if self.blocks[level] > 1] or [0]
        """The level of each dimension of the tile, the slowest first."""
        self.lines: list[str] = []
        self.parameters: dict[str, str] = {}
        """The type of each number that the kernel takes."""
        self._depth, self._names = 1, 0
        self._started: set[int] = set()

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def let(self, expression: str, prefix: str = "v") -> str:
        """Each name is new, since Triton carries a name that is assigned again round its loop."""
        self._names += 1
        self.line(f"{prefix}{self._names} = {expression}")
        return f"{prefix}{self._names}"

    def parameter(self, name: str, kind: str = "i64", vectors: bool = False) -> str:
        """One that comes in `vectors` is multiplied here, which proves its alignment to the compiler."""
        self.parameters[name] = kind
        return f"({name} * {self.variant.vector})" if vectors and self.variant.vector > 1 else name

    def size(self, level: int) -> str:
        return self.parameter(f"size{level}", vectors=level == 0)

    def locate(self, levels: Sequence[int]) -> None:
        """Find this program's place along these loops. Only a grid's first axis goes beyond 65,535."""
        rest = "tl.program_id(0)"
        for level in levels[:-1]:
            count = self.parameter(f"programs{level}", "i32")
            self.line(f"place{level} = ({rest} % {count}).to(tl.int64)")
            rest = self.let(f"{rest} // {count}", "rest")
        if levels:
            self.line(f"place{levels[-1]} = {rest}.to(tl.int64)")

    def enter(self, level: int, tile: str | None) -> None:
        """Go to the tile of this number along a loop, or else to the only one."""
        block = self.blocks[level]
        if tile:
            self._started.add(level)
            self.line(f"start{level} = {tile}" + f" * {block}" * (block > 1))
        if level in self.dims:
            spread = ", ".join(":" if dim == level else "None" for dim in self.dims)
            self.line(f"lanes{level} = tl.arange(0, {block})" + f"[{spread}]" * (len(self.dims) > 1))
        if self.mask([level]):
            size = self.size(level)
            left = f"tl.minimum({size} - start{level}, {block})" if tile else size
            self.line(f"inside{level} = lanes{level} < {left}.to(tl.int32)")

    @contextmanager
    def walk(self, level: int) -> Iterator[None]:
        """Visit a loop's tiles: this program's span of them if it is the serial one, else all."""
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
        return [self.blocks[level] if level in levels else 1 for level in self.dims]

    def mask(self, levels: Collection[int]) -> str:
        """The lanes that lie inside these loops. It is empty if they all do."""
        return " & ".join(f"inside{at}" for at in self.dims if at in levels and self.variant.ragged[at])

    def moves(self, index: int) -> frozenset[int]:
        """The loops along which an operand's address changes."""
        return frozenset(level for level, step in enumerate(self.variant.steps[index]) if step != "none")

    def address(self, index: int, summed: Sequence[int] = ()) -> str:
        """An operand's pointers. A total's are in this program's slot along the `summed` loops."""
        operand, steps, lanes = self.variant.schedule.operands[index], self.variant.steps[index], []
        terms = [] if operand.dtype == POSITION else [f"t{index}"]
        if operand.shifted:
            terms.append(self.parameter(f"offset{index}"))
        for level in summed:
            if not self.variant.reduced[level]:
                slot = self.parameter(f"slot{index}_{level}", vectors=steps[0] == "unit")
                terms.append(f"place{level} * {slot}")
        for level in sorted(self.moves(index), reverse=True):
            times = ""
            if steps[level] != "unit":
                times = " * " + self.parameter(f"stride{index}_{level}", vectors=steps[level] == "aligned")
            if level in self._started:
                terms.append(f"start{level}{times}")
            if level in self.dims:
                lanes.append(f"lanes{level}{times}")
        return " + ".join(terms + lanes)
