"""Kernels whose lanes run across rows: elementwise ones, and reductions over slower dimensions.

A tile's statistics are arrays on the stack, with one element for each lane. In a folded tile,
several neighbouring lanes belong to one row, so results are gathered after a pass and spread again.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from opcost.backends.cpu.builder import F64, I8, SCALAR, TYPES, IRValue, constant, word
from opcost.backends.cpu.kernel import Kernel, Scan, Task, Writes
from opcost.backends.cpu.memory import Span, Stream
from opcost.backends.cpu.plan import TILE, CpuVariant, Word
from opcost.backends.cpu.primitives import identity
from opcost.backends.cpu.target import Target
from opcost.compiler.graph import Node


class TileKernel(Kernel):
    def __init__(self, variant: CpuVariant, target: Target) -> None:
        self.results: dict[Node, Stream] = {}
        super().__init__(variant, target)

    def prefetches(self, index: int, number: int) -> bool:
        """A tile may outgrow the caches, so each sweep fetches all that it touches."""
        if not self.schedule.passes:
            return False
        if self.schedule.operands[index].role == "store":
            return number == len(self.schedule.passes)
        return any(node.op == "load" and node.attr == index for node in self.sweeps[number])

    def _array(self, node: Node) -> Stream:
        element = I8 if node.compute_dtype == "bool" else TYPES[node.compute_dtype]
        return Stream(self.b.array(element, TILE), element, padded=True)

    def _rows(self, task: Task) -> IRValue:
        return self.b.udiv(task.lanes, self.head[Word.FOLD]) if self.variant.folded else task.lanes

    @contextmanager
    def _each_vector(self, task: Task) -> Iterator[Span]:
        with self.b.loop(0, task.lanes, self.code.lanes) as start:
            yield Span(start, self.code.lanes)

    @contextmanager
    def _each_lane(self, task: Task, backwards: bool = False) -> Iterator[tuple[Span, Span]]:
        """A folded tile's lanes, each with its row."""
        b = self.b
        with b.loop(0, task.lanes) as lane:
            lane = b.sub(b.sub(task.lanes, word(1)), lane) if backwards else lane
            yield Span(lane, SCALAR), Span(b.udiv(lane, self.head[Word.FOLD]), SCALAR)

    def prepare(self, task: Task, needed: Sequence[Node]) -> None:
        code, streams = self.code, self.streams(task.pointers)
        needed = [node for node in needed if not node.axes and node not in self.spilled]
        for node in needed:
            if node in code.uniform:
                code.scalar(node, streams)
        arrays = {node: self._array(node) for node in needed if node not in code.uniform}
        if not arrays:
            return

        def step(span: Span, values: dict[Node, IRValue]) -> None:
            for node, array in arrays.items():
                code.spill(values[node], node, array, span)

        code.loop(self._rows(task), list(arrays), streams, self.results, step, unroll=False)
        if self.variant.folded:
            with self._each_lane(task, backwards=True) as (lane, row):
                for array in arrays.values():
                    code.memory.store(code.memory.load(array, row), array, lane)
        self.spilled |= arrays

    def reduce(self, task: Task, reductions: Sequence[Node], number: int) -> None:
        memory, primitives = self.code.memory, self.code.primitives
        running = self._cleared(task, reductions)

        def join(node: Node, value: IRValue, array: Stream, span: Span) -> None:
            memory.store(primitives.combine(node.op, memory.load(array, span), value), array, span)

        def take(node: Node, value: IRValue, span: Span) -> None:
            join(
                node,
                primitives.partial(node.op, value, TYPES[node.compute_dtype], span.width),
                running[node],
                span,
            )

        def part(owner: IRValue, node: Node) -> Stream:
            return Stream(self.part(owner, node, TILE), TYPES[node.compute_dtype], padded=True)

        def save(own: IRValue) -> None:
            with self._each_vector(task) as span:
                for node, array in running.items():
                    memory.store(memory.load(array, span), part(own, node), span)

        def merge(other: IRValue) -> None:
            with self._each_vector(task) as span:
                for node, array in running.items():
                    join(node, memory.load(part(other, node), span), array, span)

        self.staged(task, number, lambda: self.sweep(task, reductions, take), save, merge)
        if self.variant.folded:
            gathered = self._cleared(task, reductions)
            with self._each_lane(task) as (lane, row):
                for node, array in running.items():
                    join(node, memory.load(array, lane), gathered[node], row)
            running = gathered
        self.results |= running

    def _cleared(self, task: Task, reductions: Sequence[Node]) -> dict[Node, Stream]:
        arrays = {node: self._array(node) for node in reductions}
        with self._each_vector(task) as span:
            for node, array in arrays.items():
                self.code.memory.store(constant(array.element, identity(node.op), span.width), array, span)
        return arrays

    def start_scan(self, task: Task) -> Scan:
        memory, sums = self.code.memory, Stream(self.b.array(F64, TILE), F64, padded=True)
        with self._each_vector(task) as span:
            memory.store(constant(F64, 0, span.width), sums, span)

        def scan(value: IRValue, span: Span) -> IRValue:
            memory.store(value := self.b.fadd(memory.load(sums, span), value), sums, span)
            return value

        return scan

    def write_rows(self, task: Task, writes: Writes) -> None:
        streams = self.streams(task.pointers)
        self.write(self._rows(task), writes, streams, self.results, unroll=not self.reductions)
