"""This module chooses the tile that one Triton program works on.

A tile has a block, a power of two, along each loop. The tile follows from the shape alone, never from the
device or from a timing, so that sums are always taken in the same order. The slowest loop's block ignores
that loop's size, which is how a new batch size finds its kernel already compiled.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from opcost.compiler.graph import Node, walk
from opcost.compiler.layout import Loop, ceil_div
from opcost.compiler.schedule import Schedule, along_row

WARP = 32


@dataclass(frozen=True)
class Limits:
    """These limits size the tiles. They come from the hardware's specification, not from timings."""

    run: int = 32
    """`run` is the fewest neighbouring elements that are worth one trip to memory."""
    tile: int = 1024
    """`tile` is the number of elements in a tile, unless a row needs more."""
    threads: int = 512
    """`threads` is the most threads in a program. This many leave each one 128 registers."""
    busy: int = 2**16
    """`busy` is the number of threads that keeps a large GPU busy."""
    short_loop: int = 8
    """`short_loop` is how many tiles a program can loop over in less time than further launches take."""
    span: int = 32
    """`span` is the most terms that a total adds up in float32. Longer sums continue in float64."""


class Tiling(NamedTuple):
    """A tiling gives the tile's block along each loop, and the number of threads that work on the tile."""

    blocks: tuple[int, ...]
    threads: int
    looped: bool = False
    """`looped` says whether each pass loops along the row, tile by tile."""

    def tiles(self, loops: Sequence[Loop]) -> list[int]:
        """Return the number of tiles that cover each loop."""
        return [ceil_div(loop.size, block) for loop, block in zip(loops, self.blocks, strict=True)]


def _power_above(n: int) -> int:
    """Round up to a power of two."""
    return 1 << (n - 1).bit_length()


def _power_below(n: int) -> int:
    """Round down to a power of two, but not below 1."""
    return 1 << (max(n, 1).bit_length() - 1)


def _register_count(nodes: Iterable[Node]) -> int:
    """Count the 32-bit registers that one value of each of these nodes takes."""
    return sum(2 if node.compute_dtype in ("f64", "i64") else 1 for node in nodes)


@lru_cache(maxsize=1024)
def _registers_per_element(schedule: Schedule) -> int:
    """Estimate the registers that each element of a `resident` row needs.

    They hold the values that outlive a pass, and the running totals.
    """
    sweeps = [[node.args[0] for node in reductions] for reductions in schedule.passes] + [schedule.roots]
    most = 1
    for cut in range(1, len(sweeps)):
        early = set(along_row(root for sweep in sweeps[:cut] for root in sweep))
        late = [root for sweep in sweeps[cut:] for root in sweep]
        read = {*late, *(arg for node in along_row(late, early) for arg in node.args)}
        most = max(most, _register_count(read & early))
    loads = _register_count(node for node in along_row(schedule.roots) if node.op == "load")
    totals = {i for i, operand in enumerate(schedule.operands) if operand.role == "total" and operand.varies}
    return max(most, loads) + _register_count(node for index, node in schedule.writes if index in totals)


@lru_cache(maxsize=1024)
def _elements_per_thread(schedule: Schedule) -> int:
    """Return a thread's elements where none has to be kept: two 128-bit loads of float32 or float64."""
    wide = any(
        node.op == "load" and node.axes and node.compute_dtype == "f64" for node in walk(schedule.roots)
    )
    return 4 if wide else 8


