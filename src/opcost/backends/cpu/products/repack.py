"""The kernel that copies an operand which can't be read in place to contiguous float32 scratch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir

from opcost.backends.cpu.builder import SCALAR
from opcost.backends.cpu.integers import Int, IntLike
from opcost.backends.cpu.products.machine import Machine
from opcost.backends.cpu.products.operands import ITEMSIZE, HeightWidth, StridedOperand
from opcost.backends.cpu.products.panels import transpose_panel
from opcost.backends.cpu.products.routine import JobKernelBuilder, RoutineBuilder, compile_routine, table_head
from opcost.compiler.layout import ceil_div

BLOCK_PIXELS = 64  # the most pixels in a block, all from one line


class _RepackPlan(NamedTuple):
    """The repack kernel's table: the source as (image, height, width, channel), with strides in bytes."""

    height: IntLike
    width: IntLike
    channels: IntLike
    image_stride: IntLike
    height_stride: IntLike
    width_stride: IntLike
    channel_stride: IntLike
    pad_height: IntLike
    pad_width: IntLike


def repack_table(
    machine: Machine, source: StridedOperand, sizes: Sequence[int], padding: HeightWidth
) -> list[int]:
    """Return the table for a copy of four dimensions, with `padding` zeros around the middle two."""
    images, channels = sizes[0], sizes[3]
    height, width = sizes[1] + 2 * padding[0], sizes[2] + 2 * padding[1]
    kernel, pieces = compile_routine(emit_repack, machine, source.dtype), ceil_div(width, BLOCK_PIXELS)
    cycles = width * channels / pieces / (4 if source.strides[3] == 1 else 1)
    plan = _RepackPlan(sizes[1], sizes[2], channels, *source.byte_strides, *padding)  # type: ignore[call-arg]
    return [*table_head(kernel, images * height * pieces, cycles), *plan]


def emit_repack(machine: Machine, dtype: str) -> ir.Module:
    """Emit the repack kernel for a source of this dtype. Its tensors are the source and the copy."""
    f = JobKernelBuilder(machine)
    plan = f.read_record(_RepackPlan, f.table)
    height, width = plan.height + plan.pad_height * 2, plan.width + plan.pad_width * 2
    pieces, pixel = width.ceil_div(BLOCK_PIXELS), plan.channels * 4
    with f.for_range(f.begin, f.end) as block:
        line, first = block // pieces, block % pieces * BLOCK_PIXELS
        end, y = (first + BLOCK_PIXELS).at_most(width), line % height - plan.pad_height
        start = first.at_least(plan.pad_width)
        count = f.choose(y.within(plan.height), end.at_most(plan.width + plan.pad_width) - start, 0)
        copy = f.tensor(1) + line * width * pixel
        with f.if_then(count < end - first):
            f.clear(copy + first * pixel, (end - first) * pixel)
        source = f.tensor(0) + line // height * plan.image_stride + y * plan.height_stride
        source += (start - plan.pad_width) * plan.width_stride
        strides, copy = (plan.width_stride, plan.channel_stride), copy + start * pixel
        # Where the pixels are adjacent, whole vectors of channels are transposed in registers.
        bulk = f.choose(plan.width_stride.equals(ITEMSIZE[dtype]), plan.channels & -f.lanes, 0)
        transpose_panel(f, dtype, source, plan.channel_stride, count, bulk, copy, pixel)
        source += bulk * plan.channel_stride
        widen_rows(f, dtype, source, strides, count, plan.channels - bulk, copy + bulk * 4, pixel)
    return f.finish()


def widen_rows(
    f: RoutineBuilder,
    dtype: str,
    source: Int,
    strides: Sequence[Int],
    rows: IntLike,
    columns: Int,
    copy: Int,
    step: IntLike,
) -> None:
    """Emit a copy of a matrix at `source` to float32 rows at `copy`, which are `step` bytes apart.

    `strides` are the source's along rows and columns, in bytes.
    """
    size = ITEMSIZE[dtype]
    with f.if_else(strides[1].equals(size)) as (adjacent, apart):
        with adjacent, f.for_range(0, rows) as row:
            start, address = (source + row * strides[0]).pointer, (copy + row * step).pointer
            for column, width in f.strip_mine(columns, [4 * f.lanes, f.lanes, f.lanes // 2, SCALAR]):
                f.store_at(f.load_floats(start, width, dtype, column * size), address, column * 4)
        with apart, f.for_range(0, columns) as column:
            start, address = (source + column * strides[1]).pointer, (copy + column * 4).pointer
            for first, count in f.strip_mine(rows, [4, 1]):
                for row in (first + at for at in range(count)):
                    f.store_at(f.load_floats(start, SCALAR, dtype, row * strides[0]), address, row * step)
