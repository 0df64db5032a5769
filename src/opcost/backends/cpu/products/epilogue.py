"""Run an epilogue on a block of sums while the block is still in the cache.

The epilogue is a routine of its own, which a product's kernel calls through its table. So a new epilogue
compiles only its own few instructions, and one launch can run several epilogues.

The result is indexed as (batch, image, height, width, column). The middle three together make the rows.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from llvmlite import ir

from opcost.backends.cpu.builder import F32, F64, I8, TYPES, IRValue, size_of
from opcost.backends.cpu.expressions import Expressions, Streams, frontier
from opcost.backends.cpu.integers import Int, IntLike, IntVariable
from opcost.backends.cpu.memory import Access, Span, Stream
from opcost.backends.cpu.primitives import STORAGE
from opcost.backends.cpu.products.machine import Machine
from opcost.backends.cpu.products.operands import ITEMSIZE, BoundEpilogue, Epilogue
from opcost.backends.cpu.products.prefetch import PrefetchRange
from opcost.backends.cpu.products.routine import RoutineBuilder, compile_routine, float_bits
from opcost.backends.cpu.variant import CpuVariant
from opcost.compiler.graph import Node, walk
from opcost.compiler.operands import CallValues
from opcost.compiler.schedule import Schedule, bind

PREFETCHED = 2  # the most tensors of an epilogue that are prefetched, such as an output and a residual
CHUNK = 512  # the most columns whose hoisted values are kept at once


class EpilogueArguments(NamedTuple):
    """The epilogue's arguments: a block of sums, and its position in the result. Strides are in bytes."""

    table: IntLike
    """The address of the words that `epilogue_table` returned."""
    tensors: IntLike
    """The address of the array of the kernel's tensor addresses."""
    sums: IntLike
    """The address of the float32 sums, whose rows are padded to whole vectors."""
    row_stride: IntLike
    accumulator_stride: IntLike
    batch: IntLike
    first_row: IntLike
    rows: IntLike
    first_column: IntLike
    columns: IntLike


class EpilogueHeader(NamedTuple):
    """The start of an epilogue's table. An `EpilogueTensor` for each tensor follows, and then the scalars."""

    routine: IntLike
    height: IntLike
    width: IntLike
    first_prefetched: IntLike
    second_prefetched: IntLike
    """Each is the offset in bytes from this header to the record of a tensor to prefetch, or 0 for none."""


class EpilogueTensor(NamedTuple):
    """A tensor's index among the kernel's tensors, and its strides in bytes."""

    tensor: IntLike
    batch: IntLike
    image: IntLike
    height: IntLike
    width: IntLike
    column: IntLike


class OperandUse(NamedTuple):
    """How an epilogue reads or writes one operand. Each combination of uses is compiled separately."""

    access: Access
    varies_by_row: bool
    accumulator: int | None = None
    """The index of the product, if the operand is a product's sums and not a tensor."""


@lru_cache(maxsize=1024)
def estimate_cycles(epilogue: Epilogue) -> int:
    """Estimate the cycles that the epilogue takes for one vector of results."""
    return 2 + len(walk(bind(epilogue.program).schedule.roots)) // 3


def epilogue_table(
    machine: Machine,
    bound_epilogue: BoundEpilogue,
    strides: Sequence[Sequence[int]],
    rows: Sequence[int],
    first_tensor: int,
) -> list[int]:
    """Compile an epilogue for these strides, and return its part of the kernel's table.

    Args:
        machine: The CPU to compile for.
        bound_epilogue: The epilogue and its scalars. Its own strides aren't read.
        strides: The strides of each of its tensors, along all five dimensions of the result.
        rows: The sizes of the image, height and width dimensions.
        first_tensor: The index of its first tensor among the kernel's tensors.
    """
    binding, accumulators = bind(bound_epilogue.epilogue.program), bound_epilogue.epilogue.accumulators
    images, height, width = rows
    words: list[int] = []
    uses, prefetched, dense = [], [], True
    for operand, position in zip(binding.schedule.operands, binding.positions, strict=True):
        if position < accumulators:
            uses.append(OperandUse("contiguous", True, position))
            continue
        _, image, line, row, column = steps = strides[position - accumulators]
        stored, size = operand.role == "store", ITEMSIZE[operand.dtype]
        access: Access = "contiguous"
        if column != 1:
            access = "strided" if column or stored else "broadcast"
        uses.append(OperandUse(access, stored or bool(image or line or row)))
        if column == 1 and row:
            prefetched.append(size_of(EpilogueHeader) + 8 * len(words))
        words += first_tensor + position - accumulators, *[step * size for step in steps]
        dense &= (height == 1 or line == width * row) and (images == 1 or image == height * width * row)
    if dense:
        height, width = 1, images * height * width
    routine = compile_routine(emit_epilogue, machine, binding.schedule, tuple(uses))
    first, second, *_ = [*prefetched, 0, 0] if dense else (0, 0)
    return [
        *EpilogueHeader(routine, height, width, first, second),
        *words,
        *map(float_bits, binding.numbers(CallValues((), bound_epilogue.numbers, ()))),
    ]