def _grow(blocks: list[int], loops: Sequence[Loop], levels: Iterable[int], room: int, run: int) -> None:
    """Widen the blocks at these levels, in order, until the tile has `room` elements."""
    for level in levels:
        size = loops[level].size
        block = blocks[level] * max(room // math.prod(blocks), 1)
        if level < len(loops) - 1:
            block = min(block, _power_above(size))
            # Narrow the block while more than an eighth of the lanes would hang over the end.
            while block > run and 8 * (-size % block) > size:
                block //= 2
        blocks[level] = max(blocks[level], block)


def _coalesced(loops: Sequence[Loop], limits: Limits) -> list[int]:
    """Return the smallest blocks that hold `limits.run` elements, from the fastest loops."""
    blocks = [1] * len(loops)
    _grow(blocks, loops, range(len(loops)), limits.run, limits.run)
    return blocks


def _threads(blocks: Sequence[int], per_thread: int, limits: Limits) -> int:
    """Return the threads that give each `per_thread` elements of a tile, from one warp up to the limit."""
    return max(WARP, min(math.prod(blocks) // per_thread, limits.threads))


def _summed_in_a_tile(schedule: Schedule, loops: Sequence[Loop]) -> list[int]:
    """Return the levels that a total sums over, except those along which a loaded statistic changes."""
    totals = [index for index, _ in schedule.writes if schedule.operands[index].role == "total"]
    statistic = "load", "float64", False
    statistics = [i for i, x in enumerate(schedule.operands) if (x.role, x.dtype, x.varies) == statistic]
    return [
        level
        for level, loop in enumerate(loops)
        if not all(loop.strides[i] for i in totals) and not any(loop.strides[i] for i in statistics)
    ]


def pointwise(schedule: Schedule, loops: Sequence[Loop], limits: Limits) -> Tiling:
    """Choose the tiling for a schedule with no passes."""
    blocks = _coalesced(loops, limits)
    for level, loop in enumerate(loops):
        # A transposed operand has its neighbours along another loop.
        if any(step == 1 and first > 1 for step, first in zip(loop.strides, loops[0].strides, strict=True)):
            _grow(blocks, loops, [level], min(limits.run**2, limits.tile), limits.run)
    if summed := _summed_in_a_tile(schedule, loops):
        # What a tile adds up by itself needs no scratch memory, so its width is only what loads need.
        _grow(blocks, loops, range(summed[0]), min(4 * limits.run, limits.tile), limits.run)
    _grow(blocks, loops, [*summed, *range(len(loops))], limits.tile, limits.run)
    return Tiling(tuple(blocks), _threads(blocks, _elements_per_thread(schedule), limits))


def resident(schedule: Schedule, loops: Sequence[Loop], limits: Limits) -> Tiling | None:
    """Choose a tiling that keeps whole rows in registers through every pass, or None if they don't fit."""
    blocks = [
        _power_above(loop.size) if loop.reduced else block
        for loop, block in zip(loops, _coalesced(loops, limits), strict=True)
    ]
    registers = _registers_per_element(schedule)
    # A thread has 128 registers in the largest program and 255 in others. Arithmetic needs the rest.
    if math.prod(blocks) > limits.threads * _power_below(96 // registers):
        return None
    _grow(blocks, loops, (at for at, loop in enumerate(loops) if not loop.reduced), limits.tile, limits.run)
    return Tiling(tuple(blocks), _threads(blocks, min(16, _power_below(128 // registers)), limits))


def looped(schedule: Schedule, loops: Sequence[Loop], limits: Limits) -> Tiling:
    """Choose a tiling in which each pass loops over a row, part by part."""
    blocks, per_thread = _coalesced(loops, limits), _elements_per_thread(schedule)
    levels = sorted(range(len(loops)), key=lambda level: not loops[level].reduced)
    _grow(blocks, loops, levels, limits.threads * per_thread, limits.run)
    return Tiling(tuple(blocks), _threads(blocks, per_thread, limits), looped=True)


def merging(schedule: Schedule, loops: Sequence[Loop], limits: Limits) -> Tiling:
    """Choose the tiling that merges partial results. Three block sizes serve any number of them."""
    [slots] = (loop.size for loop in loops if loop.reduced)
    depth = next((d for d in (1, limits.run) if slots <= d * limits.short_loop), limits.threads)
    blocks = [depth if loop.reduced else 1 for loop in loops]
    kept = [level for level, loop in enumerate(loops) if not loop.reduced]
    _grow(blocks, loops, kept, max(limits.tile, depth * 8), limits.run)  # 8 floats fill a memory sector.
    return Tiling(tuple(blocks), _threads(blocks, _elements_per_thread(schedule), limits), looped=True)


def whole_rows(schedule: Schedule, loops: Sequence[Loop], limits: Limits) -> Tiling | None:
    """Choose a tiling in which no row is shared between programs, or return None if none is good."""
    if tiling := resident(schedule, loops, limits):
        return tiling
    if any(operand.role == "total" for operand in schedule.operands):
        return None  # Running totals as long as the row wouldn't fit in registers either.
    tiling = looped(schedule, loops, limits)
    tiles = tiling.tiles(loops)
    along = math.prod(count for count, loop in zip(tiles, loops, strict=True) if loop.reduced)
    programs = math.prod(tiles) // along
    # A program that loops has few loads under way, so it takes more of them to keep memory busy.
    is_good = along <= limits.short_loop or programs * tiling.threads >= 4 * limits.busy
    return tiling if is_good or schedule.scans else None
