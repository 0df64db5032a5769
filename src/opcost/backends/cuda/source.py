"""Write a variant as a Triton function."""

from __future__ import annotations

import textwrap
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import NamedTuple

from opcost.backends.cuda import primitives
from opcost.backends.cuda.stage import Variant, used, visited
from opcost.backends.cuda.tile import Tile
from opcost.compiler.graph import REDUCTIONS, Node, walk

NAME = "opcost_kernel"


class Source(NamedTuple):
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


@lru_cache(maxsize=1024)
def source(variant: Variant) -> Source:
    tile, operands = _Writer(variant).tile, variant.schedule.operands
    pointers = {f"t{i}": primitives.STORAGE[operands[i].dtype].pointer for i in used(variant.schedule)}
    numbers = dict(sorted(tile.parameters.items()))
    head = textwrap.wrap(f"def {NAME}({', '.join(pointers | numbers)}):", 100, subsequent_indent=" " * 8)
    text = "\n".join([*head, *tile.lines, ""])
    return Source(text, tuple(pointers.items()), tuple(numbers.items()), variant.warps)


class _Writer:
    def __init__(self, variant: Variant) -> None:
        self.variant, self.schedule, self.tile = variant, variant.schedule, Tile(variant)
        self.row = [level for level, flag in enumerate(variant.reduced) if flag]
        self.names: dict[Node, str] = {}
        self.levels: dict[Node, frozenset[int]] = {}
        """The loops along which each value changes."""
        for node in walk(self.schedule.roots):
            levels = frozenset().union(*(self.levels[arg] for arg in node.args))
            if node.op in REDUCTIONS:
                levels = levels.difference(self.row)
            self.levels[node] = self.tile.moves(node.attr) if node.op == "load" else levels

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
            index: self._start(total.op, total.value.kind, total.levels)
            for index, total in totals.items()
            if serial in total.summed
        }
        roots = [node for _, node in stores] + [total.value for total in totals.values()]
        with self._along([] if serial is None else [serial], roots):
            self._store_all(stores)
            for index, total in totals.items():
                term = self._term(total.op, total.value, total.summed)
                if index in running:
                    self._add(total.op, running[index], term)
                else:
                    self._store_total(index, total, term)
        for index, name in running.items():
            self._store_total(index, totals[index], name)

    def _in_passes(self) -> None:
        """Each pass reads the row again, and keeps a running result in each lane."""
        everywhere = range(len(self.variant.reduced))
        for reductions in self.schedule.passes:
            running = {node: self._start(node.op, node.kind, everywhere) for node in reductions}
            with self._along(self.row, [node.args[0] for node in reductions]):
                for node, name in running.items():
                    self._add(node.op, name, self._term(node.op, node.args[0], self.row))
            for node, name in running.items():
                self.names[node] = self._fold(node.op, name, self.row)
        for varies in (False, True):
            if stores := [w for w in self.schedule.writes if self.schedule.operands[w[0]].varies == varies]:
                with self._along(self.row if varies else [], [node for _, node in stores]):
                    self._store_all(stores)

    @contextmanager
    def _along(self, levels: Sequence[int], roots: Sequence[Node]) -> Iterator[None]:
        """Walk some loops with the roots computed, having first computed what doesn't change there."""
        if levels:
            self._compute([node for node in walk(roots, self.names) if self.levels[node].isdisjoint(levels)])
        outside = dict(self.names)
        with ExitStack() as loops:
            for level in reversed(levels):
                loops.enter_context(self.tile.walk(level))
            # The loads that go to main memory are all under way before anything waits for one.
            loads = [node for node in walk(roots, self.names) if node.op == "load"]
            widest = max((len(self.levels[node]) for node in loads), default=0)
            self._compute([*(node for node in loads if len(self.levels[node]) == widest), *roots])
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
                raw = f"tl.load({_arguments(tile.address(node.attr), tile.mask(self.levels[node]))})"
                name = tile.let(primitives.decode(raw, self.schedule.operands[node.attr].dtype))
            elif node.op in REDUCTIONS:
                name = self._fold(node.op, self._term(node.op, node.args[0], self.row), self.row)
            else:
                name = tile.let(primitives.TABLE[node.op](node, *(self.names[arg] for arg in node.args)))
            self.names[node] = name

    def _total(self, index: int, node: Node) -> _Total:
        """A total is a sum, unless it is the `partial` result of another reduction."""
        levels = visited(self.schedule.operands[index], self.variant.reduced)
        summed = [level for level in levels if level not in self.tile.moves(index)]
        op, value = (node.attr, node.args[0]) if node.op == "partial" else ("sum", node)
        return _Total(op, value, levels, summed)

    def _start(self, op: str, kind: str, levels: Collection[int]) -> str:
        dtype = primitives.TYPES["f64" if op == "sum" else kind]
        return self.tile.let(
            f"tl.full({self.tile.shape(levels)}, {primitives.identity(op)}, {dtype})", "running"
        )

    def _term(self, op: str, node: Node, levels: Collection[int]) -> str:
        """Lanes beyond the end hold anything, so they count as the reduction's identity."""
        name = self.names[node]
        if mask := self.tile.mask(levels):
            name = self.tile.let(f"tl.where({mask}, {name}, {primitives.identity(op)})")
        term = primitives.term(op, name, node.kind)
        return name if term == name else self.tile.let(term)

    def _add(self, op: str, running: str, term: str) -> None:
        self.tile.line(f"{running} = {primitives.combine(op, running, term)}")

    def _fold(self, op: str, name: str, levels: Collection[int]) -> str:
        for dim, level in enumerate(self.tile.dims):
            if level in levels:
                name = self.tile.let(primitives.fold(op, name, dim))
        return name

    def _store_all(self, stores: Sequence[tuple[int, Node]]) -> None:
        for index, node in stores:
            self._store(index, self.names[node], self.tile.moves(index) | self.levels[node])

    def _store_total(self, index: int, total: _Total, name: str) -> None:
        self._store(index, self._fold(total.op, name, total.summed), self.tile.moves(index), total.summed)

    def _store(self, index: int, name: str, levels: frozenset[int], summed: Sequence[int] = ()) -> None:
        tile = self.tile
        address, mask = tile.address(index, summed), tile.mask(levels)
        if not mask or mask != tile.mask(tile.moves(index)):  # the pointers need the value's shape
            address += f" + tl.zeros({tile.shape(levels)}, tl.int32)"
        value = primitives.encode(name, self.schedule.operands[index].dtype)
        tile.line(f"tl.store({_arguments(address, value, mask)})")


def _arguments(*texts: str) -> str:
    return ", ".join(text for text in texts if text)
