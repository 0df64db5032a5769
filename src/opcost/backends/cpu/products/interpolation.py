"""The kernel for nearest and bilinear interpolation of images.

The planner lists, for each output line and column, the two inputs that it lies between. It computes them in
float32, as torch does, so that the nearest one is the same.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from opcost.backends.cpu.builder import F32, I32, SCALAR, IRValue, constant, size_of
from opcost.backends.cpu.integers import Int, IntLike
from opcost.backends.cpu.job import Job
from opcost.backends.cpu.memory import Span, Stream
from opcost.backends.cpu.primitives import STORAGE
from opcost.backends.cpu.products import machine as machines
from opcost.backends.cpu.products.job_builder import JobBuilder
from opcost.backends.cpu.products.machine import Machine
from opcost.backends.cpu.products.operands import HeightWidth, StridedOperand
from opcost.backends.cpu.products.routine import JobKernelBuilder, compile_routine, table_head
from opcost.compiler.layout import ceil_div


class _InterpolationPlan(NamedTuple):
    """The start of the table, with strides in bytes. A `_Source` follows for each line, then each column."""

    planes: IntLike
    """The number of channels that make blocks of their own, or 1 if the lanes run along the channels."""
    channels: IntLike
    height: IntLike
    width: IntLike
    image_stride: IntLike
    channel_stride: IntLike
    out_image_stride: IntLike
    out_channel_stride: IntLike
    out_line_stride: IntLike
    out_pixel_stride: IntLike


class _Source(NamedTuple):
    """The offsets in bytes of two neighbouring inputs, and the bits of the second one's float32 weight."""

    first: IntLike
    second: IntLike
    weight: IntLike


def interpolation_job(
    shape: Sequence[int],
    out_size: HeightWidth,
    scales: Sequence[float | None],
    align_corners: bool | None,
    x: StridedOperand,
    out: StridedOperand,
) -> Job:
    """Return a job that resizes images of this (n, c, h, w) shape. Its operands are `x` and `out`.

    The mode is nearest if `align_corners` is None, and otherwise bilinear. `scales` are torch's factors.
    """
    machine, (images, channels, *size) = machines.current(), shape
    is_linear, has_lanes = align_corners is not None, x.strides[1] == out.strides[1] == 1 and channels > 1
    planes = 1 if has_lanes else channels
    steps = out_size[1] * (ceil_div(channels, machine.lanes) if has_lanes else 1)
    kernel = compile_routine(emit_interpolation, machine, x.dtype, is_linear, has_lanes)
    table = table_head(kernel, images * planes * out_size[0], steps * (5 if is_linear else 2))
    table += _InterpolationPlan(planes, channels, *out_size, *x.byte_strides[:2], *out.byte_strides)
    for axis in zip(size, out_size, scales, x.byte_strides[2:], strict=True):
        table += _sources(*axis, align_corners)
    builder = JobBuilder(machine, 2)
    builder.call(table, (0, 1))
    return builder.job()


def _sources(
    size: int, out_size: int, scale: float | None, stride: int, align_corners: bool | None
) -> list[int]:
    """Return the words of the `_Source` of each output along one axis."""
    outputs = np.arange(out_size, dtype=np.float32)
    step = np.float32(1 / scale) if scale else np.float32(size) / np.float32(out_size)
    if size == out_size:
        positions = outputs
    elif align_corners is None:
        positions = outputs * step
    elif align_corners:
        positions = outputs * (np.float32(size - 1) / np.float32(max(out_size - 1, 1)))
    else:
        positions = np.maximum((outputs + 0.5).astype(np.float64) * step - 0.5, 0).astype(np.float32)
    first = np.minimum(positions.astype(np.int64), size - 1)
    second = first if size == out_size else np.minimum(first + 1, size - 1)
    weights = np.clip(positions - first, 0, 1).astype(np.float32).view(np.int32)
    words: list[int] = np.stack([first * stride, second * stride, weights], 1).ravel().tolist()
    return words


def emit_interpolation(machine: Machine, dtype: str, is_linear: bool, has_lanes: bool) -> ir.Module:
    """Emit the kernel. A block is one output line: of all channels if it `has_lanes`, and else of one."""
    f, element = JobKernelBuilder(machine), STORAGE[dtype]
    plan, sources = f.read_record(_InterpolationPlan, f.table), f.table + size_of(_InterpolationPlan)

    def between(first: IRValue, second: IRValue, source: _Source, width: int) -> IRValue:
        weight = f.bitcast(f.trunc(source.weight, I32), F32)
        weights = [f.fsub(constant(F32, 1), weight), weight]
        rest, weight = (f.splat(value, width) if width else value for value in weights)
        return f.multiply_add(first, rest, f.fmul(second, weight))

    with f.for_range(f.begin, f.end) as block:
        y, plane = block % plan.height, block // plan.height
        image, channel = plane // plan.planes, plane % plan.planes
        start = f.tensor(0) + image * plan.image_stride + channel * plan.channel_stride
        line = f.tensor(1) + image * plan.out_image_stride + channel * plan.out_channel_stride
        line += y * plan.out_line_stride
        down = f.read_record(_Source, sources + y * size_of(_Source))
        with f.for_range(0, plan.width) as x:
            across = f.read_record(_Source, sources + (plan.height + x) * size_of(_Source))

            def resample(span: Span) -> None:
                def load(offset: Int) -> IRValue:
                    return f.memory.load(Stream((start + offset).pointer, element), span)

                def along(offset: Int) -> IRValue:
                    first, second = (f.primitives.decode(load(offset + at), dtype) for at in across[:2])
                    return between(first, second, across, span.width)

                if is_linear:
                    value = between(along(down.first), along(down.second), down, span.width)
                    value = f.primitives.encode(value, dtype)
                else:
                    value = load(down.first + across.first)
                f.memory.store(value, Stream((line + x * plan.out_pixel_stride).pointer, element), span)

            if has_lanes:
                f.memory.for_spans(plan.channels, 2, resample)
            else:
                resample(Span(Int(f, 0), SCALAR))
    return f.finish()
