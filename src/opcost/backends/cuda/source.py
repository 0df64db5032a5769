"""This module writes a variant's kernel as the source of a Triton function."""

from __future__ import annotations

import textwrap
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import NamedTuple

from opcost.backends.cuda import primitives
from opcost.backends.cuda.stage import CudaVariant, pointer_operands, varying_levels, written_levels
from opcost.backends.cuda.tile import TileBuilder
from opcost.compiler.graph import REDUCTIONS, Node, walk
from opcost.compiler.operands import POSITION
from opcost.compiler.program import COMPUTE_DTYPES

NAME = "opcost_kernel"


class TritonSource(NamedTuple):
    """A Triton source is one kernel's text, with the signature and warp count that compiling it needs."""

    text: str
    """`text` is a module that defines the function `NAME`, without its decorator."""
    pointers: tuple[tuple[str, str], ...]
    numbers: tuple[tuple[str, str], ...]
    """`pointers` and then `numbers` give the name and type of each of the function's parameters."""
    warps: int


class _TotalSum(NamedTuple):
    """This record says how a kernel reduces `value` with `op` into an operand whose role is "total"."""

    op: str
    value: Node
    levels: list[int]
    """`levels` lists the loops in which the total gets terms, and `summed` those that it sums over."""
    summed: list[int]
    in_float32: bool
    """`in_float32` says whether the running sum is float32. `Stage` keeps such a sum short."""


@lru_cache(maxsize=1024)
def source(variant: CudaVariant) -> TritonSource:
    """Generate the Triton source for a variant."""
    tile, operands = _KernelWriter(variant).tile, variant.schedule.operands
    pointers = {
        f"t{i}": primitives.STORAGE[operands[i].dtype].pointer for i in pointer_operands(variant.schedule)
    }
    numbers = dict(sorted(tile.parameters.items()))
    head = textwrap.wrap(f"def {NAME}({', '.join(pointers | numbers)}):", 100, subsequent_indent=" " * 8)
    text = "\n".join([*head, *tile.lines, ""])
    return TritonSource(text, tuple(pointers.items()), tuple(numbers.items()), variant.warps)


