"""Multiply rows of activations by one block of weights, in whichever layout and dtype those lie."""

from __future__ import annotations

from functools import cache
from typing import Literal, NamedTuple

from llvmlite import ir

from opcost.backends.cpu.products.gemv import (
    FEW_ROWS,
    MOST_COLUMNS,
    GemvArguments,
    emit_dots,
    emit_scaled_rows,
)
from opcost.backends.cpu.products.integers import IntLike
from opcost.backends.cpu.products.machine import Machine
from opcost.backends.cpu.products.microkernel import MicroKernelArguments, emit_microkernel
from opcost.backends.cpu.products.panels import copy_panel, transpose_panel
from opcost.backends.cpu.products.routine import RoutineBuilder, compile_routine

WeightLayout = Literal["terms", "columns", "packed"]
"""What lies adjacent in a weight: the terms of a sum, its columns, or those of each panel."""


class BlockArguments(NamedTuple):
    """The routine's arguments. See `MicroKernelArguments` for those that it passes on."""

    addresses: IntLike
    offset: IntLike
    rows: IntLike
    segments: IntLike
    length: IntLike
    segment_step: IntLike
    term_step: IntLike
    """The weights' steps, in terms. The block's `segments * length` terms follow each other."""
    weights: IntLike
    stride: IntLike
    """The bytes between columns where terms are adjacent, and otherwise between terms."""
    panel_stride: IntLike
    columns: IntLike
    sums: IntLike
    sums_stride: IntLike
    accumulate: IntLike
    panel: IntLike
    """Room for one float32 panel of the block, or 0 to stream the weights past a few rows of one segment."""
    cursor: IntLike


@cache
def block_routine(machine: Machine, dtype: str, layout: WeightLayout) -> int:
    """Compile all that a product with such weights may call, so that no size compiles anything more."""
    tiles = tuple(
        compile_routine(emit_microkernel, machine, vectors + 1) for vectors in range(machine.vectors)
    )
    gemv = compile_routine(emit_dots if layout == "terms" else emit_scaled_rows, machine, dtype)
    return compile_routine(emit_block, machine, dtype, layout, tiles, gemv)


def emit_block(
    machine: Machine, dtype: str, layout: WeightLayout, tiles: tuple[int, ...], gemv: int
) -> ir.Module:
    """`tiles` holds the micro-kernel's address for each number of vectors."""
    f, width = RoutineBuilder(machine, BlockArguments), machine.panel
    args: BlockArguments = f.arguments
    with f.if_then(args.panel.equals(0)):
        _stream(f, args, layout, gemv)
        f.ret_void()
    with f.for_range(0, args.columns, width) as first:
        columns = (args.columns - first).at_most(width)
        panel = args.weights + first // width * args.panel_stride
        if (dtype, layout) != ("float32", "packed"):
            pack = transpose_panel if layout == "terms" else copy_panel
            filled = columns.at_least(width) if layout == "packed" else columns
            pack(f, dtype, panel, args.stride, args.segments * args.length, filled, args.panel)
            panel = args.panel
        routine: IntLike = tiles[0]
        for vectors, address in enumerate(tiles[1:], 1):
            routine = f.choose(columns > vectors * f.lanes, address, routine)
        strides = args.segment_step * (4 * width), args.term_step * (4 * width)
        sums = args.sums + first * 4, args.sums_stride, args.accumulate
        f.invoke(routine, MicroKernelArguments(*args[:5], panel, *strides, *sums, args.cursor))
    return f.finish()


def _stream(f: RoutineBuilder, args: BlockArguments, layout: WeightLayout, gemv: int) -> None:
    """The block is summed from zero, and then joins the total."""
    own, panel = f.stack(4 * FEW_ROWS * MOST_COLUMNS), f.machine.panel
    with f.for_range(0, args.columns, MOST_COLUMNS) as first:
        columns = (args.columns - first).at_most(MOST_COLUMNS)
        padded = columns.ceil_div(panel) * panel
        with f.for_range(0, args.rows) as row:
            f.clear(own + row * (4 * MOST_COLUMNS), padded * 4)
        weights = args.weights + first // panel * args.panel_stride, args.stride, args.panel_stride
        f.invoke(
            gemv,
            GemvArguments(*args[:3], args.length, *weights, padded if layout == "packed" else columns, own),
        )
        with f.for_range(0, args.rows) as row, f.for_range(0, padded * 4, 4 * f.lanes) as offset:
            address = args.sums + row * args.sums_stride + first * 4 + offset
            total = f.load_at(own + row * (4 * MOST_COLUMNS) + offset, f.lanes)
            f.store_at(
                f.select(args.accumulate > 0, f.fadd(f.load_at(address, f.lanes), total), total), address
            )
