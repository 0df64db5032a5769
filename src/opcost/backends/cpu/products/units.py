"""Divide a product's result into small units of work, which each thread merges into cache-sized blocks.

A unit is one slice of a block of rows, by one panel of columns. Units are numbered by batch, then by block of
rows, then by panel, then by slice, and each thread gets a range of them. A thread takes whole panels wherever
it can, so slices cost nothing until there are more threads than panels. The order of additions doesn't depend
on any of this, so the result has the same bits for any number of threads.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from opcost.backends.cpu.builder import IRValue
from opcost.backends.cpu.integers import Int, IntLike, IntVariable
from opcost.backends.cpu.products.machine import FEW_BLOCKS, TILE_ROWS
from opcost.backends.cpu.products.routine import JobKernelBuilder
from opcost.compiler.layout import ceil_div


class WorkGrid(NamedTuple):
    """The numbers of row blocks, panels and slices that the result for one batch is divided into."""

    rows: IntLike
    row_blocks: IntLike
    panels: IntLike
    slices: IntLike
    last_slices: IntLike
    """The last panel has fewer slices if it is narrower, so that all units are about as much work."""
    block_panels: IntLike
    """The most panels that a thread merges into one block."""


class OutputBlock(NamedTuple):
    """A rectangle of the result that a thread computes at once, merged from `units` consecutive units."""

    units: Int
    batch: Int
    first_row: Int
    rows: Int
    first_panel: Int
    panels: Int


def make_grid(
    batch: int, rows: int, row_blocks: int, panels: int, block_panels: int, last_width: float = 1
) -> tuple[WorkGrid, int]:
    """Return the grid for a result, and the number of units in all batches.

    Row blocks are sliced only if there would otherwise be too few units for many threads. `last_width` is the
    fraction of the last panel that is used.
    """
    blocks = batch * row_blocks
    slices = max(1, min(ceil_div(2 * FEW_BLOCKS, blocks * panels), rows // row_blocks // (2 * TILE_ROWS)))
    last = math.ceil(slices * last_width) if panels > 1 else slices
    grid = WorkGrid(rows, row_blocks, panels, slices, last, min(panels, block_panels))
    return grid, blocks * _block_units(grid)


def _block_units(grid: WorkGrid) -> IntLike:
    """Return the number of units in one block of rows."""
    return (grid.panels - 1) * grid.slices + grid.last_slices


def panel_of(grid: WorkGrid, unit: Int) -> IntLike:
    """Return the index of the panel that a unit lies in."""
    return unit % _block_units(grid) // grid.slices


def merge_units(f: JobKernelBuilder, grid: WorkGrid, unit: Int, end_panel: Int) -> OutputBlock:
    """Return the largest block that starts at `unit`, within this thread's units and before `end_panel`.

    The block is either some slices of one panel, or up to `grid.block_panels` whole panels.
    """
    block, within = unit // _block_units(grid), unit % _block_units(grid)
    panel, first = within // grid.slices, within % grid.slices
    own, in_block = f.end - unit, _block_units(grid) - within
    slices = f.choose(panel.equals(grid.panels - 1), grid.last_slices, grid.slices)
    end = (first + own).at_most(slices)
    whole = f.choose(own < in_block, own // grid.slices, grid.panels)
    left = f.choose(first > 0, 1, (end_panel - panel).at_most(whole).at_least(1))
    panels = left.ceil_div(left.ceil_div(grid.block_panels))
    top, bottom = ((block % grid.row_blocks + at) * grid.rows // grid.row_blocks for at in (0, 1))
    start, stop = (top + (bottom - top) * at // slices for at in (first, end))
    units = ((end - first) * panels).at_most(in_block)
    return OutputBlock(units, block // grid.row_blocks, start, stop - start, panel, panels)


class RowTracker:
    """Remembers the rows of a thread's last block, so that work which depends only on rows is done once."""

    def __init__(self, f: JobKernelBuilder) -> None:
        self.f, self.cells = f, [IntVariable(f, -1) for _ in range(3)]

    def moved(self, batch: Int, first_row: Int, rows: Int) -> IRValue:
        """Emit a test of whether these rows differ from the last ones, and remember them."""
        difference: IntLike = 0
        for cell, value in zip(self.cells, (batch, first_row, rows), strict=True):
            difference = (cell.get() - value) | difference
            cell.set(value)
        return self.f.not_(difference.equals(0))
