"""This module divides one call into tasks, and writes the table (see table.py) that its kernel reads.

Vector lanes run along the fastest loop. If that loop is reduced, a task is one row; if not, it is a tile of
neighbouring rows, one to a lane. A row's other reduced loops are its outer loops. Where there would be few
tasks, rows are cut into chunks and each pass becomes a stage, with its own kernel call. Threads share
out blocks of tasks, and each block has its own partial sums for the totals.

All of this follows from the shape, never from the number of threads, so that sums are always taken in the
same order.
"""

from __future__ import annotations

import math
import struct
from array import array
from collections.abc import Sequence
from functools import lru_cache

from opcost.backends.cpu.builder import bits
from opcost.backends.cpu.job import LINE, Head
from opcost.backends.cpu.memory import Access
from opcost.backends.cpu.primitives import STORAGE
from opcost.backends.cpu.table import ALL_STAGES, COUNTERS, HeaderWord
from opcost.backends.cpu.variant import CpuVariant
from opcost.compiler.graph import Node, walk
from opcost.compiler.layout import Layout, Loop, ceil_div
from opcost.compiler.operands import POSITION
from opcost.compiler.schedule import Schedule, along_row

TILE = 512  # A tile has at most this many rows, so that their running sums stay in the L1 cache.
STASH_TILE = 128  # A tile that stashes values has fewer rows, so that the values stay in the L2 cache.
ELEMENTWISE_LANES = 4096  # A task has at most this many lanes where nothing is reduced.
MAX_FOLD = 64  # A reduced loop up to this size shares the lanes with the loop around it.
FEW_LANES = 2  # An elementwise loop up to this size gives the lanes up to the loop around it.
CHUNK = 2**17  # A chunk has at least this many elements.
MAX_TASKS = 64  # Cutting rows into chunks aims for this many tasks, and totals for this many blocks.
THREAD_WORK = 300_000  # Waking a thread pays from this many operations on.
MEMORY_WORK = 4  # A load or a store costs as much as this many operations.
LOOKAHEAD = 8192  # A stream advances by this many bytes while memory answers a prefetch.
LONGEST_PREFETCH = 2**18  # A prefetched row of more bytes would leave the L2 cache before its turn.
STREAMING_BYTES = 2**25  # No cache would keep this much output, so its stores may bypass the caches.
MAX_PRIVATE = 2**18  # A task of up to this many elements keeps its stashes in its thread's own memory.
FLOAT32_TERMS = 32  # A total's partial sum in float32 has fewer than twice this many terms.
_ACCESS_BY_STRIDE: dict[int, Access] = {0: "broadcast", 1: "contiguous", -1: "reversed"}


def sweeps(schedule: Schedule) -> list[list[Node]]:
    """List the nodes that each pass computes at every element, and last those that the writing computes."""
    if not schedule.passes:
        return [walk(schedule.roots)]
    passes = [along_row(node.args[0] for node in reductions) for reductions in schedule.passes]
    return [*passes, along_row(schedule.roots, (node for _, node in schedule.stashes))]


@lru_cache(maxsize=1024)
def operations_per_element(schedule: Schedule) -> int:
    """Estimate the operations that a kernel does for each element, over all passes."""
    costs = {"load": MEMORY_WORK, "const": 0, "scalar": 0, "bitcast": 0, "fma": 2}
    return sum(costs.get(node.op, 1) for sweep in sweeps(schedule) for node in sweep) + MEMORY_WORK


