"""The loops of a kernel: blocks, tasks and passes. plan.py describes the table that steers them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import product
from typing import NamedTuple

from llvmlite import ir

from opcost.backends.cpu.builder import (
    F32,
    F64,
    I1,
    I8,
    I64,
    POINTER,
    SCALAR,
    VOID,
    FunctionBuilder,
    IRValue,
    constant,
    word,
)
from opcost.backends.cpu.expressions import Expressions, Spilled, Streams, frontier
from opcost.backends.cpu.job import CONTEXT_FAULT, CONTEXT_STAGE, CONTEXT_TABLE, CONTEXT_TENSORS, LINE, Fault
from opcost.backends.cpu.memory import Span, Stream
from opcost.backends.cpu.plan import ALL_STAGES, COUNTERS, CpuVariant, Field, Word, sweeps
from opcost.backends.cpu.primitives import STORAGE
from opcost.backends.cpu.target import Target
from opcost.compiler.graph import REDUCTIONS, Node, walk
from opcost.compiler.operands import POSITION
from opcost.compiler.program import COMPUTE_DTYPES
from opcost.compiler.schedule import along_row

NAME = "kernel"
GROUP = 4  # runs of lanes that a light pass over a tile adds up before it touches its running results
LIGHT = 8  # nodes in such a pass
Writes = Sequence[tuple[int, Node]]
Take = Callable[[Node, IRValue, Span], None]
Group = Callable[[list[list[IRValue]]], None]
Scan = Callable[[IRValue, Span], IRValue]
Emit = Callable[[], None]
Exchange = Callable[[IRValue], None]


class Task(NamedTuple):
    number: IRValue
    pointers: list[IRValue]
    lanes: IRValue
    outer_begin: IRValue
    outer_end: IRValue
    chunk: IRValue


class Kernel(ABC):
    """Emits `void kernel(begin, end, context)`, which runs a range of blocks.

    Subclasses say where a pass keeps its running results: in registers, or in a tile's arrays.
    """

    def __init__(self, variant: CpuVariant, target: Target) -> None:
        self.variant, self.schedule = variant, variant.schedule
        self.module = ir.Module("opcost")
        self.b = b = FunctionBuilder(self.module, NAME, VOID, {"begin": I64, "end": I64, "context": POINTER})
        self.code = Expressions(b, target, variant)
        self.reductions = [node for reductions in self.schedule.passes for node in reductions]
        self.spilled: Spilled = {}
        self.stashed: dict[Node, int] = {}
        self.scans: dict[int, Scan] = {}
        self.sweeps = sweeps(self.schedule)
        begin, end, context = b.function.args
        pointers = self._read_table(context)
        self.streamed = self._streamed(pointers) if target.x86 else {}
        private = self._move_stashes(pointers, context) if self.schedule.stashes else None
        totals = [index for index, operand in enumerate(self.schedule.operands) if operand.role == "total"]
        with b.loop(begin, end) if totals else nullcontext() as block:
            if totals:
                begin = b.mul(block, self.head[Word.BLOCK_TASKS])
                end = b.least(b.add(begin, self.head[Word.BLOCK_TASKS]), self.head[Word.TASKS])
            for index in totals:
                size = self.fields[index][Field.BLOCK_BYTES]
                pointers[index] = b.at(pointers[index], b.mul(block, size))
                b.intrinsic(
                    "llvm.memset.p0.i64", VOID, pointers[index], constant(I8, 0), size, constant(I1, 0)
                )
            with self._tasks(pointers, begin, end) as task:
                self._run(task)
        for streaming in self.streamed.values():
            with b.if_then(streaming):
                b.intrinsic("llvm.x86.sse.sfence", VOID)
        if private:
            b.call_python("PyMem_RawFree", VOID, private)
        b.ret_void()

    @abstractmethod
    def prefetches(self, index: int, number: int) -> bool:
        """Whether the sweep with this number prefetches this operand."""

    @abstractmethod
    def prepare(self, task: Task, needed: Sequence[Node]) -> None:
        """Compute the values, constant along a row, that the next sweep reads."""

    @abstractmethod
    def reduce(self, task: Task, reductions: Sequence[Node], number: int) -> None:
        """Run one pass, through `staged`, and make its results known."""

    @abstractmethod
    def write_rows(self, task: Task, writes: Writes) -> None:
        """Write the results that have one value for each row."""

    @abstractmethod
    def start_scan(self, task: Task) -> Scan:
        """Start running sums at zero. The result adds a span's values to them, and gives the new sums."""

    def _move_stashes(self, pointers: list[IRValue], context: IRValue) -> IRValue:
        """Point the stashes at new memory, if the plan makes them private. The caller frees that."""
        b, elements = self.b, self.head[Word.PRIVATE_ELEMENTS]
        size = b.mul(elements, word(8))
        memory = b.call_python(
            "PyMem_RawMalloc", POINTER, b.add(b.mul(size, word(len(self.schedule.stashes))), word(LINE))
        )
        address = b.ptrtoint(memory, I64)
        with b.if_then(b.same(address, 0), likely=False):
            b.store(word(int(Fault.NO_MEMORY)), b.at(context, CONTEXT_FAULT, I64))
            b.ret_void()
        start = b.at(memory, b.and_(b.neg(address), word(LINE - 1)))
        for number, (index, _) in enumerate(self.schedule.stashes):
            pointers[index] = b.select(
                b.less(0, elements), b.at(start, b.mul(size, word(number))), pointers[index]
            )
        return memory

    def _streamed(self, pointers: Sequence[IRValue]) -> dict[int, IRValue]:
        """For each output that may be streamed, whether this call does so."""
        b = self.b
        large = b.less(0, self.head[Word.STREAMING])
        roles = {index: self.schedule.operands[index].role for index in self.variant.prefetched}
        for store, load in product(roles, roles):
            # An output that overwrites an input is in the cache already, and streaming would evict it.
            if (roles[store], roles[load]) == ("store", "load"):
                large = b.and_(large, b.icmp_unsigned("!=", pointers[store], pointers[load]))
        return {
            index: b.and_(large, b.same(b.and_(b.ptrtoint(pointers[index], I64), word(LINE - 1)), 0))
            for index, role in roles.items()
            if role == "store"
        }

    def _read_table(self, context: IRValue) -> list[IRValue]:
        b, operands = self.b, self.schedule.operands
        table = b.read(context, CONTEXT_TABLE, POINTER)
        self.stage = b.read(context, CONTEXT_STAGE)
        self.head = {name: b.read(table, int(name)) for name in Word}
        nodes = walk(self.schedule.roots)
        numbers = [node for node in nodes if node.op == "scalar"]
        for node in numbers:
            self.code.scalars[node] = b.read(table, len(Word) + node.attr, F64)
        for node in nodes:
            if node.op not in ("load", *REDUCTIONS) and all(arg in self.code.scalars for arg in node.args):
                self.code.scalar(node, {})
        first = len(Word) + len(numbers)
        self.fields = [
            [b.read(table, first + index * len(Field) + field) for field in Field]
            for index in range(len(operands))
        ]
        self.loop_words = 1 + len(operands) + COUNTERS
        self.task_loops = b.at(table, first + len(operands) * len(Field), I64)
        self.outer_loops = b.at(
            self.task_loops, b.mul(self.head[Word.TASK_LOOPS], word(self.loop_words)), I64
        )
        tensors = b.at(context, CONTEXT_TENSORS, I64)
        self.partials = b.read(tensors, b.sub(self.head[Word.TENSORS], word(1)), POINTER)
        starts = [
            b.inttoptr(word(0), POINTER)
            if operand.dtype == POSITION
            else b.read(tensors, fields[Field.TENSOR], POINTER)
            for operand, fields in zip(operands, self.fields, strict=True)
        ]
        return [b.at(start, fields[Field.OFFSET]) for start, fields in zip(starts, self.fields, strict=True)]

    @contextmanager
    def _walk(
        self,
        loops: IRValue,
        count: IRValue,
        begin: IRValue,
        end: IRValue,
        starts: Sequence[IRValue],
        group: Group | None = None,
    ) -> Iterator[tuple[IRValue, list[IRValue]]]:
        """Move pointers and counters through a nest of loops, dividing only where the innermost wraps.

        `group` takes GROUP steps at once, while that many are left.
        """
        b = self.b

        def moved(value: IRValue, step: IRValue) -> IRValue:
            return b.at(value, step) if value.type == POINTER else b.add(value, step)

        position = b.variable(begin)
        size, *steps = (b.read(loops, index) for index in range(1 + len(starts)))
        with b.advance(position, end) as first:
            current, rest = [b.variable(start) for start in starts], b.variable(first)
            with b.loop(0, count) as level:
                loop = b.at(loops, b.mul(level, word(self.loop_words)), I64)
                index = b.urem(b.get(rest), b.read(loop, 0))
                b.store(b.udiv(b.get(rest), b.read(loop, 0)), rest)
                for column, variable in enumerate(current, 1):
                    b.store(moved(b.get(variable), b.mul(index, b.read(loop, column))), variable)
            last = b.least(end, b.add(first, b.sub(size, b.urem(first, size))))
            if group:
                grouped = b.add(first, b.and_(b.sub(last, first), word(-GROUP)))
                with b.loop(first, grouped, GROUP), self.code.region():
                    runs = [[b.get(variable) for variable in current]]
                    for _ in range(GROUP):
                        runs.append(list(map(moved, runs[-1], steps)))
                    for variable, value in zip(current, runs.pop(), strict=True):
                        b.store(value, variable)
                    group(runs)
                first = grouped
            with b.loop(first, last) as number, self.code.region():
                values = [b.get(variable) for variable in current]
                yield number, values
                for variable, value, step in zip(current, values, steps, strict=True):
                    b.store(moved(value, step), variable)
            b.store(last, position)

    @contextmanager
    def _tasks(self, pointers: list[IRValue], begin: IRValue, end: IRValue) -> Iterator[Task]:
        b, head = self.b, self.head
        starts = [*pointers, *[word(0)] * COUNTERS]
        with self._walk(self.task_loops, head[Word.TASK_LOOPS], begin, end, starts) as (number, values):
            *pointers, lane, outer, chunk = values
            lanes = b.least(head[Word.TASK_LANES], b.sub(head[Word.LANES], lane))
            outer_end = b.least(b.add(outer, head[Word.TASK_OUTER]), head[Word.OUTER])
            self.task_done = b.append_basic_block("task_done")
            yield Task(number, pointers, lanes, outer, outer_end, chunk)
            b.branch(self.task_done)
            b.position_at_end(self.task_done)

    def _run(self, task: Task) -> None:
        def prepare(roots: list[Node]) -> None:
            self.prepare(task, frontier(roots, along_row(roots, self.stashed)))

        for number, reductions in enumerate(self.schedule.passes):
            prepare([node.args[0] for node in reductions])
            self.reduce(task, reductions, number)
        along = [write for write in self.schedule.writes if self.schedule.operands[write[0]].varies]
        if across := [write for write in self.schedule.writes if write not in along]:
            with self.b.if_then(self.b.same(task.chunk, 0)), self.code.region():
                self.write_rows(task, across)
        if along:
            prepare([node for _, node in along])
            self.scans = {index: self.start_scan(task) for index in self.schedule.scans}
            with self.outer(task) as streams:
                hinted = self._hinted(streams, len(self.schedule.passes))
                self.write(task.lanes, along, hinted, self.readable(streams))

    def streams(self, pointers: Sequence[IRValue]) -> Streams:
        return {
            index: Stream(pointer, STORAGE[self.variant.dtype(index)], access, fields[Field.LANE_STRIDE])
            for index, (pointer, access, fields) in enumerate(
                zip(pointers, self.variant.accesses, self.fields, strict=True)
            )
        }

    def _hinted(self, streams: Streams, number: int) -> Streams:
        """The streams as a sweep uses them. The one that writes has the number after the last pass's."""
        hinted = dict(streams)
        for index in self.variant.prefetched:
            if index in self.streamed:
                hinted[index] = hinted[index]._replace(streaming=self.streamed[index])
            if self.prefetches(index, number):
                hinted[index] = hinted[index]._replace(ahead=self.fields[index][Field.AHEAD])
        return hinted

    def readable(self, streams: Streams) -> Spilled:
        """The values that a sweep reads back, and doesn't compute."""
        return self.spilled | {node: streams[index] for node, index in self.stashed.items()}

    @contextmanager
    def outer(self, task: Task, group: Group | None = None) -> Iterator[Streams]:
        """Each run of lanes in the task's part of the row."""
        if self.variant.outer:
            nest = (self.outer_loops, self.head[Word.OUTER_LOOPS], task.outer_begin, task.outer_end)
            with self._walk(*nest, task.pointers, group) as (_, pointers):
                yield self.streams(pointers)
        else:
            with self.code.region():
                yield self.streams(task.pointers)

    def sweep(self, task: Task, reductions: Sequence[Node], take: Take) -> None:
        """Hand each reduction its operand at every span of the task, and stash what is met on the way."""
        roots = [node.args[0] for node in reductions]
        computed = set(along_row(roots, self.stashed))
        stashes = {node: index for index, node in self.schedule.stashes if node in computed}
        number = self.schedule.passes.index(tuple(reductions))

        def step(streams: Streams, span: Span, values: dict[Node, IRValue]) -> None:
            for node in reductions:
                take(node, values[node.args[0]], span)
            for node, index in stashes.items():
                self.code.spill(values[node], node, streams[index], span)

        def group(runs: list[list[IRValue]]) -> None:
            streams = [self._hinted(self.streams(pointers), number) for pointers in runs]
            self.code.loop_together(task.lanes, roots, streams, self.spilled, partial(step, streams[0]))

        light = len(computed) <= LIGHT and not (stashes or self.stashed or computed & self.code.uniform)
        grouped = light and self.variant.tiled and computed.issuperset(roots)
        with self.outer(task, group if grouped else None) as streams:
            hinted, spilled = self._hinted(streams, number), self.readable(streams)
            self.code.loop(task.lanes, [*roots, *stashes], hinted, spilled, partial(step, streams))
        self.stashed |= stashes

    def write(
        self, length: IRValue, writes: Writes, streams: Streams, spilled: Spilled, unroll: bool = True
    ) -> None:
        code, operands = self.code, self.schedule.operands
        summed = [i for i, _ in writes if operands[i].role == "total" and streams[i].access == "broadcast"]
        writes = [(index, self._as_written(index, node, index in summed)) for index, node in writes]
        sums = {index: code.accumulator("sum") for index in summed}

        def step(span: Span, values: dict[Node, IRValue]) -> None:
            for index, node in writes:
                if index in sums:
                    code.accumulate(sums[index], "sum", values[node], span)
                else:
                    self.put(index, values[node], streams[index], span)

        code.loop(length, [node for _, node in writes], streams, spilled, step, unroll)
        for index, variable in sums.items():
            self.put(
                index,
                code.primitives.finish("sum", self.b.get(variable)),
                streams[index],
                Span(word(0), SCALAR),
            )

    def _as_written(self, index: int, node: Node, summed: bool) -> Node:
        """Without a last rounding that the store repeats, or a widening that can wait for a partial sum."""
        rounds = node.op == "round" and node.attr == self.variant.dtype(index) and index not in self.scans
        widens = node.op == "cast" and (summed or index in self.variant.float32_totals)
        return node.args[0] if rounds or widens else node

    def put(self, index: int, value: IRValue, stream: Stream, span: Span) -> None:
        operand, code = self.schedule.operands[index], self.code
        if operand.role == "total":
            value = self.b.fadd(code.memory.load(stream, span), value)
        elif operand.role == "scan":
            value = self.scans[index](value, span)
            value = code.primitives.convert(value, F32) if COMPUTE_DTYPES[operand.dtype] == "f32" else value
        code.memory.store(code.primitives.encode(value, self.variant.dtype(index)), stream, span)

    def staged(self, task: Task, number: int, compute: Emit, save: Exchange, merge: Exchange) -> None:
        """A row that is cut into chunks: at its own stage a pass saves its part, and later ones merge all.

        `save` and `merge` are given the number of the task whose part it is.
        """
        b = self.b
        whole, own = b.same(self.stage, ALL_STAGES), b.same(self.stage, number)
        with b.if_else(b.or_(whole, own), likely=True) as (computing, merging):
            with computing:
                compute()
                with b.if_then(own, likely=False):
                    save(task.number)
                    b.branch(self.task_done)
            with merging:
                first = b.sub(task.number, task.chunk)
                with b.loop(first, b.add(first, self.head[Word.CHUNKS])) as other:
                    merge(other)

    def part(self, task_number: IRValue, node: Node, words: int) -> IRValue:
        """Where a task keeps its part of a reduction."""
        b = self.b
        place = b.add(b.mul(task_number, word(len(self.reductions))), word(self.reductions.index(node)))
        return b.at(self.partials, b.mul(place, word(words)), I64)
