"""This module emits the loops that move a kernel's pointers from task to task, and along a task's rows.

The depth of a nest isn't compiled in: the emitted code reads the loops from the kernel's table.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir

from opcost.backends.cpu.builder import I64, POINTER, IRValue, word
from opcost.backends.cpu.expressions import Expressions, Streams
from opcost.backends.cpu.memory import Stream
from opcost.backends.cpu.primitives import STORAGE
from opcost.backends.cpu.table import COUNTERS, HeaderWord, OperandWord, TableReader
from opcost.backends.cpu.variant import CpuVariant

OUTER_UNROLL = 4
"""An unrolled outer loop takes this many steps at once."""
UnrolledBody = Callable[[list[list[IRValue]]], None]
"""An unrolled body emits `OUTER_UNROLL` steps of a loop, given the operands' pointers at each step."""


class Task(NamedTuple):
    """A task is one row, one tile of rows, or a chunk of either. Its fields are known only at run time."""

    number: IRValue
    pointers: list[IRValue]
    """`pointers` has each operand's address at the task's first lane, and at outer index 0."""
    lanes: IRValue
    """`lanes` is how many elements the task takes of the loop that the vector lanes run along."""
    outer_begin: IRValue
    outer_end: IRValue
    chunk: IRValue
    """`chunk` numbers this task among those that share its rows."""
    done: ir.Block
    """A branch to `done` skips the rest of the task."""


class LoopNest:
    """The loop nest emits the loops over tasks and over outer indices. `Expressions` emits the innermost."""

    def __init__(self, code: Expressions, variant: CpuVariant, table: TableReader) -> None:
        self.code, self.variant, self.table = code, variant, table

    @contextmanager
    def tasks(self, pointers: list[IRValue], begin: IRValue, end: IRValue) -> Iterator[Task]:
        """Emit a loop over the tasks from `begin` up to `end`, given each operand's first address."""
        b, header = self.code.b, self.table.header
        loops, depth = self.table.task_loops, header[HeaderWord.TASK_LOOPS]
        with self._walk(loops, depth, begin, end, [*pointers, *[word(0)] * COUNTERS]) as (number, values):
            *pointers, lane, outer, chunk = values
            lanes = b.least(header[HeaderWord.TASK_LANES], b.sub(header[HeaderWord.LANES], lane))
            outer_end = b.least(b.add(outer, header[HeaderWord.TASK_OUTER]), header[HeaderWord.OUTER])
            done = b.append_basic_block("task_done")
            yield Task(number, pointers, lanes, outer, outer_end, chunk, done)
            b.branch(done)
            b.position_at_end(done)

    @contextmanager
    def outer(self, task: Task, unrolled: UnrolledBody | None = None) -> Iterator[Streams]:
        """Emit a loop over a task's outer indices, and yield the operands' streams at each.

        If the variant has no outer loops, the body is emitted without a loop round it.
        """
        if self.variant.outer:
            loops, depth = self.table.outer_loops, self.table.header[HeaderWord.OUTER_LOOPS]
            begin, end = task.outer_begin, task.outer_end
            with self._walk(loops, depth, begin, end, task.pointers, unrolled) as (_, pointers):
                yield self.streams(pointers)
        else:
            with self.code.region():
                yield self.streams(task.pointers)

    def streams(self, pointers: Sequence[IRValue]) -> Streams:
        """Return the stream of each operand, starting at these addresses."""
        variant = self.variant
        return {
            index: Stream(pointer, STORAGE[variant.dtype(index)], access, fields[OperandWord.LANE_STRIDE])
            for index, (pointer, access, fields) in enumerate(
                zip(pointers, variant.accesses, self.table.operands, strict=True)
            )
        }

    @contextmanager
    def _walk(
        self,
        loops: IRValue,
        depth: IRValue,
        begin: IRValue,
        end: IRValue,
        starts: Sequence[IRValue],
        unrolled: UnrolledBody | None = None,
    ) -> Iterator[tuple[IRValue, list[IRValue]]]:
        """Emit a loop over the flat indices from `begin` up to `end` of a nest in the table.

        The body gets the flat index, and the pointers and counters of `starts` as moved to that index. An
        index is divided into coordinates only where the innermost loop wraps. While enough steps are left
        before that, `unrolled` takes them in place of the body.
        """
        b = self.code.b

        def moved(value: IRValue, step: IRValue) -> IRValue:
            return b.at(value, step) if value.type == POINTER else b.add(value, step)

        position = b.variable(begin)
        size, *steps = (b.read(loops, index) for index in range(1 + len(starts)))
        with b.advance(position, end) as first:
            current, rest = [b.variable(start) for start in starts], b.variable(first)
            with b.loop(0, depth) as level:
                loop = b.at(loops, b.mul(level, word(self.table.loop_words)), I64)
                index = b.urem(b.get(rest), b.read(loop, 0))
                b.store(b.udiv(b.get(rest), b.read(loop, 0)), rest)
                for column, variable in enumerate(current, 1):
                    b.store(moved(b.get(variable), b.mul(index, b.read(loop, column))), variable)
            last = b.least(end, b.add(first, b.sub(size, b.urem(first, size))))
            if unrolled:
                unrolled_end = b.add(first, b.and_(b.sub(last, first), word(-OUTER_UNROLL)))
                with b.loop(first, unrolled_end, OUTER_UNROLL), self.code.region():
                    runs = [[b.get(variable) for variable in current]]
                    for _ in range(OUTER_UNROLL):
                        runs.append(list(map(moved, runs[-1], steps)))
                    for variable, value in zip(current, runs.pop(), strict=True):
                        b.store(value, variable)
                    unrolled(runs)
                first = unrolled_end
            with b.loop(first, last) as number, self.code.region():
                values = [b.get(variable) for variable in current]
                yield number, values
                for variable, value, step in zip(current, values, steps, strict=True):
                    b.store(moved(value, step), variable)
            b.store(last, position)