def touched_ranges(f: RoutineBuilder, sums: EpilogueArguments) -> Iterator[PrefetchRange]:
    """Yield the ranges to prefetch, from the tensors that the epilogue will read and write for this block."""
    for offset in f.read_record(EpilogueHeader, sums.table)[-PREFETCHED:]:
        t = f.read_record(EpilogueTensor, sums.table + offset.at_least(size_of(EpilogueHeader)))
        start = f.word_at(sums.tensors, t.tensor) + sums.batch * t.batch
        start += sums.first_row * t.width + sums.first_column * t.column
        yield PrefetchRange(start, sums.columns * t.column, t.width, sums.rows).only_if(f, offset > 0)


def run_epilogue(f: RoutineBuilder, sums: EpilogueArguments) -> None:
    """Emit a call of the epilogue on a block of sums."""
    f.invoke(f.read_record(EpilogueHeader, sums.table).routine, sums)


def emit_epilogue(machine: Machine, schedule: Schedule, uses: tuple[OperandUse, ...]) -> ir.Module:
    """Emit the routine that runs an elementwise program on a block of sums."""
    return _EpilogueEmitter(machine, schedule, uses).emit()


class _EpilogueEmitter:
    """Emits an epilogue. Values that are the same in every row are hoisted out of the loop over rows."""

    def __init__(self, machine: Machine, schedule: Schedule, uses: tuple[OperandUse, ...]) -> None:
        self.f = f = RoutineBuilder(machine, EpilogueArguments)
        self.args: EpilogueArguments = f.arguments
        self.schedule, self.uses = schedule, uses
        accesses = tuple(use.access for use in uses)
        variant = CpuVariant(
            schedule, accesses, tiled=False, folded=False, outer=False, prefetched=(), float32_totals=()
        )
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
        """Emit the loops over chunks of columns, over the block's image lines, and over each line's rows."""
        f, args, code = self.f, self.args, self.code
        with f.for_range(0, args.columns, CHUNK) as chunk:
            columns, starts = (args.columns - chunk).at_most(CHUNK), self._starts(chunk)
            arrays = self._hoist(columns, self._streams(starts))
            header, done = f.read_record(EpilogueHeader, args.table), IntVariable(f, 0)
            with f.while_below(done, args.rows) as first:
                line, x = (args.first_row + first) // header.width, (args.first_row + first) % header.width
                image, y = line // header.height, line % header.height
                count = (args.rows - first).at_most(header.width - x)
                origins = [(start + first * args.row_stride, args.row_stride) for start in starts]
                for index, t in self.tensors.items():
                    origins[index] = starts[index] + image * t.image + y * t.height + x * t.width, t.width
                with f.for_range(0, count) as row, code.region():
                    self._row(columns, self._streams([at + row * step for at, step in origins]), arrays)
                done.add(count)
        return f.finish()

    def _starts(self, chunk: Int) -> list[Int]:
        """Return each operand's address at the chunk's first column, with no row offset yet."""
        args, starts = self.args, []
        for index, use in enumerate(self.uses):
            if t := self.tensors.get(index):
                offset = args.batch * t.batch + (args.first_column + chunk) * t.column
                starts.append(self.f.word_at(args.tensors, t.tensor) + offset)
            else:
                starts.append(args.sums + args.accumulator_stride * use.accumulator + chunk * 4)
        return starts

    def _streams(self, addresses: Sequence[Int]) -> Streams:
        """Describe each operand's memory at these addresses, for the loads and stores of one row."""
        streams = {index: Stream(at.pointer, F32, padded=True) for index, at in enumerate(addresses)}
        for index, tensor in self.tensors.items():
            element, access = STORAGE[self.schedule.operands[index].dtype], self.uses[index].access
            streams[index] = Stream(streams[index].pointer, element, access, tensor.column)
        return streams

    def _hoist(self, columns: Int, streams: Streams) -> dict[Node, Stream]:
        """Compute the values that all rows share, and return the arrays of those that vary by column."""
        code, arrays = self.code, {}
        for node in self.hoisted:
            if node in code.uniform:
                code.scalar(node, streams)
            else:
                element = I8 if node.compute_dtype == "bool" else TYPES[node.compute_dtype]
                arrays[node] = Stream(self.f.array(element, CHUNK), element, padded=True)

        def save(span: Span, values: dict[Node, IRValue]) -> None:
            for node, stream in arrays.items():
                code.spill(values[node], node, stream, span)

        if arrays:
            code.loop(columns, list(arrays), streams, {}, save, unroll=False)
        return arrays

    def _row(self, columns: Int, streams: Streams, arrays: dict[Node, Stream]) -> None:
        """Emit the loop that computes and stores one row's outputs."""
        code, schedule = self.code, self.schedule

        def store(span: Span, values: dict[Node, IRValue]) -> None:
            for index, node in schedule.writes:
                stored = code.primitives.encode(values[node], schedule.operands[index].dtype)
                code.memory.store(stored, streams[index], span)

        code.loop(columns, schedule.roots, streams, arrays, store)
