"""Divide one call into tasks, and lay out the table of 64-bit words that its kernel reads.

Vector lanes run along the fastest loop. If that loop is reduced, a task is one row; if not, it is
a tile of neighbouring rows, one to a lane. Where that leaves few tasks, rows are cut into chunks
and each pass becomes a stage of its own. All of this follows from the shape, never from the number
of threads, so that sums are always taken in the same order.
"""

from __future__ import annotations

import math
import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache

from opcost.backends.cpu.builder import bits
from opcost.backends.cpu.job import LINE, Head
from opcost.backends.cpu.memory import Access
from opcost.backends.cpu.primitives import STORAGE
from opcost.compiler.graph import Node, walk
from opcost.compiler.layout import Layout, Loop, ceil_div
from opcost.compiler.schedule import Schedule, along_row

TILE = 512  # rows in a tile: their running sums stay in the first-level cache
STASH_TILE = 128  # rows in a tile that stashes values, which should stay in the second-level cache
PIECE = 4096  # lanes in a task, where nothing is reduced
MAX_FOLD = 64  # a reduced loop this short shares the lanes with the loop around it
FEW_LANES = 2  # an elementwise loop this short gives the lanes up to the loop around it
CHUNK = 2**17  # the fewest elements in a chunk
MAX_TASKS = 64  # what chunks, and blocks of partial totals, aim for
THREAD_WORK = 300_000  # operations that pay for waking a thread
MEMORY_WORK = 4  # a load or a store, in operations
ALL_STAGES = -1
LOOKAHEAD = 8192  # bytes that a stream advances while memory answers a prefetch
LONGEST_PREFETCH = 2**18  # bytes in a row: a longer one would leave the second-level cache before its turn
STREAMED = 2**25  # bytes of output that no cache would keep, so that its stores may as well go round them
PRIVATE = 2**18  # elements in a task whose stashes lie in memory that its thread uses again and again
FLOAT32_TERMS = 32  # a float32 partial total has fewer than twice this many terms
_ACCESSES: dict[int, Access] = {0: "broadcast", 1: "contiguous", -1: "reversed"}  # by the lanes' stride


class Word(IntEnum):
    """The head of the table. After it come the numbers, each operand's `Field`s, and the loops."""

    KERNEL = Head.KERNEL
    FIRST_STAGE = Head.FIRST_STAGE
    LAST_STAGE = Head.LAST_STAGE
    BLOCKS = Head.BLOCKS
    GRAIN = Head.GRAIN
    TENSORS = 5
    TASKS = 6
    BLOCK_TASKS = 7
    CHUNKS = 8
    LANES = 9
    TASK_LANES = 10
    FOLD = 11
    OUTER = 12
    TASK_OUTER = 13
    TASK_LOOPS = 14
    OUTER_LOOPS = 15
    STREAMING = 16
    PRIVATE_ELEMENTS = 17


class Field(IntEnum):
    TENSOR = 0
    OFFSET = 1
    LANE_STRIDE = 2
    BLOCK_BYTES = 3
    AHEAD = 4


COUNTERS = 3
"""A loop's strides are followed by its steps in a task's first lane, first outer index and chunk."""


@dataclass(frozen=True)
class CpuVariant:
    """All that compiled code depends on."""

    schedule: Schedule
    accesses: tuple[Access, ...]
    tiled: bool
    folded: bool
    outer: bool
    """Whether a row has reduced loops besides the lanes."""
    prefetched: tuple[int, ...]
    """The contiguous operands that span the whole iteration space, and are worth prefetching."""
    float32_totals: tuple[int, ...]
    """The totals whose partial sums are float32."""

    def dtype(self, index: int) -> str:
        """How an operand lies in memory."""
        return "float32" if index in self.float32_totals else self.schedule.operands[index].dtype


def sweeps(schedule: Schedule) -> list[list[Node]]:
    """What each pass computes at every element, and then what the writing does."""
    if not schedule.passes:
        return [walk(schedule.roots)]
    passes = [along_row(node.args[0] for node in reductions) for reductions in schedule.passes]
    return [*passes, along_row(schedule.roots, (node for _, node in schedule.stashes))]


@lru_cache(maxsize=1024)
def work(schedule: Schedule) -> int:
    """Operations for each element, over all passes."""
    costs = {"load": MEMORY_WORK, "const": 0, "scalar": 0, "bitcast": 0, "fma": 2}
    return sum(costs.get(node.op, 1) for sweep in sweeps(schedule) for node in sweep) + MEMORY_WORK


