"""Choose a product's block sizes from the cache sizes, and write the table that the GEMM kernel reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from opcost.backends.cpu.builder import size_of
from opcost.backends.cpu.job import whole_lines
from opcost.backends.cpu.products.block import WeightLayout, block_routine
from opcost.backends.cpu.products.formats import FORMATS, ProductFormat
from opcost.backends.cpu.products.gemm import (
    GROUPS_OFFSET,
    NO_GATE,
    Gate,
    GemmPlan,
    GroupPlan,
    InputWindows,
    WeightPlan,
    emit_gemm,
)
from opcost.backends.cpu.products.gemv import FEW_ROWS, MOST_COLUMNS
from opcost.backends.cpu.products.integer_block import emit_integer_block
from opcost.backends.cpu.products.machine import Machine
from opcost.backends.cpu.products.microkernel import unrolled
from opcost.backends.cpu.products.operands import Scaling, StridedOperand
from opcost.backends.cpu.products.routine import compile_routine, table_head
from opcost.backends.cpu.products.scaled import scaled_routine
from opcost.backends.cpu.products.units import make_grid
from opcost.compiler.layout import ceil_div

STREAMED_TERMS = 8192  # the most terms in a block of the matrix-vector path
BANDED_TERMS = 1024  # the same for the "columns" layout, whose routine adds to its sums more often
SHORT_BLOCK_ROWS = 40  # a block of so few rows would mostly wait for a wide first block of weights
SHORT_BLOCK_COLUMNS = {"terms": 16, "packed": 32, "columns": 64}  # so it gets only this many columns
NARROW_SIDE = 16  # with fewer rows or columns, torch may compute a product as dot products, which round less
SHORT_TERMS = 32  # the most terms in a block whose error matches that of those dot products
MEMORY_ROWS = 10  # a weight takes as long to come from memory as to multiply by this many rows


class PlannedWeight(NamedTuple):
    """A weight's layout, and its record in the kernel's table."""

    layout: WeightLayout
    plan: WeightPlan


class PlannedGroup(NamedTuple):
    """A `WeightGroup` as it goes into the table: its weights' records, and its epilogue's table and cost."""

    n: int
    weights: Sequence[PlannedWeight]
    epilogue: Sequence[int]
    epilogue_cycles: int


class ReductionShape(NamedTuple):
    """The K dimension of a product: `segments` runs of `length` terms each."""

    segments: int
    length: int
    interleaved: bool = False
    """Whether the weights hold term 0 of every segment first, rather than all of segment 0."""
    short: bool = False
    """Whether torch computes these sums as dot products. Matching their lower error takes short blocks."""
    by_segment: bool = False
    """Whether each segment has blocks of its own."""
    format: ProductFormat = FORMATS["float32"]
    """`length` counts this format's steps."""


def packed_weight(
    machine: Machine, tensor: int, dtype: str, terms: int, batch_panels: int = 0
) -> PlannedWeight:
    """Plan a weight that is already packed into panels, and is the kernel's tensor number `tensor`.

    `batch_panels` is the number of panels for each batch, or 0 if all batches share the weight.
    """
    size = FORMATS[dtype].weight_bytes
    row = machine.panel * size
    routine = (
        compile_routine(emit_integer_block, machine, dtype)
        if FORMATS[dtype].bits
        else block_routine(machine, dtype, "packed")
    )
    return PlannedWeight(
        "packed", WeightPlan(routine, tensor, batch_panels * terms * row, terms * row, row, size, 1)
    )


def weight_layout(weight: StridedOperand) -> WeightLayout | None:
    """Return the layout of a weight with strides along (batch, k, n), or None if it must be copied first."""
    _, term, column = weight.strides
    if column == 1 and term:
        return "columns"
    return "terms" if term == 1 and column else None


