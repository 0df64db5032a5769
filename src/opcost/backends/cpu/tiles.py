"""This module emits the passes of kernels whose lanes run across rows.

These are the elementwise kernels, and reductions over dimensions other than the fastest. In a folded tile,
several neighbouring lanes belong to one row, so results are gathered after a pass and spread again.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from opcost.backends.cpu.builder import F64, I8, I64, SCALAR, TYPES, IRValue, constant
from opcost.backends.cpu.expressions import Streams
from opcost.backends.cpu.integers import Int, IntVariable
from opcost.backends.cpu.loop_nest import LoopNest, Task
from opcost.backends.cpu.memory import Span, Stream
from opcost.backends.cpu.outputs import OutputWriter, ScanStep
from opcost.backends.cpu.passes import PassEmitter
from opcost.backends.cpu.plan import TILE
from opcost.backends.cpu.table import HeaderWord
from opcost.compiler.graph import Node, reduction_identity, walk
from opcost.compiler.schedule import Writes


class TileEmitter(PassEmitter):
    """The tile emitter handles a task of many rows. Their statistics are arrays on the stack."""

    def __init__(self, nest: LoopNest, writer: OutputWriter) -> None:
        super().__init__(nest, writer)
        self.results: dict[Node, Stream] = {}
        """`results` has the array of each finished reduction, with one element for each row."""

    def prefetches(self, index: int, number: int) -> bool:
        """Return whether this sweep touches the operand, since a tile may outgrow the caches."""
        if not self.schedule.passes:
            return False
        if self.schedule.operands[index].role == "store":
            return number == len(self.schedule.passes)
        return any(node.op == "load" and node.attr == index for node in self.sweeps[number])

    def _array(self, node: Node) -> Stream:
        """Allocate a stack array that holds this node's value for each lane of a tile."""
        element = I8 if node.compute_dtype == "bool" else TYPES[node.compute_dtype]
        return Stream(self.b.array(element, TILE), element, padded=True)

    def _rows(self, task: Task) -> Int:
        """Return the number of rows in the task's tile."""
        return task.lanes // self.table.header[HeaderWord.FOLD] if self.variant.folded else task.lanes

    @contextmanager
    def _each_vector(self, task: Task) -> Iterator[Span]:
        """Emit a loop over the tile's lanes in whole, unmasked vectors, for use on padded arrays."""
        with self.b.for_range(0, task.lanes, self.code.lanes) as start:
            yield Span(start, self.code.lanes)

    @contextmanager
    def _each_lane(self, task: Task, backwards: bool = False) -> Iterator[tuple[Span, Span]]:
        """Emit a scalar loop over a folded tile's lanes, and yield the spans of each lane and of its row."""
        with self.b.for_range(0, task.lanes) as lane:
            if backwards:
                lane = task.lanes - 1 - lane
            yield Span(lane, SCALAR), Span(lane // self.table.header[HeaderWord.FOLD], SCALAR)

    def prepare(self, task: Task, needed: Sequence[Node]) -> None:
        """Compute the needed values that are constant along a row, as scalars or else into arrays."""
        code, streams = self.code, self.nest.streams(task.pointers)
        needed = [node for node in needed if not node.axes and node not in self.row_arrays]
        for node in needed:
            if node in code.uniform:
                code.scalar(node, streams)
        arrays = {node: self._array(node) for node in needed if node not in code.uniform}
        if not arrays:
            return

        def body(span: Span, values: dict[Node, IRValue]) -> None:
            for node, array in arrays.items():
                code.spill(values[node], node, array, span)

        code.loop(self._rows(task), list(arrays), streams, self.results, body, unroll=False)
        if self.variant.folded:
            with self._each_lane(task, backwards=True) as (lane, row):
                for array in arrays.values():
                    code.memory.store(code.memory.load(array, row), array, lane)
        self.row_arrays |= arrays

    def reduce(self, task: Task, reductions: Sequence[Node], number: int) -> None:
        """Emit a pass that accumulates in arrays, and leaves one result for each row in `results`."""
        memory, primitives = self.code.memory, self.code.primitives
        running = self._cleared(task, reductions)

        def join(node: Node, value: IRValue, array: Stream, span: Span) -> None:
            memory.store(primitives.combine(node.op, memory.load(array, span), value), array, span)

        def accumulate(node: Node, value: IRValue, span: Span) -> None:
            terms = primitives.partial(node.op, value, TYPES[node.compute_dtype], span.width)
            join(node, terms, running[node], span)

        def part(owner: Int, node: Node) -> Stream:
            return Stream(self.chunk_result(owner, node, TILE), TYPES[node.compute_dtype], padded=True)

        def save(own: Int) -> None:
            with self._each_vector(task) as span:
                for node, array in running.items():
                    memory.store(memory.load(array, span), part(own, node), span)

        def merge(other: Int) -> None:
            with self._each_vector(task) as span:
                for node, array in running.items():
                    join(node, memory.load(part(other, node), span), array, span)

        self.staged(task, number, lambda: self.sweep(task, reductions, accumulate), save, merge)
        if self.variant.folded:
            gathered = self._cleared(task, reductions)
            with self._each_lane(task) as (lane, row):
                for node, array in running.items():
                    join(node, memory.load(array, lane), gathered[node], row)
            running = gathered
        self.results |= running

    def _cleared(self, task: Task, reductions: Sequence[Node]) -> dict[Node, Stream]:
        """Allocate an array for each reduction, and fill it with that reduction's identity."""
        arrays = {node: self._array(node) for node in reductions}
        with self._each_vector(task) as span:
            for node, array in arrays.items():
                self.code.memory.store(
                    constant(array.element, reduction_identity(node.op), span.width), array, span
                )
        return arrays

    def start_scan(self, task: Task) -> ScanStep:
        """Start a scan that keeps each lane's sum so far in an array."""
        memory, sums = self.code.memory, Stream(self.b.array(F64, TILE), F64, padded=True)
        with self._each_vector(task) as span:
            memory.store(constant(F64, 0, span.width), sums, span)

        def scan(value: IRValue, span: Span) -> IRValue:
            memory.store(value := self.b.fadd(memory.load(sums, span), value), sums, span)
            return value

        return scan

    def write_rows(self, task: Task, writes: Writes) -> None:
        """Write the results that have one value for each row, in a vector loop over the tile's rows."""
        with self._segments(self.nest.streams(task.pointers), self._rows(task), writes) as (streams, length):
            self.writer.write_loop(length, writes, streams, self.results, unroll=not self.reductions)

    @contextmanager
    def _segments(self, streams: Streams, lanes: Int, writes: Writes) -> Iterator[tuple[Streams, Int]]:
        """Cut the lanes where a padded or joined input's pieces begin and end, and visit each segment.

        This gives the streams from the segment's first lane, and its length.
        """
        b, segmented = self.b, self.variant.segmented
        if not segmented:
            yield streams, lanes
            return
        masks = [n for n in walk(node for _, node in writes) if n.op == "load" and n.attr in segmented]
        position = IntVariable(b, 0)
        with b.while_below(position, lanes) as start, self.code.region():
            moved = {
                index: stream._replace(pointer=b.at(stream.pointer, start * stream.stride))
                for index, stream in streams.items()
            }
            length = lanes - start
            for mask in masks:
                first, size = b.address(moved[mask.attr].pointer), self.code.scalars[mask.args[0]]
                for distance in (first * -1, Int(b, b.fptosi(size, I64)) - first):
                    length = b.choose(distance > 0, distance.at_most(length), length)
            yield moved, length
            position.set(start + length)
