"""The routine that multiplies rows of activations by one block of weights, of any layout and dtype.

It packs each panel of the block, if that isn't already packed float32, and calls the micro-kernel on it. For
only a few rows it calls a matrix-vector routine instead, which packs nothing.
"""

from __future__ import annotations

from functools import cache
from typing import Literal, NamedTuple

from llvmlite import ir

from opcost.backends.cpu.integers import IntLike
from opcost.backends.cpu.products.formats import PAIRS
from opcost.backends.cpu.products.gemv import (
    FEW_ROWS,
    MOST_COLUMNS,
    GemvArguments,
    emit_dots,
    emit_scaled_rows,
)
from opcost.backends.cpu.products.machine import Machine
from opcost.backends.cpu.products.microkernel import MicroKernelArguments, emit_microkernel
from opcost.backends.cpu.products.panels import copy_panel, transpose_panel
from opcost.backends.cpu.products.routine import RoutineBuilder, compile_routine

WeightLayout = Literal["terms", "columns", "packed"]
"""How a K x N weight is stored: contiguous along K ("terms"), along N ("columns"), or in panels."""


class BlockArguments(NamedTuple):
    """The block routine's arguments. `MicroKernelArguments` describes those that are only passed on."""

    addresses: IntLike
    offset: IntLike
    rows: IntLike
    segments: IntLike
    length: IntLike
    segment_step: IntLike
    term_step: IntLike
    """Term t of segment s is term `s * segment_step + t * term_step` of the block's weights. Together, the
    block's `segments * length` terms must be consecutive there.
    """
    weights: IntLike
    stride: IntLike
    """The bytes between the weights' columns in the "terms" layout, and otherwise between their terms."""
    panel_stride: IntLike
    columns: IntLike
    sums: IntLike
    sums_stride: IntLike
    accumulate: IntLike
    panel: IntLike
    """The address of a buffer for one float32 panel. 0 selects the matrix-vector routine, which takes only a
    few rows and one segment.
    """
    cursor: IntLike
    tensors: IntLike = 0
    group: IntLike = 0
    """For a scaled weight, the address of its tensors' addresses, and the number of terms in a group."""


@cache
def block_routine(machine: Machine, dtype: str, layout: WeightLayout) -> int:
    """Return the address of the block routine for weights of this dtype and layout.

    Every routine that it may call is compiled now, so that a new size compiles nothing later.
    """
    if paired := dtype == PAIRS:  # A pair is moved about as a float32 is.
        dtype = "float32"
    counts = range(1, machine.vectors + 1)
    tiles = tuple(compile_routine(emit_microkernel, machine, vectors, paired) for vectors in counts)
    gemv = compile_routine(emit_dots if layout == "terms" else emit_scaled_rows, machine, dtype, paired)
    return compile_routine(emit_block, machine, dtype, layout, tiles, gemv)


def emit_block(
    machine: Machine, dtype: str, layout: WeightLayout, tiles: tuple[int, ...], gemv: int
) -> ir.Module:
    """Emit the block routine.

    `tiles` holds the micro-kernel's address for each number of vectors, and `gemv` that of the matrix-vector
    routine.
    """
    f, width = RoutineBuilder(machine, BlockArguments), machine.panel
    args: BlockArguments = f.arguments
    with f.if_then(args.panel.equals(0)):
        stream_rows(f, args, layout, gemv)
        f.ret_void()
    with f.for_range(0, args.columns, width) as first:
        columns = (args.columns - first).at_most(width)
        panel = args.weights + first // width * args.panel_stride
        if (dtype, layout) != ("float32", "packed"):
            pack = transpose_panel if layout == "terms" else copy_panel
            filled = columns.at_least(width) if layout == "packed" else columns
            pack(f, dtype, panel, args.stride, args.segments * args.length, filled, args.panel)
            panel = args.panel
        routine = f.imported(tiles[0])
        for vectors, address in enumerate(tiles[1:], 1):
            routine = f.choose(columns > vectors * f.lanes, f.imported(address), routine)
        strides = args.segment_step * (4 * width), args.term_step * (4 * width)
        sums = args.sums + first * 4, args.sums_stride, args.accumulate
        f.invoke(routine, MicroKernelArguments(*args[:5], panel, *strides, *sums, args.cursor))
    return f.finish()


def stream_rows(f: RoutineBuilder, args: BlockArguments, layout: WeightLayout, gemv: int) -> None:
    """Emit the path for a few rows: run the matrix-vector routine from zero, and then update the sums."""
    own, panel = f.stack(4 * FEW_ROWS * MOST_COLUMNS), f.machine.panel
    with f.for_range(0, args.columns, MOST_COLUMNS) as first:
        columns = (args.columns - first).at_most(MOST_COLUMNS)
        padded = columns.ceil_div(panel) * panel
        with f.for_range(0, args.rows) as row:
            f.clear(own + row * (4 * MOST_COLUMNS), padded * 4)
        weights = args.weights + first // panel * args.panel_stride, args.stride, args.panel_stride
        results = padded if layout == "packed" else columns, own
        f.invoke(
            f.imported(gemv),
            GemvArguments(*args[:3], args.length, *weights, *results, args.tensors, args.group),
        )
        with f.for_range(0, args.rows) as row, f.for_range(0, padded * 4, 4 * f.lanes) as offset:
            address = args.sums + row * args.sums_stride + first * 4 + offset
            total = f.load_at(own + row * (4 * MOST_COLUMNS) + offset, f.lanes)
            f.store_at(
                f.select(args.accumulate > 0, f.fadd(f.load_at(address, f.lanes), total), total), address
            )