def _choose_lanes(schedule: Schedule, loops: Sequence[Loop]) -> tuple[int, list[Loop]]:
    """Return how many lanes share a row, and the loops with the one that the lanes run along first.

    A short reduced loop is folded into the loop around it, so that the lanes run across several rows at once,
    as across the groups of a channels-last tensor. A very short elementwise loop swaps places with the next.
    """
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
    """A CPU plan holds the variant that one call runs, and the call's division into tasks and blocks."""

    def __init__(
        self, schedule: Schedule, layout: Layout, total_sizes: dict[int, int], full_size: Sequence[bool]
    ) -> None:
        """Make the plan.

        `total_sizes` gives the number of elements of each total, by operand. `full_size` marks the operands
        that have every axis.
        """
        self.schedule, self.layout, self.total_sizes = schedule, layout, total_sizes
        self.fold, (self.lanes, *rest) = _choose_lanes(schedule, layout.loops)
        """`lanes` is the loop that the vector lanes run along, and `fold` of them share a row of a tile."""
        self.kept = [loop for loop in rest if not loop.reduced]
        """`kept` has the other loops that step from row to row, and `outer` the other reduced ones."""
        self.outer = [loop for loop in rest if loop.reduced]
        self.outer_size = math.prod(loop.size for loop in self.outer)
        tiled = not self.lanes.reduced
        accesses = [_ACCESS_BY_STRIDE.get(step, "strided") for step in self.lanes.strides]
        segmented = self._positions_along_lanes(accesses)
        accesses = ["broadcast" if index in segmented else access for index, access in enumerate(accesses)]
        contiguous = [index for index, access in enumerate(accesses) if access == "contiguous"]
        prefetched = tuple(
            index
            for index in contiguous
            if full_size[index] and schedule.operands[index].role in ("load", "store")
        )
        float32_totals = tuple(index for index in contiguous if self._one_term_a_row(index))
        if len(float32_totals) < len(total_sizes):
            float32_totals = ()
        outer = tiled or bool(self.outer)
        self.variant = CpuVariant(
            schedule, tuple(accesses), tiled, self.fold > 1, outer, prefetched, float32_totals, segmented
        )
        self.itemsizes = [bits(STORAGE[self.variant.dtype(index)]) // 8 for index in range(len(accesses))]

        self._size_tasks(tiled)
        self.lane_pieces = ceil_div(self.lanes.size, self.task_lanes)
        self.outer_pieces = ceil_div(self.outer_size, self.task_outer)
        self.chunks = self.outer_pieces * (1 if tiled else self.lane_pieces)
        self.tasks = math.prod(loop.size for loop in self.kept) * self.lane_pieces * self.outer_pieces
        self.elements = math.prod(loop.size for loop in layout.loops)
        self.private = self.chunks == 1 and self.task_lanes * self.task_outer <= MAX_PRIVATE
        """`private` says whether each thread keeps the stashes in memory that it reuses for every task."""
        self.block_tasks = ceil_div(self.tasks, max(self._most_blocks(), 1))
        self.blocks = ceil_div(self.tasks, self.block_tasks)

    def _positions_along_lanes(self, accesses: Sequence[Access]) -> tuple[int, ...]:
        """Return the position operands that count along the lanes, if the kernel has no rows."""
        operands = self.schedule.operands
        if self.schedule.passes or self.lanes.reduced or any(operand.varies for operand in operands):
            return ()
        positions = (index for index, operand in enumerate(operands) if operand.dtype == POSITION)
        return tuple(index for index in positions if accesses[index] == "contiguous")

    def _most_blocks(self) -> int:
        """Return the most blocks to use. Each has its own partial totals, which should stay small."""
        if not self.total_sizes:
            return self.tasks
        terms = self.elements // max(self.total_sizes.values())
        for_threads = min(terms // 8, self.elements // CHUNK, 16)  # Long rows are worth more blocks.
        most = max(terms // FLOAT32_TERMS, for_threads)
        return most if self.variant.float32_totals else min(most, MAX_TASKS)

    def _one_term_a_row(self, index: int) -> bool:
        """Return whether an operand is a total of float32 values to which each row adds one term.

        The gradient of a norm's weight is such a total.
        """
        value = dict(self.schedule.writes)[index] if index in self.total_sizes else None
        if value is None or value.op != "cast" or self.outer:
            return False
        return not any(loop.strides[index] for loop in self.kept)

    def _prefetch_distance(self, index: int) -> int:
        """Return how far ahead to prefetch an operand, in bytes: some rows on, or along a very long row."""
        run = self.task_lanes * self.itemsizes[index]
        loops = self.outer if self.variant.tiled else self.kept
        is_part_of_row = self.chunks > 1 and not self.variant.tiled
        if not loops or is_part_of_row or run > LONGEST_PREFETCH:
            return LOOKAHEAD
        return loops[0].strides[index] * self.itemsizes[index] * ceil_div(LOOKAHEAD, run)

    @property
    def streaming(self) -> bool:
        """Return whether to use non-temporal stores: the outputs are large, and each run starts a line."""
        stores = [i for i in self.variant.prefetched if self.schedule.operands[i].role == "store"]
        piece = self.task_lanes if self.lane_pieces > 1 else 0
        aligned = all(
            step * self.itemsizes[index] % LINE == 0
            for index in stores
            for step in (piece, *(loop.strides[index] for loop in self.kept + self.outer))
        )
        if self.variant.segmented or (self.schedule.stashes and not self.private):
            return False
        return aligned and sum(self.itemsizes[index] for index in stores) * self.elements >= STREAMING_BYTES

    def _size_tasks(self, tiled: bool) -> None:
        """Set `task_lanes` and `task_outer`, the numbers of lanes and of outer indices that a task takes."""
        reduces = self.schedule.passes or any(operand.varies for operand in self.schedule.operands)
        tile = STASH_TILE if self.schedule.stashes else TILE
        # Tiles of one size share out evenly among threads.
        tile = ceil_div(self.lanes.size, ceil_div(self.lanes.size, tile) * 64) * 64
        longest = tile // self.fold * self.fold if reduces else ELEMENTWISE_LANES
        self.task_lanes = min(self.lanes.size, longest) if tiled else self.lanes.size
        rows = math.prod(loop.size for loop in self.kept) * ceil_div(self.lanes.size, self.task_lanes)
        chunks = max(1, min(MAX_TASKS // (4 * rows) * 4, self.task_lanes * self.outer_size // CHUNK))
        if self.schedule.scans:
            chunks = 1
        self.task_outer = ceil_div(self.outer_size, min(chunks, self.outer_size))
        if not tiled and chunks >= 2 * self.outer_size:
            self.task_lanes = ceil_div(self.lanes.size, chunks // self.outer_size * 64) * 64

    @property
    def chunk_result_words(self) -> int:
        """Return the words of scratch in which chunks pass their partial results to each other."""
        if self.chunks == 1:
            return 0
        reductions = sum(map(len, self.schedule.passes))
        return self.tasks * reductions * (TILE if self.variant.tiled else 1)

    def table(self, kernel: int, numbers: Sequence[float], tensors: Sequence[int], count: int) -> array[int]:
        """Build the table for the kernel at address `kernel`, with `numbers` as its scalars.

        `tensors` gives each operand's position among the `count` tensors of the call.
        """
        operands, itemsizes = self.schedule.operands, self.itemsizes

        def loop_words(size: int, strides: Sequence[int], *counters: int) -> list[int]:
            steps = [stride * itemsize for stride, itemsize in zip(strides, itemsizes, strict=True)]
            return [size, *steps, *(counters or [0] * COUNTERS)]

        unmoved = [0] * len(operands)
        piece = [
            stride * (self.task_lanes if operand.varies else self.task_lanes // self.fold)
            for stride, operand in zip(self.lanes.strides, operands, strict=True)
        ]
        task_loops = [
            loop_words(self.outer_pieces, unmoved, 0, self.task_outer, 1),
            loop_words(
                self.lane_pieces, piece, self.task_lanes, 0, 0 if self.variant.tiled else self.outer_pieces
            ),
            *(loop_words(loop.size, loop.strides) for loop in self.kept),
        ]
        task_loops = [loop for loop in task_loops if loop[0] > 1] or [loop_words(1, unmoved)]
        outer_loops = [loop_words(loop.size, loop.strides) for loop in self.outer] or [loop_words(1, unmoved)]
        private_words = 0
        if self.private:
            private_words = self.task_lanes * self.task_outer
            for index, _ in self.schedule.stashes:
                for loop in task_loops:
                    loop[1 + index] = 0
                step = self.task_lanes * itemsizes[index]
                for loop in outer_loops:
                    loop[1 + index], step = step, step * loop[0]
        stages = (0, len(self.schedule.passes)) if self.chunks > 1 else (ALL_STAGES, ALL_STAGES)
        grain = ceil_div(THREAD_WORK * self.blocks, operations_per_element(self.schedule) * self.elements)
        head = Head(kernel, *stages, self.blocks, grain, 8 * private_words * len(self.schedule.stashes))
        header = {
            HeaderWord.TENSORS: count,
            HeaderWord.TASKS: self.tasks,
            HeaderWord.BLOCK_TASKS: self.block_tasks,
            HeaderWord.CHUNKS: self.chunks,
            HeaderWord.LANES: self.lanes.size,
            HeaderWord.TASK_LANES: self.task_lanes,
            HeaderWord.FOLD: self.fold,
            HeaderWord.OUTER: self.outer_size,
            HeaderWord.TASK_OUTER: self.task_outer,
            HeaderWord.TASK_LOOPS: len(task_loops),
            HeaderWord.OUTER_LOOPS: len(outer_loops),
            HeaderWord.STREAMING: self.streaming,
            HeaderWord.PRIVATE_ELEMENTS: private_words,
        }
        table = array("q", [*head, *(header[word] for word in HeaderWord)])
        table.frombytes(struct.pack(f"{len(numbers)}d", *numbers))
        for index, itemsize in enumerate(itemsizes):
            offset, stride = self.layout.offsets[index], self.lanes.strides[index]
            if self.private and operands[index].role == "stash":
                stride = 1
            block = self.total_sizes.get(index, 0)
            ahead = self._prefetch_distance(index)
            table.extend((tensors[index], offset * itemsize, stride * itemsize, block * itemsize, ahead))
        for loop in task_loops + outer_loops:
            table.extend(loop)
        return table
