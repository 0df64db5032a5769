"""Share a product's result among threads, in units that a thread joins into blocks which suit the caches.

Units are ordered by block of rows, then by panel of columns, then by slice of the block's rows. A thread
takes whole panels wherever it can, so slices cost nothing until there are more threads than panels to go
round. No sum's order depends on any of this, so the result has the same bits for any number of threads.
"""

from __future__ import annotations

from typing import NamedTuple

from opcost.backends.cpu.builder import Value
from opcost.backends.cpu.products.integers import Int, IntLike, IntVariable
from opcost.backends.cpu.products.machine import FEW_BLOCKS, TILE_ROWS
from opcost.backends.cpu.products.routine import JobKernelBuilder
from opcost.compiler.layout import ceil_div


class WorkGrid(NamedTuple):
    """How one batch's result is cut."""

    rows: IntLike
    row_blocks: IntLike
    panels: IntLike
    slices: IntLike
    block_panels: IntLike
    """The most panels that a thread joins."""


class OutputBlock(NamedTuple):
    """Joined units."""

    units: Int
    batch: Int
    first_row: Int
    rows: Int
    first_panel: Int
    panels: Int


def make_grid(batch: int, rows: int, row_blocks: int, panels: int, block_panels: int) -> tuple[WorkGrid, int]:
    """A grid, and the number of units in all batches."""
    whole = batch * row_blocks * panels
    slices = max(1, min(ceil_div(2 * FEW_BLOCKS, whole), rows // row_blocks // (2 * TILE_ROWS)))
    return WorkGrid(rows, row_blocks, panels, slices, min(panels, block_panels)), whole * slices


def panel_of(grid: WorkGrid, unit: Int) -> IntLike:
    return unit // grid.slices % grid.panels


def merge_units(f: JobKernelBuilder, grid: WorkGrid, unit: Int, end_panel: Int) -> OutputBlock:
    """The piece that starts at one of the thread's units, and stops short of `end_panel`."""
    block, panel, first = unit // grid.slices // grid.panels, panel_of(grid, unit), unit % grid.slices
    end = (first + f.end - unit).at_most(grid.slices)
    left = f.choose(first > 0, 1, (end_panel - panel).at_most((f.end - unit) // grid.slices).at_least(1))
    panels = left.ceil_div(left.ceil_div(grid.block_panels))
    top, bottom = ((block % grid.row_blocks + at) * grid.rows // grid.row_blocks for at in (0, 1))
    start, stop = (top + (bottom - top) * at // grid.slices for at in (first, end))
    return OutputBlock((end - first) * panels, block // grid.row_blocks, start, stop - start, panel, panels)


class RowTracker:
    """Notices when a thread moves on to other rows."""

    def __init__(self, f: JobKernelBuilder) -> None:
        self.f, self.cells = f, [IntVariable(f, -1) for _ in range(3)]

    def moved(self, batch: Int, first_row: Int, rows: Int) -> Value:
        difference: IntLike = 0
        for cell, value in zip(self.cells, (batch, first_row, rows), strict=True):
            difference = (cell.get() - value) | difference
            cell.set(value)
        return self.f.not_(difference.equals(0))
