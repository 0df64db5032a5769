"""Run an epilogue on a block of sums, while those are still in the cache.

The epilogue is a routine of its own, which the products' kernels call through their tables. So a new epilogue
compiles only its own few instructions, and one launch can serve several.

The result is seen as (batch, image, height, width, column), whose three middle dimensions make the rows.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from llvmlite import ir

from opcost.backends.cpu.builder import F32, F64, I8, TYPES, Value
from opcost.backends.cpu.expressions import Expressions, Streams, frontier
from opcost.backends.cpu.memory import Access, Span, Stream
from opcost.backends.cpu.plan import Variant
from opcost.backends.cpu.primitives import STORAGE
from opcost.backends.cpu.products.integers import Int, IntLike, IntVariable
from opcost.backends.cpu.products.machine import Machine
from opcost.backends.cpu.products.operands import ITEMSIZE, BoundEpilogue, Epilogue
from opcost.backends.cpu.products.prefetch import PrefetchRange
from opcost.backends.cpu.products.routine import RoutineBuilder, compile_routine, float_bits, size_of
from opcost.compiler.graph import Node, walk
from opcost.compiler.schedule import Schedule, bind

PREFETCHED = 2  # tensors: an output and a residual, say
CHUNK = 512  # columns whose hoisted values are kept at once


class EpilogueArguments(NamedTuple):
    """The routine's arguments: a block of sums, and its place in the result. Strides are in bytes."""

    table: IntLike
    """The words that `epilogue_table` gave."""
    tensors: IntLike
    """The addresses of the kernel's tensors."""
    sums: IntLike
    """float32 rows, each with room for whole vectors."""
    row_stride: IntLike
    accumulator_stride: IntLike
    batch: IntLike
    first_row: IntLike
    rows: IntLike
    first_column: IntLike
    columns: IntLike


class EpilogueHeader(NamedTuple):
    """The start of an epilogue's table. After it come a `EpilogueTensor` for each tensor, and the numbers."""

    routine: IntLike
    height: IntLike
    width: IntLike
    first_prefetched: IntLike
    second_prefetched: IntLike
    """The offset in bytes, from this header, of a tensor whose blocks are worth prefetching, or 0."""


class EpilogueTensor(NamedTuple):
    """A tensor's place among the kernel's, and its strides in bytes."""

    tensor: IntLike
    batch: IntLike
    image: IntLike
    height: IntLike
    width: IntLike
    column: IntLike


class OperandUse(NamedTuple):
    """What an epilogue's code assumes of an operand."""

    access: Access
    varies_by_row: bool
    accumulator: int | None = None


@lru_cache(maxsize=1024)
def estimate_cycles(epilogue: Epilogue) -> int:
    """About what the epilogue takes for one vector."""
    return 2 + len(walk(bind(epilogue.program).schedule.roots)) // 3


def epilogue_table(
    machine: Machine,
    bound_epilogue: BoundEpilogue,
    strides: Sequence[Sequence[int]],
    rows: Sequence[int],
    first_tensor: int,
) -> list[int]:
    """`strides` are the tail's, along all five dimensions, and `rows` gives the middle three sizes.

    The tail's tensors are the kernel's from `first_tensor` on.
    """
    binding, accumulators = bind(bound_epilogue.epilogue.program), bound_epilogue.epilogue.accumulators
    images, height, width = rows
    words: list[int] = []
    uses, bulky, dense = [], [], True
    for operand, position in zip(binding.schedule.operands, binding.positions, strict=True):
        if position < accumulators:
            uses.append(OperandUse("contiguous", True, position))
            continue
        _, image, line, row, column = steps = strides[position - accumulators]
        stored, size = operand.role == "store", ITEMSIZE[operand.dtype]
        access: Access = "contiguous" if column == 1 else "strided" if column or stored else "broadcast"
        uses.append(OperandUse(access, stored or bool(image or line or row)))
        if column == 1 and row:
            bulky.append(size_of(EpilogueHeader) + 8 * len(words))
        words += first_tensor + position - accumulators, *[step * size for step in steps]
        dense &= (height == 1 or line == width * row) and (images == 1 or image == height * width * row)
    if dense:
        height, width = 1, images * height * width
    routine = compile_routine(emit_epilogue, machine, binding.schedule, tuple(uses))
    first, second, *_ = [*bulky, 0, 0] if dense else (0, 0)
    return [
        *EpilogueHeader(routine, height, width, first, second),
        *words,
        *map(float_bits, binding.numbers(bound_epilogue.numbers, ())),
    ]


def touched_ranges(f: RoutineBuilder, sums: EpilogueArguments) -> Iterator[PrefetchRange]:
    """The memory that the epilogue will read and write for a block of sums."""
    for offset in f.read_record(EpilogueHeader, sums.table)[-PREFETCHED:]:
        t = f.read_record(EpilogueTensor, sums.table + offset.at_least(size_of(EpilogueHeader)))
        start = f.word_at(sums.tensors, t.tensor) + sums.batch * t.batch
        start += sums.first_row * t.width + sums.first_column * t.column
        yield PrefetchRange(start, sums.columns * t.column, t.width, sums.rows).only_if(f, offset > 0)