class _KernelWriter:
    """Constructing a writer writes a kernel's body into its `tile`. `names` maps nodes to variables."""

    def __init__(self, variant: CudaVariant) -> None:
        self.variant, self.schedule, self.tile = variant, variant.schedule, TileBuilder(variant)
        self.row = [level for level, flag in enumerate(variant.reduced) if flag]
        self.names: dict[Node, str] = {}
        self.carries: dict[int, str] = {}
        """`carries` names the variable with the sum so far, for each scan along a row of several tiles."""
        self.levels = varying_levels(self.schedule, variant.stride_classes, tuple(self.row))

        kept = [level for level, flag in enumerate(variant.reduced) if not flag]
        self.tile.locate(kept)
        for level in kept:
            if level != variant.serial:
                self.tile.enter(level, f"place{level}")
        if variant.tiling.looped:
            self._sweep_per_pass()
        else:
            self._single_sweep()

    def _single_sweep(self) -> None:
        """Write a body that reads its data once, since the tile holds whole rows or nothing is reduced."""
        tile, serial = self.tile, self.variant.serial
        for level in self.row:
            tile.enter(level, None)
        totals = {}
        for index, node in self.schedule.writes:
            if self.schedule.operands[index].role == "total":
                totals[index] = self._total(index, node)
        stores = [(index, node) for index, node in self.schedule.writes if index not in totals]
        running = {
            index: self._accumulator(total.op, total.value, total.levels, total.summed, total.in_float32)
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
            term = self._term(total.op, total.value, total.summed, total.in_float32)
            if index in running:
                self._accumulate(total.op, running[index], term)
            else:
                self._store_total(index, total, term)

        # What needs no reduction goes first, to free its registers before the threads wait for each other.
        late = [i for i, value in values.items() if any(node.op in REDUCTIONS for node in walk([value]))]
        with self._loops_along([] if serial is None else [serial], list(values.values())):
            for index in values:
                if index not in late:
                    write(index)
            self._compute([node for reductions in self.schedule.passes for node in reductions])
            for index in late:
                write(index)
        for index, name in running.items():
            self._store_total(index, totals[index], name)

    def _sweep_per_pass(self) -> None:
        """Write a body in which each pass loops over the row again, with a running result in each lane."""
        everywhere = range(len(self.variant.reduced))
        for reductions in self.schedule.passes:
            running = {
                node: self._accumulator(node.op, node.args[0], everywhere, self.row) for node in reductions
            }
            with self._loops_along(self.row, [node.args[0] for node in reductions]):
                self._compute([node.args[0] for node in reductions])
                for node, name in running.items():
                    self._accumulate(node.op, name, self._term(node.op, node.args[0], self.row))
            for node, name in running.items():
                self.names[node] = self._reduce_tile(node.op, name, self.row)
        kept = [level for level in everywhere if level not in self.row]
        for index in self.schedule.scans:
            self.carries[index] = self.tile.let(f"tl.full({self.tile.shape(kept)}, 0, tl.float64)", "running")
        for varies in (False, True):
            stores = {
                index: node
                for index, node in self.schedule.writes
                if self.schedule.operands[index].varies == varies
            }
            if not stores:
                continue
            values = list(stores.values())
            with self._loops_along(self.row if varies else [], values):
                self._compute(values)
                for index, node in stores.items():
                    self._store_value(index, node)

    @contextmanager
    def _loops_along(self, levels: Sequence[int], roots: Sequence[Node]) -> Iterator[None]:
        """Write loops at these levels round the `with` body, and hoist the roots' invariant parts."""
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
        """Write an assignment for each node under the roots that has no variable yet."""
        tile = self.tile
        for node in walk(roots, self.names):
            if node.op == "scalar":
                name = tile.parameter(f"number{node.attr}", "fp64")
            elif node.op == "const":
                name = tile.let(primitives.constant(node), "c")
            elif node.op == "load":
                name = self._load(node)
            elif node.op in REDUCTIONS:
                name = self._reduce_tile(node.op, self._term(node.op, node.args[0], self.row), self.row)
            elif clamp := primitives.as_clamp(node):
                function, x, limit = clamp
                name = tile.let(f"{function}({self.names[x]}, {self.names[limit]}, tl.PropagateNan.ALL)")
            else:
                name = tile.let(primitives.TABLE[node.op](node, *(self.names[arg] for arg in node.args)))
            self.names[node] = name

    def _load(self, node: Node) -> str:
        """Write a load with its mask, or a `POSITION` operand's range test, and return the variable."""
        tile, dtype = self.tile, self.schedule.operands[node.attr].dtype
        args, levels = [self.names[arg] for arg in node.args], self.levels[node]
        if dtype == POSITION:
            position = tile.let(tile.address(node.attr))
            return tile.let(f"({position} >= 0) & ({position} < {args[0]}.to(tl.int64))")
        address, mask = tile.address(node.attr), tile.mask(levels)
        if args:  # A load's first argument is its own mask, and its second is a gather's offset.
            mask = f"{mask} & {args[0]}" if mask else args[0]
        if len(args) > 1:
            address += f" + {args[1]}.to(tl.int64)"
        elif levels.difference(tile.address_levels(node.attr)).intersection(tile.dims):
            # The pointers must have the shape of the mask and of the value.
            address += f" + tl.zeros({tile.shape(levels)}, tl.int32)"
        return tile.let(primitives.decode(f"tl.load({_arguments(address, mask)})", dtype, node.compute_dtype))

    def _total(self, index: int, node: Node) -> _TotalSum:
        """Describe the write to a total. It is a sum, unless a `partial` node names another reduction."""
        levels = written_levels(self.schedule.operands[index], self.variant.reduced)
        summed = [level for level in levels if level not in self.tile.address_levels(index)]
        if node.op == "partial":
            return _TotalSum(node.attr, node.args[0], levels, summed, in_float32=False)
        return _TotalSum("sum", node, levels, summed, in_float32=node.compute_dtype == "f32")

    def _neighbours(self, op: str, node: Node, summed: Collection[int]) -> int:
        """Return how many float32 terms are added before they widen: those that one load brings a thread."""
        if op != "sum" or node.compute_dtype != "f32" or 0 not in summed:
            return 1
        return min(self.variant.vector, self.tile.blocks[0])

    def _accumulator(
        self, op: str, node: Node, levels: Collection[int], summed: Collection[int], in_float32: bool = False
    ) -> str:
        """Write a variable that starts at the identity and takes terms from `_term`. Return its name."""
        shape = self.tile.shape(levels)
        shape[-1] //= self._neighbours(op, node, summed)
        dtype = primitives.TYPES["f64" if op == "sum" and not in_float32 else node.compute_dtype]
        return self.tile.let(f"tl.full({shape}, {primitives.identity_literal(op)}, {dtype})", "running")

    def _term(self, op: str, node: Node, summed: Collection[int], in_float32: bool = False) -> str:
        """Write the terms that one tile adds to a reduction, and return their variable.

        Lanes beyond a loop's end may hold anything, so they are replaced by the reduction's identity.
        """
        tile, name = self.tile, self.names[node]
        shape = tile.shape({*self.levels[node], *summed})
        if any(level in summed and level not in self.levels[node] for level in tile.dims):
            name = tile.let(f"tl.broadcast_to({name}, {shape})")
        if mask := tile.mask(summed):
            name = tile.let(f"tl.where({mask}, {name}, {primitives.identity_literal(op)})")
        if (count := self._neighbours(op, node, summed)) > 1:
            groups = [*shape[:-1], shape[-1] // count, count]
            name = tile.let(f"tl.sum(tl.reshape({name}, {groups}), {len(shape)})")
        if op == "sum" and node.compute_dtype != "f64" and not in_float32:
            return tile.let(f"{name}.to(tl.float64)")
        return tile.let(f"{name} * {name}") if op == "squares" else name

    def _accumulate(self, op: str, running: str, term: str) -> None:
        self.tile.line(f"{running} = {primitives.combine(op, running, term)}")

    def _reduce_tile(self, op: str, name: str, levels: Collection[int]) -> str:
        """Write the reduction of a variable along the tile's dimensions at these levels, and return it."""
        for dim, level in enumerate(self.tile.dims):
            if level in levels:
                name = self.tile.let(primitives.reduce_dim(op, name, dim))
        return name

    def _store_value(self, index: int, node: Node) -> None:
        """Write the store of a node's value to an output, or of its cumulative sums if that is a scan."""
        levels = self.tile.address_levels(index) | self.levels[node]
        name = self._scan(index, node) if index in self.schedule.scans else self.names[node]
        self._store(index, name, levels)

    def _scan(self, index: int, node: Node) -> str:
        """Write the cumulative sums along the tile's rows, continuing from earlier tiles, and return them."""
        tile = self.tile
        name = term = self._term("sum", node, self.row)
        for dim, level in enumerate(tile.dims):
            if level in self.row:
                name = tile.let(f"tl.cumsum({term}, {dim})")
        if carry := self.carries.get(index):
            name = tile.let(f"{name} + {carry}")
            self._accumulate("sum", carry, self._reduce_tile("sum", term, self.row))
        compute_dtype = COMPUTE_DTYPES[self.schedule.operands[index].dtype]
        return tile.let(f"{name}.to({primitives.TYPES[compute_dtype]})")

    def _store_total(self, index: int, total: _TotalSum, name: str) -> None:
        """Reduce a total's terms within the tile, sums in float64, and store them to this program's slot."""
        if total.in_float32 and any(level in total.summed for level in self.tile.dims):
            wide = self._reduce_tile(total.op, self.tile.let(f"{name}.to(tl.float64)"), total.summed)
            name = self.tile.let(f"{wide}.to(tl.float32)")
        else:
            name = self._reduce_tile(total.op, name, total.summed)
        self._store(index, name, self.tile.address_levels(index), total.summed)

    def _store(self, index: int, name: str, levels: frozenset[int], summed: Sequence[int] = ()) -> None:
        """Write the masked store of a variable, which varies along `levels`, to an operand."""
        tile = self.tile
        address, mask = tile.address(index, summed), tile.mask(levels)
        spanned = tile.address_levels(index).intersection(tile.dims)
        if not spanned or spanned != levels.intersection(tile.dims):
            # The pointers must have the shape of the mask and of the value.
            address += f" + tl.zeros({tile.shape(levels)}, tl.int32)"
        value = primitives.encode(name, self.schedule.operands[index].dtype)
        tile.line(f"tl.store({_arguments(address, value, mask)})")


def _arguments(*texts: str) -> str:
    return ", ".join(text for text in texts if text)