def plain_weight(machine: Machine, tensor: int, weight: StridedOperand) -> PlannedWeight:
    """Plan an unpacked weight that is read in place, and is the kernel's tensor number `tensor`."""
    layout = weight_layout(weight)
    assert layout is not None
    batch, term, column = weight.byte_strides
    routine = block_routine(machine, weight.dtype, layout)
    return PlannedWeight(layout, WeightPlan(routine, tensor, batch, machine.panel * column, term, column, 0))


def scaled_weight(machine: Machine, tensor: int, terms: int, scaling: Scaling) -> PlannedWeight:
    """Plan an int8 weight that is read in place, whose scales and zero points are the next two tensors."""
    routine = scaled_routine(machine, scaling)
    return PlannedWeight(
        "terms", WeightPlan(routine, tensor, 0, machine.panel * terms, 1, terms, 0, scaling.group)
    )


def even_block(total: int, most: int, multiple: int = 1) -> int:
    """Return the size that divides `total` into the fewest nearly equal blocks of about `most` or less.

    The size is rounded up to a multiple of `multiple`, but is never more than `total`.
    """
    return min(total, ceil_div(ceil_div(total, ceil_div(total, most)), multiple) * multiple)


def _term_blocks(terms: ReductionShape, depth: int) -> tuple[int, int]:
    """Return how many segments, and how many terms of each, go into a block of about `depth` terms.

    A block's terms must be consecutive in the weights, which decides whether segments are split or grouped.
    """
    if terms.interleaved:
        return terms.segments, even_block(terms.length, max(8, depth // terms.segments), 16)
    if terms.length > depth or terms.by_segment:
        return 1, even_block(terms.length, depth, ceil_div(16, terms.format.terms))
    return even_block(terms.segments, depth // terms.length), terms.length


def _row_stride(windows: InputWindows, rows: int) -> int:
    """Return the bytes between rows of activations, or 0 if the rows aren't those of a plain matrix."""
    w = windows
    pointwise = (
        w.kernel_height == w.kernel_width == w.y_step == w.x_step == 1 and w.y_padding == w.x_padding == 0
    )
    lines = w.height == 1 or w.y_stride == w.width * w.x_stride
    images = rows == w.height * w.width or w.image_stride == w.height * w.width * w.x_stride
    return w.x_stride if pointwise and lines and images else 0


def _reads_padding(w: InputWindows) -> bool:
    """Return whether any window reaches outside the activations."""
    bottom = (w.out_height - 1) * w.y_step + (w.kernel_height - 1) * w.y_dilation - w.y_padding
    right = (w.out_width - 1) * w.x_step + (w.kernel_width - 1) * w.x_dilation - w.x_padding
    return bool(w.y_padding > 0 or w.x_padding > 0 or bottom >= w.height or right >= w.width)


def _depth(machine: Machine, streams: bool, layouts: set[WeightLayout], terms: ReductionShape) -> int:
    """Return the most terms that one block may hold."""
    if streams:
        return BANDED_TERMS if "columns" in layouts else STREAMED_TERMS
    if terms.format.bits:  # A panel then takes as many bytes as one of floats.
        return 4 * machine.depth // FORMATS["int8 groups"].weight_bytes + 1
    return SHORT_TERMS if terms.short else machine.depth


def _row_blocks(machine: Machine, rows: int, layouts: set[WeightLayout], weights: int) -> int:
    """Return the number of blocks that the rows are divided into, for this many elements of weights.

    A block's activations, sums and outputs must share the second-level cache with two blocks of weights.
    """
    most = min(machine.l2 // 4096, 256)
    if layouts != {"packed"}:
        # Unpacked weights are packed again for each block of rows, so one larger block is better.
        return 1 if rows <= 2 * most else ceil_div(rows, most)
    # Small weights are cheap to read twice. Threads that divide the rows keep theirs from layer to layer.
    least = 2 if rows > SHORT_BLOCK_ROWS and 4 * weights <= machine.l2 else 1
    return max(least, ceil_div(rows, most))


def _block_columns(
    machine: Machine, rows: int, terms: int, layouts: set[WeightLayout], accumulators: int
) -> int:
    """Return the most columns in a block of this many rows, so that its sums stay in the cache."""
    if rows <= SHORT_BLOCK_ROWS:
        return max(SHORT_BLOCK_COLUMNS[layout] for layout in layouts)
    # With few terms the epilogue is most of the work, and it runs fastest on long rows.
    most = 256 if terms < 64 else min(256, 3 * machine.l2 // 2**14)
    return max(1, min(most, machine.l2 // (20 * rows * accumulators)))


def gemm_table(
    machine: Machine,
    batch: int,
    rows: int,
    terms: ReductionShape,
    windows: InputWindows,
    groups: Sequence[PlannedGroup],
    gate: Gate = NO_GATE,
) -> list[int]:
    """Choose the block sizes for a product, and return the GEMM kernel's whole table.

    Each of `batch` products has `rows` rows of activations, which `windows` locates. They are multiplied by
    every weight of every group.
    """
    total, accumulators = terms.segments * terms.length, max(len(group.weights) for group in groups)
    work = total * terms.format.instructions
    layouts = {weight.layout for group in groups for weight in group.weights}
    streams = rows <= FEW_ROWS and terms.segments == 1
    block_segments, block_length = _term_blocks(terms, _depth(machine, streams, layouts, terms))
    row_blocks = _row_blocks(machine, rows, layouts, total * sum(g.n * len(g.weights) for g in groups))
    block_rows = ceil_div(rows, row_blocks)
    columns = MOST_COLUMNS if streams else _block_columns(machine, block_rows, work, layouts, accumulators)

    words: list[int] = []
    details: list[int] = []
    offset, panels, cycles = GROUPS_OFFSET + len(groups) * size_of(GroupPlan), 0, 0
    for count, weights, epilogue, epilogue_cycles in groups:
        first, panels = panels, panels + ceil_div(count, machine.panel)
        words += GroupPlan(first, panels, count, len(weights), offset + 8 * len(details))
        for weight in weights:
            details += weight.plan
        details += epilogue
        products = max(block_rows, MEMORY_ROWS) * work * len(weights) // 2
        cycles += (panels - first) * machine.vectors * (products + block_rows * epilogue_cycles)
    last_width = ((groups[-1].n - 1) % machine.panel + 1) / machine.panel
    grid, units = make_grid(batch, rows, row_blocks, panels, ceil_div(columns, machine.panel), last_width)
    # An odd number of panels spreads a column of sums over the cache's sets.
    sums_stride = (grid.block_panels | 1) * 4 * machine.panel
    plan = GemmPlan(
        segments=terms.segments,
        length=terms.length,
        block_segments=block_segments,
        block_length=block_length,
        segment_step=1 if terms.interleaved else terms.length,
        term_step=terms.segments if terms.interleaved else 1,
        term_bytes=terms.format.activation_bytes,
        unrolled=1 if terms.format.bits else unrolled(machine),
        streams=streams,
        row_stride=_row_stride(windows, rows),
        revisits=terms.format.activation_bytes * block_rows * total > machine.l2 // 2,
        zeros=terms.format.activation_bytes * terms.length if _reads_padding(windows) else 0,
        sums_stride=sums_stride,
        accumulator_stride=block_rows * sums_stride,
        gate=gate.tensor,
        gate_stride=gate.image_stride,
    )
    panel = 0 if streams else block_segments * block_length * 4 * machine.panel
    buffers = [panel, accumulators * plan.accumulator_stride, 8 * block_rows * terms.segments, plan.zeros]
    if gate.tensor:
        buffers += block_rows * whole_lines(4 * block_length), 8 * block_rows
    start = table_head(compile_routine(emit_gemm, machine), units, cycles / panels / grid.slices, buffers)
    return [*start, *plan, *windows, *grid, *words, *details]
