"""Write a variant as a Triton function."""

from __future__ import annotations

import textwrap
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import NamedTuple

from opcost.backends.cuda import primitives
from opcost.backends.cuda.stage import CudaVariant, changes, used, visited
from opcost.backends.cuda.tile import Tile
from opcost.compiler.graph import REDUCTIONS, Node, walk
from opcost.compiler.operands import POSITION
from opcost.compiler.program import COMPUTE_DTYPES

NAME = "opcost_kernel"


class TritonSource(NamedTuple):
    text: str
    """A module that defines the function `NAME`, without its decorator."""
    pointers: tuple[tuple[str, str], ...]
    numbers: tuple[tuple[str, str], ...]
    """The names and types of its parameters: first the pointers, then these."""
    warps: int


class _Total(NamedTuple):
    op: str
    value: Node
    levels: list[int]
    """The loops that it is written along."""
    summed: list[int]
    short: bool
    """Whether it runs in float32. Stages keep such a run short."""


@lru_cache(maxsize=1024)
def source(variant: CudaVariant) -> TritonSource:
    tile, operands = _Writer(variant).tile, variant.schedule.operands
    pointers = {f"t{i}": primitives.STORAGE[operands[i].dtype].pointer for i in used(variant.schedule)}
    numbers = dict(sorted(tile.parameters.items()))
    head = textwrap.wrap(f"def {NAME}({', '.join(pointers | numbers)}):", 100, subsequent_indent=" " * 8)
    text = "\n".join([*head, *tile.lines, ""])
    return TritonSource(text, tuple(pointers.items()), tuple(numbers.items()), variant.warps)