def _fold(schedule: Schedule, loops: Sequence[Loop]) -> tuple[int, list[Loop]]:
    """Run the lanes across several short rows at once, as across a channels-last tensor's groups."""
    if len(loops) > 2 and loops[0].reduced and not loops[1].reduced and 1 < loops[0].size <= MAX_FOLD:
        inner, around = loops[:2]
        steps = list(zip(schedule.operands, inner.strides, around.strides, strict=True))
        if any(loop.reduced for loop in loops[2:]) and all(
            b == a * inner.size for o, a, b in steps if o.varies
        ):
            strides = tuple(a if operand.varies else b for operand, a, b in steps)
            return inner.size, [Loop(inner.size * around.size, False, strides), *loops[2:]]
    # Pairs, as an interleaved rotary embedding has them, would leave most lanes idle.
    is_narrow = len(loops) > 1 and loops[0].size <= FEW_LANES and loops[1].size >= 4 * loops[0].size
    if is_narrow and not any(loop.reduced for loop in loops):
        return 1, [loops[1], loops[0], *loops[2:]]
    return 1, list(loops)


class CpuPlan:
    def __init__(
        self, schedule: Schedule, layout: Layout, total_sizes: dict[int, int], whole: Sequence[bool]
    ) -> None:
        """`whole` marks the operands that have every axis."""
        self.schedule, self.layout, self.total_sizes = schedule, layout, total_sizes
        self.fold, (self.lanes, *rest) = _fold(schedule, layout.loops)
        self.kept = [loop for loop in rest if not loop.reduced]
        self.outer = [loop for loop in rest if loop.reduced]
        self.outer_size = math.prod(loop.size for loop in self.outer)
        tiled = not self.lanes.reduced
        accesses = [_ACCESSES.get(step, "strided") for step in self.lanes.strides]
        contiguous = [index for index, access in enumerate(accesses) if access == "contiguous"]
        prefetched = tuple(
            index
            for index in contiguous
            if whole[index] and schedule.operands[index].role in ("load", "store")
        )
        float32_totals = tuple(index for index in contiguous if self._one_term_a_row(index))
        if len(float32_totals) < len(total_sizes):
            float32_totals = ()
        outer = tiled or bool(self.outer)
        self.variant = CpuVariant(
            schedule, tuple(accesses), tiled, self.fold > 1, outer, prefetched, float32_totals
        )
        self.widths = [bits(STORAGE[self.variant.dtype(index)]) // 8 for index in range(len(accesses))]

        self._cut(tiled)
        self.lane_pieces = ceil_div(self.lanes.size, self.task_lanes)
        self.outer_pieces = ceil_div(self.outer_size, self.task_outer)
        self.chunks = self.outer_pieces * (1 if tiled else self.lane_pieces)
        self.tasks = math.prod(loop.size for loop in self.kept) * self.lane_pieces * self.outer_pieces
        self.elements = math.prod(loop.size for loop in layout.loops)
        self.private = self.chunks == 1 and self.task_lanes * self.task_outer <= PRIVATE
        self.block_tasks = ceil_div(self.tasks, max(self._most_blocks(), 1))
        self.blocks = ceil_div(self.tasks, self.block_tasks)

    def _most_blocks(self) -> int:
        """Each block has its own partial totals, which should stay small beside the data."""
        if not self.total_sizes:
            return self.tasks
        terms = self.elements // max(self.total_sizes.values())
        for_threads = min(terms // 8, self.elements // CHUNK, 16)  # a few long rows are worth more totals
        most = max(terms // FLOAT32_TERMS, for_threads)
        return most if self.variant.float32_totals else min(most, MAX_TASKS)

    def _one_term_a_row(self, index: int) -> bool:
        """Whether this is a total of float32 values to which each row adds once, as a norm's weight's is."""
        value = dict(self.schedule.writes)[index] if index in self.total_sizes else None
        if value is None or value.op != "cast" or self.outer:
            return False
        return not any(loop.strides[index] for loop in self.kept)

    def _ahead(self, index: int) -> int:
        """How far, in bytes, an operand is prefetched: some runs of lanes on, or along a very long one."""
        run = self.task_lanes * self.widths[index]
        loops = self.outer if self.variant.tiled else self.kept if self.chunks == 1 else []
        if not loops or run > LONGEST_PREFETCH:
            return LOOKAHEAD
        return loops[0].strides[index] * self.widths[index] * ceil_div(LOOKAHEAD, run)

    @property
    def streaming(self) -> bool:
        """Whether the outputs are large, and every vector of theirs starts a cache line."""
        stores = [i for i in self.variant.prefetched if self.schedule.operands[i].role == "store"]
        piece = self.task_lanes if self.lane_pieces > 1 else 0
        aligned = all(
            step * self.widths[index] % LINE == 0
            for index in stores
            for step in (piece, *(loop.strides[index] for loop in self.kept + self.outer))
        )
        if self.schedule.stashes and not self.private:
            return False
        return aligned and sum(self.widths[index] for index in stores) * self.elements >= STREAMED

    def _cut(self, tiled: bool) -> None:
        """Choose how many lanes and outer indices a task takes."""
        reduces = self.schedule.passes or any(operand.varies for operand in self.schedule.operands)
        tile = STASH_TILE if self.schedule.stashes else TILE
        # Tiles of one size share out evenly among threads.
        tile = ceil_div(self.lanes.size, ceil_div(self.lanes.size, tile) * 64) * 64
        longest = tile // self.fold * self.fold if reduces else PIECE
        self.task_lanes = min(self.lanes.size, longest) if tiled else self.lanes.size
        rows = math.prod(loop.size for loop in self.kept) * ceil_div(self.lanes.size, self.task_lanes)
        chunks = max(1, min(MAX_TASKS // (4 * rows) * 4, self.task_lanes * self.outer_size // CHUNK))
        chunks = 1 if self.schedule.scans else chunks
        self.task_outer = ceil_div(self.outer_size, min(chunks, self.outer_size))
        if not tiled and chunks >= 2 * self.outer_size:
            self.task_lanes = ceil_div(self.lanes.size, chunks // self.outer_size * 64) * 64

    @property
    def partial_words(self) -> int:
        """The room in which chunks hand each other their partial results."""
        reductions = sum(map(len, self.schedule.passes))
        return self.tasks * reductions * (TILE if self.variant.tiled else 1) if self.chunks > 1 else 0

    def table(self, kernel: int, numbers: Sequence[float], tensors: Sequence[int], count: int) -> array[int]:
        """`tensors` gives each operand's place among the `count` tensors of a call."""
        operands, widths = self.schedule.operands, self.widths

        def row(size: int, strides: Sequence[int], *counters: int) -> list[int]:
            steps = [stride * width for stride, width in zip(strides, widths, strict=True)]
            return [size, *steps, *(counters or [0] * COUNTERS)]

        still = [0] * len(operands)
        piece = [
            stride * (self.task_lanes if operand.varies else self.task_lanes // self.fold)
            for stride, operand in zip(self.lanes.strides, operands, strict=True)
        ]
        task_loops = [
            row(self.outer_pieces, still, 0, self.task_outer, 1),
            row(self.lane_pieces, piece, self.task_lanes, 0, 0 if self.variant.tiled else self.outer_pieces),
            *(row(loop.size, loop.strides) for loop in self.kept),
        ]
        task_loops = [loop for loop in task_loops if loop[0] > 1] or [row(1, still)]
        outer_loops = [row(loop.size, loop.strides) for loop in self.outer] or [row(1, still)]
        staged, private_words = self.chunks > 1, self.task_lanes * self.task_outer if self.private else 0
        for index, _ in self.schedule.stashes if self.private else ():
            for loop in task_loops:
                loop[1 + index] = 0
            step = self.task_lanes * widths[index]
            for loop in outer_loops:
                loop[1 + index], step = step, step * loop[0]
        head = {
            Word.KERNEL: kernel,
            Word.TENSORS: count,
            Word.FIRST_STAGE: 0 if staged else ALL_STAGES,
            Word.LAST_STAGE: len(self.schedule.passes) if staged else ALL_STAGES,
            Word.BLOCKS: self.blocks,
            Word.GRAIN: ceil_div(THREAD_WORK * self.blocks, work(self.schedule) * self.elements),
            Word.TASKS: self.tasks,
            Word.BLOCK_TASKS: self.block_tasks,
            Word.CHUNKS: self.chunks,
            Word.LANES: self.lanes.size,
            Word.TASK_LANES: self.task_lanes,
            Word.FOLD: self.fold,
            Word.OUTER: self.outer_size,
            Word.TASK_OUTER: self.task_outer,
            Word.TASK_LOOPS: len(task_loops),
            Word.OUTER_LOOPS: len(outer_loops),
            Word.STREAMING: self.streaming,
            Word.PRIVATE_ELEMENTS: private_words,
        }
        table = array("q", (head[word] for word in Word))
        table.frombytes(struct.pack(f"{len(numbers)}d", *numbers))
        for index, width in enumerate(widths):
            offset, stride = self.layout.offsets[index], self.lanes.strides[index]
            if self.private and operands[index].role == "stash":
                stride = 1
            block = self.total_sizes.get(index, 0)
            table.extend((tensors[index], offset * width, stride * width, block * width, self._ahead(index)))
        for loop in task_loops + outer_loops:
            table.extend(loop)
        return table
