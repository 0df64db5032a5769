"""The kernel for max and average pooling, whose vector lanes run along the channels."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from llvmlite import ir

from opcost.backends.cpu.builder import F32, IRValue, constant, size_of
from opcost.backends.cpu.integers import Int, IntLike
from opcost.backends.cpu.job import Job
from opcost.backends.cpu.memory import Access, Span, Stream
from opcost.backends.cpu.primitives import STORAGE
from opcost.backends.cpu.products import machine as machines
from opcost.backends.cpu.products.job_builder import JobBuilder
from opcost.backends.cpu.products.machine import Machine
from opcost.backends.cpu.products.operands import ConvolutionShape, HeightWidth, StridedOperand
from opcost.backends.cpu.products.routine import (
    JobKernelBuilder,
    RoutineBuilder,
    compile_routine,
    table_head,
)
from opcost.compiler.layout import ceil_div

CHANNELS = 256  # the most channels in a block, which covers one line of the output
PoolKind = Literal["max", "avg"]


class _PoolAxis(NamedTuple):
    """The sizes along the height or the width. `step` is the pooling's stride; strides are in bytes."""

    size: IntLike
    out_size: IntLike
    kernel: IntLike
    step: IntLike
    padding: IntLike
    dilation: IntLike
    stride: IntLike
    out_stride: IntLike


class _PoolPlan(NamedTuple):
    """The start of the table, with strides in bytes. A `_PoolAxis` follows for the height, then the width."""

    channels: IntLike
    counts_padding: IntLike
    image_stride: IntLike
    channel_stride: IntLike
    out_image_stride: IntLike
    out_channel_stride: IntLike


class _WindowTaps(NamedTuple):
    """The part of a window that lies inside the input, along one axis."""

    offset: Int
    """The bytes from the axis's start to the first tap inside the input."""
    inside: Int
    """The number of taps inside the input, which are `stride` bytes apart."""
    stride: Int
    padded: Int
    """The number of taps inside the input or its padding, for `count_include_pad`."""


def pool_job(
    kind: PoolKind,
    shape: ConvolutionShape,
    out_size: HeightWidth,
    count_include_pad: bool,
    x: StridedOperand,
    out: StridedOperand,
) -> Job:
    """Return a job that computes torch's 2-D max or average pooling. Its operands are `x` and `out`.

    Both have strides along (n, c, h, w), and are float32, bfloat16 or float16. `out_size` is given apart from
    the shape, as it depends on `ceil_mode`.
    """
    machine, channels = machines.current(), shape.in_channels
    uses = [(m.dtype, "contiguous" if m.strides[1] == 1 else "strided") for m in (x, out)]
    strides, out_strides = x.byte_strides, out.byte_strides
    table = table_head(
        compile_routine(emit_pool, machine, kind, *uses),
        shape.batch * out_size[0] * ceil_div(channels, CHANNELS),
        out_size[1] * ceil_div(min(channels, CHANNELS), machine.lanes) * math.prod(shape.kernel) * 2,
    )
    table += channels, count_include_pad, *strides[:2], *out_strides[:2]
    for axis in zip(shape.size, out_size, *shape[5:9], strides[2:], out_strides[2:], strict=True):
        table += _PoolAxis(*axis)
    builder = JobBuilder(machine, 2)
    builder.call(table, (0, 1))
    return builder.job()


def emit_pool(
    machine: Machine, kind: PoolKind, source: tuple[str, Access], result: tuple[str, Access]
) -> ir.Module:
    """Emit the pooling kernel. `source` and `result` each give a dtype, and how the channels are accessed."""
    f = JobKernelBuilder(machine)
    plan = f.read_record(_PoolPlan, f.table)
    down, across = (
        f.read_record(_PoolAxis, f.table + size_of(_PoolPlan) + at * size_of(_PoolAxis)) for at in (0, 1)
    )
    slices = plan.channels.ceil_div(CHANNELS)
    with f.for_range(f.begin, f.end) as block, f.for_range(0, across.out_size) as out_x:
        first, line = block % slices * CHANNELS, block // slices
        image, out_y = line // down.out_size, line % down.out_size
        rows, columns = _taps(f, down, out_y), _taps(f, across, out_x)
        corner = f.tensor(0) + image * plan.image_stride + first * plan.channel_stride
        address = f.tensor(1) + image * plan.out_image_stride + first * plan.out_channel_stride
        address += out_y * down.out_stride + out_x * across.out_stride
        padded, inside = rows.padded * columns.padded, rows.inside * columns.inside
        divisor = f.sitofp(f.choose(plan.counts_padding > 0, padded, inside.at_least(1)), F32)

        def pool(span: Span) -> None:
            def load(offset: Int) -> IRValue:
                stream = Stream((corner + offset).pointer, STORAGE[source[0]], source[1], plan.channel_stride)
                return f.primitives.decode(f.memory.load(stream, span), source[0])

            value = _reduce(f, kind, rows, columns, span.width, load)
            value = f.fdiv(value, f.splat(divisor, span.width)) if kind == "avg" else value
            stream = Stream(address.pointer, STORAGE[result[0]], result[1], plan.out_channel_stride)
            f.memory.store(f.primitives.encode(value, result[0]), stream, span)

        vectors = 4 if source[1] == result[1] == "contiguous" else 0
        f.memory.for_spans((plan.channels - first).at_most(CHANNELS), vectors, pool)
    return f.finish()


def _taps(f: RoutineBuilder, axis: _PoolAxis, position: Int) -> _WindowTaps:
    """Clip the window of one output position to the input, along one axis."""
    start = position * axis.step - axis.padding
    first = (0 - start).at_least(0).ceil_div(axis.dilation)
    end = (axis.size - start).at_least(0).ceil_div(axis.dilation).at_most(axis.kernel)
    padded = (axis.size + axis.padding - start).at_most(axis.kernel)
    offset = (start + first * axis.dilation) * axis.stride
    return _WindowTaps(offset, (end - first).at_least(0), axis.dilation * axis.stride, padded)


def _reduce(
    f: RoutineBuilder,
    kind: PoolKind,
    rows: _WindowTaps,
    columns: _WindowTaps,
    width: int,
    load: Callable[[Int], IRValue],
) -> IRValue:
    """Emit the maximum or the sum over a window. `load` reads the channels at an offset in bytes."""
    total = f.variable(constant(F32, -math.inf if kind == "max" else 0, width))
    with f.for_range(0, rows.inside) as y, f.for_range(0, columns.inside) as x:
        value = load(rows.offset + columns.offset + y * rows.stride + x * columns.stride)
        f.store(f.primitives.combine("max" if kind == "max" else "sum", f.get(total), value), total)
    return f.get(total)
