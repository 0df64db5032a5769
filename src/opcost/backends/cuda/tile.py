"""The text of a kernel as it grows, and where each lane of its tile lies in memory.

Loops are numbered by level, the fastest 0. Level n has an index `in` and, if it is a dimension of
the tile, a mask `mn`. Indices and strides are 64-bit.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from opcost.backends.cuda.stage import Variant


class Tile:
    def __init__(self, variant: Variant) -> None:
        self.variant, self.blocks = variant, variant.tiling.blocks
        self.dims = [level for level in reversed(range(len(self.blocks))) if self.blocks[level] > 1] or [0]
        """The level of each dimension of the tile, the slowest first."""
        self.lines: list[str] = []
        self.parameters: dict[str, str] = {}
        """The type of each number that the kernel takes."""
        self._depth, self._names = 1, 0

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
        """Define a loop's index and mask, in the tile of this number or else the only one."""
        if level not in self.dims:
            self.line(f"i{level} = {tile or 0}")
            return
        block = self.blocks[level]
        start = f"{tile} * {block} + " if tile else ""
        spread = ", ".join(":" if dim == level else "None" for dim in self.dims)
        self.line(
            f"i{level} = {start}tl.arange(0, {block}).to(tl.int64){f'[{spread}]' * (len(self.dims) > 1)}"
        )
        self.line(f"m{level} = i{level} < {self.size(level)}")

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
        """The lanes that lie inside these loops. It is empty if none of them is in the tile."""
        return " & ".join(f"m{level}" for level in self.dims if level in levels)

    def moves(self, index: int) -> frozenset[int]:
        """The loops along which an operand's address changes."""
        return frozenset(level for level, step in enumerate(self.variant.steps[index]) if step != "none")

    def address(self, index: int, summed: Sequence[int] = ()) -> str:
        """An operand's pointers. A total's are in this program's slot along the `summed` loops."""
        steps, terms = self.variant.steps[index], [f"t{index}"]
        if self.variant.schedule.operands[index].role == "sample":
            terms.append(self.parameter(f"offset{index}"))
        for level in summed:
            if not self.variant.reduced[level]:
                slot = self.parameter(f"slot{index}_{level}", vectors=steps[0] == "unit")
                terms.append(f"place{level} * {slot}")
        for level in sorted(self.moves(index), reverse=True):
            if steps[level] == "unit":
                terms.append(f"i{level}")
            else:
                stride = self.parameter(f"stride{index}_{level}", vectors=steps[level] == "aligned")
                terms.append(f"i{level} * {stride}")
        return " + ".join(terms)