class _Writer:
    def __init__(self, variant: CudaVariant) -> None:
        self.variant, self.schedule, self.tile = variant, variant.schedule, Tile(variant)
        self.row = [level for level, flag in enumerate(variant.reduced) if flag]
        self.names: dict[Node, str] = {}
        self.carries: dict[int, str] = {}
        """For each scan along a row of several tiles, the variable that holds the sum so far."""
        self.levels = changes(self.schedule, variant.steps, tuple(self.row))

        kept = [level for level, flag in enumerate(variant.reduced) if not flag]
        self.tile.locate(kept)
        for level in kept:
            if level != variant.serial:
                self.tile.enter(level, f"place{level}")
        if variant.tiling.looped:
            self._in_passes()
        else:
            self._at_once()

    def _at_once(self) -> None:
        """The tile holds whole rows, or nothing is reduced along them."""
        tile, serial = self.tile, self.variant.serial
        for level in self.row:
            tile.enter(level, None)
        totals = {
            i: self._total(i, n) for i, n in self.schedule.writes if self.schedule.operands[i].role == "total"
        }
        stores = [(index, node) for index, node in self.schedule.writes if index not in totals]
        running = {
            index: self._start(total.op, total.value, total.levels, total.summed, total.short)
            for index, total in totals.items()
            if serial in total.summed
        }
        values = dict(stores) | {index: total.value for index, total in totals.items()}

        def write(index: int) -> None:
            self._compute([values[index]])
            if index not in totals:
                self._store_value(index, values[index])
                return
            total = totals[index]
            term = self._term(total.op, total.value, total.summed, total.short)
            if index in running:
                self._add(total.op, running[index], term)
            else:
                self._store_total(index, total, term)

        # What needs no reduction goes first, to free its registers before the threads wait for each other.
        late = [i for i, value in values.items() if any(node.op in REDUCTIONS for node in walk([value]))]
        with self._along([] if serial is None else [serial], list(values.values())):
            for index in values:
                if index not in late:
                    write(index)
            self._compute([node for reductions in self.schedule.passes for node in reductions])
            for index in late:
                write(index)
        for index, name in running.items():
            self._store_total(index, totals[index], name)

    def _in_passes(self) -> None:
        """Each pass reads the row again, and keeps a running result in each lane."""
        everywhere = range(len(self.variant.reduced))
        for reductions in self.schedule.passes:
            running = {node: self._start(node.op, node.args[0], everywhere, self.row) for node in reductions}
            with self._along(self.row, [node.args[0] for node in reductions]):
                self._compute([node.args[0] for node in reductions])
                for node, name in running.items():
                    self._add(node.op, name, self._term(node.op, node.args[0], self.row))
            for node, name in running.items():
                self.names[node] = self._fold(node.op, name, self.row)
        kept = [level for level in everywhere if level not in self.row]
        for index in self.schedule.scans:
            self.carries[index] = self.tile.let(f"tl.full({self.tile.shape(kept)}, 0, tl.float64)", "running")
        for varies in (False, True):
            if stores := [w for w in self.schedule.writes if self.schedule.operands[w[0]].varies == varies]:
                with self._along(self.row if varies else [], [node for _, node in stores]):
                    self._compute([node for _, node in stores])
                    for index, node in stores:
                        self._store_value(index, node)

    @contextmanager
    def _along(self, levels: Sequence[int], roots: Sequence[Node]) -> Iterator[None]:
        """Walk some loops, having first computed whatever the roots need that doesn't change there."""
        if levels:
            self._compute([node for node in walk(roots, self.names) if self.levels[node].isdisjoint(levels)])
        outside = dict(self.names)
        with ExitStack() as loops:
            for level in reversed(levels):
                loops.enter_context(self.tile.walk(level))
            # The loads that go to main memory are all under way before anything waits for one.
            loads = [node for node in walk(roots, self.names) if node.op == "load"]
            widest = max((len(self.levels[node]) for node in loads), default=0)
            self._compute([node for node in loads if len(self.levels[node]) == widest])
            self._compute([node for node in loads if self.levels[node].isdisjoint(self.tile.dims)])
            yield
        self.names = outside

    def _compute(self, roots: Sequence[Node]) -> None:
        tile = self.tile
        for node in walk(roots, self.names):
            if node.op == "scalar":
                name = tile.parameter(f"number{node.attr}", "fp64")
            elif node.op == "const":
                name = tile.let(primitives.constant(node), "c")
            elif node.op == "load":
                name = self._load(node)
            elif node.op in REDUCTIONS:
                name = self._fold(node.op, self._term(node.op, node.args[0], self.row), self.row)
            elif bound := primitives.bound(node):
                function, x, limit = bound
                name = tile.let(f"{function}({self.names[x]}, {self.names[limit]}, tl.PropagateNan.ALL)")
            else:
                name = tile.let(primitives.TABLE[node.op](node, *(self.names[arg] for arg in node.args)))
            self.names[node] = name

    def _load(self, node: Node) -> str:
        tile, dtype = self.tile, self.schedule.operands[node.attr].dtype
        args, levels = [self.names[arg] for arg in node.args], self.levels[node]
        if dtype == POSITION:
            position = tile.let(tile.address(node.attr))
            return tile.let(f"({position} >= 0) & ({position} < {args[0]}.to(tl.int64))")
        address, mask = tile.address(node.attr), " & ".join(filter(None, [tile.mask(levels), *args[:1]]))
        if args[1:]:
            address += f" + {args[1]}.to(tl.int64)"
        elif levels.difference(tile.moves(node.attr)).intersection(tile.dims):  # the mask has more dimensions
            address += f" + tl.zeros({tile.shape(levels)}, tl.int32)"
        return tile.let(primitives.decode(f"tl.load({_arguments(address, mask)})", dtype))

    def _total(self, index: int, node: Node) -> _Total:
        """A total is a sum, unless it is the `partial` result of another reduction."""
        levels = visited(self.schedule.operands[index], self.variant.reduced)
        summed = [level for level in levels if level not in self.tile.moves(index)]
        op, value = (node.attr, node.args[0]) if node.op == "partial" else ("sum", node)
        return _Total(op, value, levels, summed, node.op != "partial" and node.compute_dtype == "f32")

    def _neighbours(self, op: str, node: Node, summed: Collection[int]) -> int:
        """How many float32 terms are added before they widen: those that one load brings a thread."""
        if op != "sum" or node.compute_dtype != "f32" or 0 not in summed:
            return 1
        return min(self.variant.vector, self.tile.blocks[0])

    def _start(
        self, op: str, node: Node, levels: Collection[int], summed: Collection[int], short: bool = False
    ) -> str:
        """A running result, for the terms that `_term` gives."""
        shape = self.tile.shape(levels)
        shape[-1] //= self._neighbours(op, node, summed)
        dtype = primitives.TYPES["f64" if op == "sum" and not short else node.compute_dtype]
        return self.tile.let(f"tl.full({shape}, {primitives.identity(op)}, {dtype})", "running")

    def _term(self, op: str, node: Node, summed: Collection[int], short: bool = False) -> str:
        """What a tile brings to a reduction. Lanes beyond the end hold anything, so they are left out."""
        tile, name = self.tile, self.names[node]
        shape = tile.shape({*self.levels[node], *summed})
        if any(level in summed and level not in self.levels[node] for level in tile.dims):
            name = tile.let(f"tl.broadcast_to({name}, {shape})")
        if mask := tile.mask(summed):
            name = tile.let(f"tl.where({mask}, {name}, {primitives.identity(op)})")
        if (count := self._neighbours(op, node, summed)) > 1:
            groups = [*shape[:-1], shape[-1] // count, count]
            name = tile.let(f"tl.sum(tl.reshape({name}, {groups}), {len(shape)})")
        if op == "sum" and node.compute_dtype != "f64" and not short:
            return tile.let(f"{name}.to(tl.float64)")
        return tile.let(f"{name} * {name}") if op == "squares" else name

    def _add(self, op: str, running: str, term: str) -> None:
        self.tile.line(f"{running} = {primitives.combine(op, running, term)}")

    def _fold(self, op: str, name: str, levels: Collection[int]) -> str:
        for dim, level in enumerate(self.tile.dims):
            if level in levels:
                name = self.tile.let(primitives.fold(op, name, dim))
        return name

    def _store_value(self, index: int, node: Node) -> None:
        levels = self.tile.moves(index) | self.levels[node]
        self._store(
            index, self._scan(index, node) if index in self.schedule.scans else self.names[node], levels
        )

    def _scan(self, index: int, node: Node) -> str:
        """The running sums along the tile's rows, after those of the tiles before it."""
        tile = self.tile
        name = term = self._term("sum", node, self.row)
        for dim, level in enumerate(tile.dims):
            if level in self.row:
                name = tile.let(f"tl.cumsum({term}, {dim})")
        if carry := self.carries.get(index):
            name = tile.let(f"{name} + {carry}")
            self._add("sum", carry, self._fold("sum", term, self.row))
        return tile.let(f"{name}.to({primitives.TYPES[COMPUTE_DTYPES[self.schedule.operands[index].dtype]]})")

    def _store_total(self, index: int, total: _Total, name: str) -> None:
        if total.short and any(level in total.summed for level in self.tile.dims):
            wide = self._fold(total.op, self.tile.let(f"{name}.to(tl.float64)"), total.summed)
            name = self.tile.let(f"{wide}.to(tl.float32)")
        else:
            name = self._fold(total.op, name, total.summed)
        self._store(index, name, self.tile.moves(index), total.summed)

    def _store(self, index: int, name: str, levels: frozenset[int], summed: Sequence[int] = ()) -> None:
        tile = self.tile
        address, mask = tile.address(index, summed), tile.mask(levels)
        spanned = tile.moves(index).intersection(tile.dims)
        if not spanned or spanned != levels.intersection(tile.dims):  # the pointers need the value's shape
            address += f" + tl.zeros({tile.shape(levels)}, tl.int32)"
        value = primitives.encode(name, self.schedule.operands[index].dtype)
        tile.line(f"tl.store({_arguments(address, value, mask)})")


def _arguments(*texts: str) -> str:
    return ", ".join(text for text in texts if text)
