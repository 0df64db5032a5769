"""Choose the tile that one GPU program works on.

A tile has a block, a power of two, along each loop. It follows from the shape alone, never from
the device or from a timing, so that sums are always taken in the same order. The slowest loop's
block ignores that loop's size, which is how a new batch size finds its kernel already compiled.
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
    """The sizes that tiles are cut to. They come from the hardware's limits, not from timings."""

    run: int = 32
    """The fewest neighbouring elements that are worth one trip to memory."""
    tile: int = 1024
    """Elements in a tile, unless a row needs more."""
    threads: int = 512
    """The most in a program. This many leave each one 128 registers."""
    busy: int = 2**16
    """Threads that keep a large GPU busy."""
    short_loop: int = 8
    """Tiles that a program walks in less time than further launches take."""
    span: int = 32
    """The most terms in a parameter's running gradient in float32. The rest is added in float64."""


class Tiling(NamedTuple):
    blocks: tuple[int, ...]
    threads: int
    looped: bool = False
    """Whether each pass walks along the row, tile by tile."""

    def tiles(self, loops: Sequence[Loop]) -> list[int]:
        """How many cover each loop."""
        return [ceil_div(loop.size, block) for loop, block in zip(loops, self.blocks, strict=True)]


def _power_above(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _power_below(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


def _words(nodes: Iterable[Node]) -> int:
    return sum(2 if node.compute_dtype in ("f64", "i64") else 1 for node in nodes)


@lru_cache(maxsize=1024)
def _registers(schedule: Schedule) -> int:
    """For each element of a row that stays in registers: what outlives a pass, and running totals."""
    sweeps = [[node.args[0] for node in reductions] for reductions in schedule.passes] + [schedule.roots]
    most = 1
    for cut in range(1, len(sweeps)):
        early = set(along_row(root for sweep in sweeps[:cut] for root in sweep))
        late = [root for sweep in sweeps[cut:] for root in sweep]
        read = {*late, *(arg for node in along_row(late, early) for arg in node.args)}
        most = max(most, _words(read & early))
    loads = _words(node for node in along_row(schedule.roots) if node.op == "load")
    totals = {i for i, operand in enumerate(schedule.operands) if operand.role == "total" and operand.varies}
    return max(most, loads) + _words(node for index, node in schedule.writes if index in totals)


@lru_cache(maxsize=1024)
def _share(schedule: Schedule) -> int:
    """Elements for each thread, where none has to be kept: two 128-bit loads of float32 or float64."""
    wide = any(
        node.op == "load" and node.axes and node.compute_dtype == "f64" for node in walk(schedule.roots)
    )
    return 4 if wide else 8


def _grow(blocks: list[int], loops: Sequence[Loop], levels: Iterable[int], room: int, run: int) -> None:
    """Widen the blocks at these levels, in order, until the tile has `room` elements."""
    for level in levels:
        size, block = loops[level].size, blocks[level] * max(room // math.prod(blocks), 1)
        if level < len(loops) - 1:
            block = min(block, _power_above(size))
            # Narrower blocks, if more than an eighth of the lanes would hang over the end.
            while block > run and 8 * (-size % block) > size:
                block //= 2
        blocks[level] = max(blocks[level], block)


def _coalesced(loops: Sequence[Loop], limits: Limits) -> list[int]:
    blocks = [1] * len(loops)
    _grow(blocks, loops, range(len(loops)), limits.run, limits.run)
    return blocks


def _threads(blocks: Sequence[int], share: int, limits: Limits) -> int:
    return max(WARP, min(math.prod(blocks) // share, limits.threads))


def _summed_in_a_tile(schedule: Schedule, loops: Sequence[Loop]) -> list[int]:
    """The loops that totals sum over, but for those where each step brings statistics to work on."""
    totals = [index for index, _ in schedule.writes if schedule.operands[index].role == "total"]
    statistics = [
        i for i, operand in enumerate(schedule.operands) if operand[:3] == ("load", "float64", False)
    ]
    return [
        level
        for level, loop in enumerate(loops)
        if not all(loop.strides[i] for i in totals) and not any(loop.strides[i] for i in statistics)
    ]


def pointwise(schedule: Schedule, loops: Sequence[Loop], limits: Limits) -> Tiling:
    """For a schedule with no passes."""
    blocks = _coalesced(loops, limits)
    for level, loop in enumerate(loops):
        # A transposed operand has its neighbours along another loop.
        if any(step == 1 and first > 1 for step, first in zip(loop.strides, loops[0].strides, strict=True)):
            _grow(blocks, loops, [level], min(limits.run**2, limits.tile), limits.run)
    if summed := _summed_in_a_tile(schedule, loops):
        # What a tile adds up by itself needs no scratch memory, so it is no wider than memory likes.
        _grow(blocks, loops, range(summed[0]), min(4 * limits.run, limits.tile), limits.run)
    _grow(blocks, loops, [*summed, *range(len(loops))], limits.tile, limits.run)
    return Tiling(tuple(blocks), _threads(blocks, _share(schedule), limits))


def resident(schedule: Schedule, loops: Sequence[Loop], limits: Limits) -> Tiling | None:
    """Whole rows, read once and kept in registers through every pass, if they fit."""
    blocks = [
        _power_above(loop.size) if loop.reduced else block
        for loop, block in zip(loops, _coalesced(loops, limits), strict=True)
    ]
    registers = _registers(schedule)
    # A thread has 128 registers in the largest program and 255 in others. Arithmetic needs the rest.
    if math.prod(blocks) > limits.threads * _power_below(96 // registers):
        return None
    _grow(blocks, loops, (at for at, loop in enumerate(loops) if not loop.reduced), limits.tile, limits.run)
    return Tiling(tuple(blocks), _threads(blocks, min(16, _power_below(128 // registers)), limits))


def looped(schedule: Schedule, loops: Sequence[Loop], limits: Limits) -> Tiling:
    """Part of a row at a time."""
    blocks, share = _coalesced(loops, limits), _share(schedule)
    levels = sorted(range(len(loops)), key=lambda level: not loops[level].reduced)
    _grow(blocks, loops, levels, limits.threads * share, limits.run)
    return Tiling(tuple(blocks), _threads(blocks, share, limits), looped=True)


def merging(schedule: Schedule, loops: Sequence[Loop], limits: Limits) -> Tiling:
    """For a loop over partial results. Three depths of tile serve any number of them."""
    [slots] = (loop.size for loop in loops if loop.reduced)
    depth = next((d for d in (1, limits.run) if slots <= d * limits.short_loop), limits.threads)
    blocks = [depth if loop.reduced else 1 for loop in loops]
    kept = [level for level, loop in enumerate(loops) if not loop.reduced]
    _grow(blocks, loops, kept, max(limits.tile, depth * 8), limits.run)  # 8 fill a sector of memory
    return Tiling(tuple(blocks), _threads(blocks, _share(schedule), limits), looped=True)


def whole_rows(schedule: Schedule, loops: Sequence[Loop], limits: Limits) -> Tiling | None:
    """A tiling in which no row is shared between programs, if there is a good one."""
    if tiling := resident(schedule, loops, limits):
        return tiling
    if any(operand.role == "total" for operand in schedule.operands):
        return None  # running totals as long as the row wouldn't fit either
    tiling = looped(schedule, loops, limits)
    tiles = tiling.tiles(loops)
    along = math.prod(count for count, loop in zip(tiles, loops, strict=True) if loop.reduced)
    programs = math.prod(tiles) // along
    # A program that loops has few loads under way, so it takes more of them to keep memory busy.
    is_good = along <= limits.short_loop or programs * tiling.threads >= 4 * limits.busy
    return tiling if is_good or schedule.scans else None
