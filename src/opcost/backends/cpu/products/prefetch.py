"""Prefetch the next block of a product, a few lines at a time, from inside this block's inner loop.

Memory then works while the multipliers do. A burst of prefetches between blocks would stall on the few misses
that a core can have in flight.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from opcost.backends.cpu.builder import Value
from opcost.backends.cpu.job import LINE
from opcost.backends.cpu.products.integers import Int, IntLike, IntVariable
from opcost.backends.cpu.products.routine import RoutineBuilder, size_of

MANY_RUNS = 8  # so many short runs come faster side by side than in turn
SHORT_RUN = 4096  # bytes


class PrefetchRange(NamedTuple):
    """Evenly spaced runs of memory. Lengths are in bytes."""

    start: IntLike
    length: IntLike
    stride: IntLike
    runs: IntLike

    def only_if(self, f: RoutineBuilder, condition: Value) -> PrefetchRange:
        return self._replace(runs=f.choose(condition, self.runs, 0))


class _PrefetchWalk(NamedTuple):
    """A region in the order that it is fetched: `passes` times, from `start` to `start + reach` by `step`."""

    start: IntLike
    reach: IntLike
    step: IntLike
    passes: IntLike
    shift: IntLike
    """How far the start moves after each pass."""


class _PrefetchCursor(NamedTuple):
    """How far prefetching has got in a list of sweeps, which one with no passes ends."""

    line: IntLike
    end: IntLike
    step: IntLike
    lines_per_step: IntLike
    """Lines for each step of the inner loop; 0 once all are fetched."""
    walk: IntLike


def idle_cursor(f: RoutineBuilder, ranges: int = 0) -> Int:
    """The address of a cursor that fetches nothing, with room after it for this many regions."""
    address = f.stack(size_of(_PrefetchCursor) + (ranges + 1) * size_of(_PrefetchWalk))
    f.write_words(address, _PrefetchCursor(0, 0, 0, 0, 0))
    return address


def schedule(f: RoutineBuilder, cursor: Int, ranges: Sequence[PrefetchRange], steps: Int) -> None:
    """Spread the regions over this many steps of the inner loop. Those with no runs are left out."""
    first = address = cursor + size_of(_PrefetchCursor)
    total: IntLike = 0
    for start, length, stride, runs in ranges:
        touching = length.equals(stride)
        length, runs = f.choose(touching, length * runs, length), f.choose(touching, runs.at_most(1), runs)
        # A run that starts inside a line may reach into one more.
        lines = (length + f.choose(((start | stride) & (LINE - 1)).equals(0), 0, LINE - 1)).ceil_div(LINE)
        across, along = (
            _PrefetchWalk(start, runs * stride, stride, lines, LINE),
            _PrefetchWalk(start, lines * LINE, LINE, runs, stride),
        )
        side_by_side = f.and_(runs >= MANY_RUNS, length < SHORT_RUN)
        f.write_words(address, [f.choose(side_by_side, *pair) for pair in zip(across, along, strict=True)])
        address = address + f.choose(runs > 0, size_of(_PrefetchWalk), 0)
        total = total + runs * lines
    f.write_words(address, _PrefetchWalk(0, 0, 0, 0, 0))
    walk = f.read_record(_PrefetchWalk, first)
    f.write_words(
        cursor, _PrefetchCursor(walk.start, walk.start + walk.reach, walk.step, total.ceil_div(steps), first)
    )


class Prefetcher:
    """Keeps a cursor in registers while a routine runs."""

    def __init__(self, f: RoutineBuilder, cursor: Int) -> None:
        self.f, self.cursor = f, cursor
        self.cells = [IntVariable(f, field) for field in f.read_record(_PrefetchCursor, cursor)[:-1]]

    def step(self) -> None:
        f, (line, end, step, lines_per_step) = self.f, self.cells
        count, quota = IntVariable(f, 0), lines_per_step.get()
        with f.while_below(count, quota):
            f.prefetch(line.get())
            line.add(step.get())
            count.add(1)
            with f.if_then(line.get() >= end.get(), likely=False):
                walk = self._next_pass()
                line.set(walk.start)
                end.set(walk.start + walk.reach)
                step.set(walk.step)
                lines_per_step.set(f.choose(walk.passes > 0, quota, 0))
                count.set(f.choose(walk.passes > 0, count.get(), quota))

    def _next_pass(self) -> _PrefetchWalk:
        f = self.f
        address = f.read_record(_PrefetchCursor, self.cursor).walk
        old = f.read_record(_PrefetchWalk, address)
        f.write_words(address, old._replace(start=old.start + old.shift, passes=old.passes - 1))
        address = address + f.choose(old.passes.equals(1), size_of(_PrefetchWalk), 0)
        f.write_words(self.cursor + 8 * _PrefetchCursor._fields.index("walk"), [address])
        return f.read_record(_PrefetchWalk, address)

    def save(self) -> None:
        self.f.write_words(self.cursor, [cell.get() for cell in self.cells])