def run_epilogue(f: RoutineBuilder, sums: EpilogueArguments) -> None:
    f.invoke(f.read_record(EpilogueHeader, sums.table).routine, sums)


def emit_epilogue(machine: Machine, schedule: Schedule, uses: tuple[OperandUse, ...]) -> ir.Module:
    return _EpilogueEmitter(machine, schedule, uses).emit()


class _EpilogueEmitter:
    def __init__(self, machine: Machine, schedule: Schedule, uses: tuple[OperandUse, ...]) -> None:
        self.f = f = RoutineBuilder(machine, EpilogueArguments)
        self.args: EpilogueArguments = f.arguments
        self.schedule, self.uses = schedule, uses
        accesses = tuple(use.access for use in uses)
        variant = Variant(schedule, accesses, tiled=False, folded=False, outer=False, bulky=(), narrow=())
        self.code = Expressions(f, machine.target, variant)
        address = self.args.table + size_of(EpilogueHeader)
        self.tensors: dict[int, EpilogueTensor] = {}
        for index, use in enumerate(uses):
            if use.accumulator is None:
                self.tensors[index] = f.read_record(EpilogueTensor, address)
                address += size_of(EpilogueTensor)
        by_row: set[Node] = set()
        for node in walk(schedule.roots):
            if node.op == "scalar":
                self.code.scalars[node] = f.read(address.pointer, node.attr, F64)
            if uses[node.attr].varies_by_row if node.op == "load" else by_row.intersection(node.args):
                by_row.add(node)
        self.hoisted = frontier(schedule.roots, [node for node in walk(schedule.roots) if node in by_row])

    def emit(self) -> ir.Module:
        f, args, code = self.f, self.args, self.code
        with f.for_range(0, args.columns, CHUNK) as chunk:
            columns, starts = (args.columns - chunk).at_most(CHUNK), self._starts(chunk)
            parked = self._hoist(columns, self._streams(starts))
            header, done = f.read_record(EpilogueHeader, args.table), IntVariable(f, 0)
            with f.while_below(done, args.rows) as first:
                line, x = (args.first_row + first) // header.width, (args.first_row + first) % header.width
                image, y = line // header.height, line % header.height
                count = (args.rows - first).at_most(header.width - x)
                origins = [(start + first * args.row_stride, args.row_stride) for start in starts]
                for index, t in self.tensors.items():
                    origins[index] = starts[index] + image * t.image + y * t.height + x * t.width, t.width
                with f.for_range(0, count) as row, code.region():
                    self._row(columns, self._streams([at + row * step for at, step in origins]), parked)
                done.add(count)
        return f.finish()

    def _starts(self, chunk: Int) -> list[Int]:
        """Each operand's address in the chunk's first column, before any step along rows."""
        args, starts = self.args, []
        for index, use in enumerate(self.uses):
            if t := self.tensors.get(index):
                offset = args.batch * t.batch + (args.first_column + chunk) * t.column
                starts.append(self.f.word_at(args.tensors, t.tensor) + offset)
            else:
                starts.append(args.sums + args.accumulator_stride * use.accumulator + chunk * 4)
        return starts

    def _streams(self, addresses: Sequence[Int]) -> Streams:
        streams = {index: Stream(at.pointer, F32, padded=True) for index, at in enumerate(addresses)}
        for index, tensor in self.tensors.items():
            element, access = STORAGE[self.schedule.operands[index].dtype], self.uses[index].access
            streams[index] = Stream(streams[index].pointer, element, access, tensor.column.value)
        return streams

    def _hoist(self, columns: Int, streams: Streams) -> dict[Node, Stream]:
        """Compute what all rows share. Gives the arrays that hold the values which vary by column."""
        code, parked = self.code, {}
        for node in self.hoisted:
            if node in code.uniform:
                code.scalar(node, streams)
            else:
                element = I8 if node.kind == "bool" else TYPES[node.kind]
                parked[node] = Stream(self.f.array(element, CHUNK), element, padded=True)

        def park(span: Span, values: dict[Node, Value]) -> None:
            for node, stream in parked.items():
                code.park(values[node], node, stream, span)

        if parked:
            code.loop(columns.value, list(parked), streams, {}, park, unroll=False)
        return parked

    def _row(self, columns: Int, streams: Streams, parked: dict[Node, Stream]) -> None:
        code, writes = self.code, []
        for index, node in self.schedule.writes:
            dtype = self.schedule.operands[index].dtype
            repeated = node.op == "round" and node.attr == dtype and node not in parked  # by the store
            writes.append((index, node.args[0] if repeated else node, dtype))

        def store(span: Span, values: dict[Node, Value]) -> None:
            for index, node, dtype in writes:
                code.memory.store(code.primitives.encode(values[node], dtype), streams[index], span)

        code.loop(columns.value, [node for _, node, _ in writes], streams, parked, store)
