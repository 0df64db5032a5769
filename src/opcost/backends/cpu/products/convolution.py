"""Plan a convolution as a job for the depthwise, Winograd or GEMM kernel.

The GEMM kernel takes a convolution as a matrix product whose rows are the output pixels.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch

from opcost.backends.cpu.job import Job, Place
from opcost.backends.cpu.launch import kernel_job
from opcost.backends.cpu.products import machine as machines
from opcost.backends.cpu.products.blocking import (
    MEMORY_ROWS,
    NARROW_SIDE,
    PlannedGroup,
    PlannedWeight,
    ReductionShape,
    gemm_table,
    packed_weight,
    plain_weight,
    weight_layout,
)
from opcost.backends.cpu.products.depthwise import (
    NO_MEANS,
    Means,
    depthwise_table,
    has_narrow_groups,
    pack_turns,
)
from opcost.backends.cpu.products.epilogue import epilogue_table, estimate_cycles
from opcost.backends.cpu.products.gemm import NO_GATE, Gate, InputWindows
from opcost.backends.cpu.products.job_builder import JobBuilder, byte_offset, pieces
from opcost.backends.cpu.products.machine import Machine
from opcost.backends.cpu.products.operands import BoundEpilogue, ConvolutionShape, HeightWidth, StridedOperand
from opcost.backends.cpu.products.panels import pack_panels
from opcost.backends.cpu.products.winograd import patches, winograd_table
from opcost.backends.cpu.products.winograd_weights import (
    CHANNELS,
    POSITIONS,
    TAPS,
    transform_table,
    transform_weight,
)
from opcost.compiler.graph import Node, cast, scalar
from opcost.compiler.layout import ceil_div
from opcost.compiler.program import Program, dense_spec

FEW_CHANNELS = 16  # with fewer input channels, each whole row of the filter is one segment of the sum
INTERLEAVED_TAPS = 25  # with more taps, even a few channels of each would overflow the panel buffer
WINOGRAD_CHANNELS = 32  # with fewer channels, Winograd's transforms cost as much as they save
TRANSFORM_ROWS = 16  # transforming a weight takes as long as multiplying it by this many patches
X, WEIGHT, FIRST_EPILOGUE_TENSOR = range(3)


def pack_convolution_weight(weight: torch.Tensor, groups: int, *, unit_steps: bool = True) -> torch.Tensor:
    """Return a packed copy of an (o, i, kh, kw) weight, in its dtype, for `packed=True` on this machine.

    A float32 3 x 3 weight is followed by its Winograd transform, which is 16/9 of its size. To save that
    memory, pass `unit_steps=False` for a weight that is only ever used with a stride or a dilation.
    """
    columns, channels, height, width = weight.shape
    if has_narrow_groups(machines.current(), channels * groups, columns, groups):
        return pack_turns(weight)
    panel = machines.current().panel
    direct = pack_panels(weight.permute(0, 2, 3, 1).reshape(groups, columns // groups, -1).mT, panel)
    suitable = weight.dtype == torch.float32 and _suits_winograd(channels, columns, groups, (height, width))
    if suitable and unit_steps:
        return torch.cat([direct.flatten(), transform_weight(weight, panel).flatten()])
    return direct


def packed_elements(shape: ConvolutionShape, dtype: str) -> int:
    """Return the size of the weight that `pack_convolution_weight` gives for unit steps."""
    channels, columns = shape.in_channels // shape.groups, shape.out_channels // shape.groups
    taps, panel = math.prod(shape.kernel), machines.current().panel
    if has_narrow_groups(machines.current(), *shape[1:4]):
        return taps * channels * shape.out_channels
    if dtype == "float32" and _suits_winograd(channels, columns, shape.groups, shape.kernel):
        taps += POSITIONS
    return shape.groups * ceil_div(columns, panel) * panel * channels * taps


def _suits_winograd(channels: int, columns: int, groups: int, kernel: HeightWidth) -> bool:
    """Whether the Winograd kernel can take a weight of this shape, and it has enough channels to gain."""
    wide = min(channels, columns) >= WINOGRAD_CHANNELS and channels % CHANNELS == 0
    return wide and groups == 1 and tuple(kernel) == (3, 3)


def convolution_job(
    shape: ConvolutionShape,
    x: StridedOperand,
    weight: StridedOperand,
    packed: bool,
    bound_epilogue: BoundEpilogue,
    gate: StridedOperand | None = None,
    averaged: int | None = None,
) -> Job:
    """Return a job that convolves `x` with the weight and runs the epilogue.

    The job's operands are `x`, the weight, the epilogue's tensor inputs and its outputs, and then any gate or
    means. Any strides work, and channels-last ones are fastest.

    Args:
        shape: The convolution's sizes.
        x: The input, with strides along (n, c, h, w).
        weight: The weight, with strides along (o, i, kh, kw).
        packed: Whether the weight comes from `pack_convolution_weight`.
        bound_epilogue: The epilogue, with strides along (n, c, h, w).
        gate: Float32 factors along (n, c), adjacent along c, by which `x` is multiplied first. The shape must
            be one that `takes_gate`.
        averaged: The index among the epilogue's tensors of a dense, channels-last float32 output. The job
            then also gives its mean for each image and channel. The shape must be one that `takes_means`.
    """
    machine = machines.current()
    extra = 0 if gate is None and averaged is None else 1
    builder = JobBuilder(machine, FIRST_EPILOGUE_TENSOR + len(bound_epilogue.strides) + extra)
    if has_narrow_groups(machine, *shape[1:4]):
        _add_depthwise(builder, shape, x, weight, packed, bound_epilogue, averaged)
        return builder.job()

    gating = Gate(builder.operands - 1, gate.byte_strides[0]) if gate else NO_GATE
    pixel_bytes = 0 if _is_readable(shape, x) else 4 * shape.in_channels * math.prod(shape.stride)
    for images, lines, pixels in pieces((shape.batch, *shape.out_size), pixel_bytes):
        down, across = _input_range(shape, 0, lines), _input_range(shape, 1, pixels)
        first = images.start, 0, lines.start, pixels.start
        if any(first):
            offsets = [byte_offset(x, (images.start, 0, down.start, across.start)), 0]
            offsets += [byte_offset(tensor, first) for tensor in bound_epilogue.operands]
            if gate:
                offsets.append(byte_offset(gate, (images.start,)))
            builder.start_piece(offsets)
        _add_piece(
            builder, shape, _Piece(len(images), down, across), x, weight, packed, bound_epilogue, gating
        )
    return builder.job()


def takes_gate(shape: ConvolutionShape) -> bool:
    """Return whether a convolution is a plain pointwise one, which can apply a gate to its input."""
    is_pointwise = shape.kernel == (1, 1) and shape.padding == (0, 0)
    return is_pointwise and shape.groups == 1 and shape.in_channels != 1


def takes_means(shape: ConvolutionShape) -> bool:
    """Return whether a convolution runs in the depthwise kernel, which can average its result."""
    return has_narrow_groups(machines.current(), *shape[1:4])


def _add_depthwise(
    builder: JobBuilder,
    shape: ConvolutionShape,
    x: StridedOperand,
    weight: StridedOperand,
    packed: bool,
    bound_epilogue: BoundEpilogue,
    averaged: int | None,
) -> None:
    """Add the depthwise kernel's call to a job, and if need be one that adds up the means' parts."""
    machine, tensors = builder.machine, list(range(builder.operands))
    means = NO_MEANS if averaged is None else Means(FIRST_EPILOGUE_TENSOR + averaged, tensors[-1])
    cycles = estimate_cycles(bound_epilogue.epilogue)
    table, parts = depthwise_table(machine, shape, x, weight, packed, cycles, means)
    table += convolution_epilogue(machine, shape, bound_epilogue, (shape.batch, *shape.out_size))
    if averaged is None or parts == 1:
        builder.call(table, tensors)
        return
    sizes = shape.batch, shape.out_channels, parts
    tensors[means.parts] = builder.reserve(4 * math.prod(sizes))
    builder.call(table, tensors)
    program = _mean_of_parts()
    adding = kernel_job(program, sizes, [1 / math.prod(shape.out_size)], [program.inputs[0].strides(sizes)])
    builder.include(adding, [Place(tensors[means.parts]), Place(means.parts)])


@cache
def _mean_of_parts() -> Program:
    """Return the program that scales the sum of the parts. Its axes are image, channel and part."""
    parts, row = dense_spec("float32", (0, 2, 1)), frozenset([2])
    total = Node("sum", (cast(parts.leaf(0), "f64"),), "f64", row)
    return Program((parts,), (dense_spec("float32", (0, 1)),), (cast(total * scalar(0), "f32"),), row)


class _InputRange(NamedTuple):
    """The part of the input that `outputs` neighbouring outputs read, along the height or the width."""

    outputs: int
    start: int
    size: int
    padding: int
    """The padding that comes before `start`."""


class _Piece(NamedTuple):
    """A part of a convolution's result that one kernel call computes."""

    images: int
    down: _InputRange
    across: _InputRange


def _input_range(shape: ConvolutionShape, axis: int, outputs: range) -> _InputRange:
    first = outputs.start * shape.stride[axis] - shape.padding[axis]
    end = (
        first + (len(outputs) - 1) * shape.stride[axis] + (shape.kernel[axis] - 1) * shape.dilation[axis] + 1
    )
    start = max(first, 0)
    end = shape.size[axis] if outputs.stop == shape.out_size[axis] else min(end, shape.size[axis])
    return _InputRange(len(outputs), start, max(end - start, 0), start - first)


def convolution_epilogue(
    machine: Machine, shape: ConvolutionShape, bound_epilogue: BoundEpilogue, rows: Sequence[int]
) -> list[int]:
    """Return the epilogue's table, for a result with this many images, lines and pixels."""
    columns = shape.out_channels // shape.groups
    strides = [(c * columns, n, h, w, c) for n, c, h, w in bound_epilogue.strides]
    return epilogue_table(machine, bound_epilogue, strides, rows, FIRST_EPILOGUE_TENSOR)


def _add_piece(
    builder: JobBuilder,
    shape: ConvolutionShape,
    piece: _Piece,
    x: StridedOperand,
    weight: StridedOperand,
    packed: bool,
    bound_epilogue: BoundEpilogue,
    gate: Gate,
) -> None:
    """Add the calls for one piece to a job: the direct sum, or Winograd's method with that as its retry."""
    machine, tensors = builder.machine, list(range(builder.operands))
    columns = shape.out_channels // shape.groups
    rows = piece.images, piece.down.outputs, piece.across.outputs
    epilogue = convolution_epilogue(machine, shape, bound_epilogue, rows)
    tensors[X], windows, terms = _activations(builder, shape, piece, x)
    if packed:
        count = terms.segments * terms.length
        plan = packed_weight(machine, WEIGHT, weight.dtype, count, ceil_div(columns, machine.panel))
    else:
        tensors[WEIGHT], plan, terms = _weights(builder, shape, weight, terms)
    groups = [PlannedGroup(columns, [plan], epilogue, estimate_cycles(bound_epilogue.epilogue))]
    direct = gemm_table(machine, shape.groups, math.prod(rows), terms, windows, groups, gate)
    winograd = None
    unit_steps = {*shape.stride, *shape.dilation} == {1}
    if unit_steps and _suits_winograd(shape.in_channels, columns, shape.groups, shape.kernel):
        dtype = weight.dtype if tensors[WEIGHT] == WEIGHT else "float32"
        winograd = _winograd(builder, shape, rows, tensors[WEIGHT], dtype, plan, terms)
    if winograd:
        table, transformed = winograd
        builder.call(
            [*table, *windows, *epilogue], [tensors[X], transformed, *tensors[FIRST_EPILOGUE_TENSOR:]]
        )
    builder.call(direct, tensors, is_retry=bool(winograd))


def _winograd(
    builder: JobBuilder,
    shape: ConvolutionShape,
    rows: tuple[int, int, int],
    index: int,
    dtype: str,
    weight: PlannedWeight,
    terms: ReductionShape,
) -> tuple[list[int], int] | None:
    """Return the start of the Winograd kernel's table and its weights' index, or None if it would be slower.

    If the weight, which is tensor `index`, isn't transformed yet, a call that transforms it is added to the
    job. The kernels are compiled even if they aren't used, so that a new image size compiles nothing.
    """
    machine, channels, columns = builder.machine, shape.in_channels, shape.out_channels
    count = rows[0] * patches(rows[1:])
    ready = weight.layout == "packed" and dtype == "float32"
    tap_bytes = 4 * channels * ceil_div(columns, machine.panel) * machine.panel
    table = winograd_table(machine, count, channels, columns, TAPS * tap_bytes if ready else 0)
    transform = (
        None if ready else transform_table(machine, dtype, weight, channels, columns, terms.interleaved)
    )
    # The cost is in multiplications for each pair of an input and an output channel.
    cost = POSITIONS * (max(count, MEMORY_ROWS) + (0 if ready else TRANSFORM_ROWS))
    if cost > 0.8 * TAPS * math.prod(rows):
        return None
    if transform:
        source, index = index, builder.reserve(POSITIONS * tap_bytes)
        builder.call(transform, (source, index))
    return table, index


def _reads_lines(shape: ConvolutionShape) -> bool:
    """Return whether each whole row of the filter is one segment of the sum."""
    is_narrow = shape.groups == 1 and shape.in_channels < FEW_CHANNELS
    return is_narrow and shape.kernel[1] > 1 and shape.dilation[1] == 1 and shape.extra[1] <= 0


def _is_readable(shape: ConvolutionShape, x: StridedOperand) -> bool:
    """Return whether the kernel can read the activations in place."""
    _, channel, _, pixel = x.strides
    if _reads_lines(shape) and (pixel != shape.in_channels or shape.padding[1]):
        return False
    return x.dtype == "float32" and (channel == 1 or shape.in_channels == 1)


def _activations(
    builder: JobBuilder, shape: ConvolutionShape, piece: _Piece, x: StridedOperand
) -> tuple[int, InputWindows, ReductionShape]:
    """Return the index of the tensor that holds the activations, their windows and the shape of the sum.

    If the kernel can't read `x` in place, a channels-last float32 copy of what it reads joins the job.
    """
    image, channel, y, pixel = x.strides
    index, source = X, StridedOperand(x.dtype, (image, y, pixel, channel))
    (images, down, across), kernel, channels = piece, shape.kernel, shape.in_channels
    size, padding = (down.size, across.size), (down.padding, across.padding)
    if not _is_readable(shape, x):
        # The copy has the whole padding on both sides, of which a piece may have to skip some.
        margin = shape.padding[1]
        index, source = builder.repack(X, source, (images, *size, channels), (0, margin))
        size, padding = (size[0], size[1] + 2 * margin), (padding[0], padding[1] - margin)
    length = channels // shape.groups
    strides = 4 * length, *source.byte_strides[:3]
    if _reads_lines(shape):
        kernel, length = (kernel[0], 1), kernel[1] * channels
    overpadded = any(pad >= taps for pad, taps in zip(shape.padding, shape.kernel, strict=True))
    short = shape.groups > 1 or shape.out_channels < NARROW_SIDE or overpadded
    words = *strides, *size, down.outputs, across.outputs, *kernel, *shape.stride, *padding, *shape.dilation
    return (
        index,
        InputWindows(*words),
        ReductionShape(kernel[0] * kernel[1], length, short=short, by_segment=shape.by_tap),
    )


def _weights(
    builder: JobBuilder, shape: ConvolutionShape, weight: StridedOperand, terms: ReductionShape
) -> tuple[int, PlannedWeight, ReductionShape]:
    """Plan an unpacked weight, and return its tensor's index, its plan and the shape of the sum.

    A contiguous or channels-last weight is usually read in place. Any other is first copied to scratch
    memory.
    """
    (height, width), channels = shape.kernel, shape.in_channels // shape.groups
    column, channel, y, x = weight.strides
    index, taps, columns = WEIGHT, height * width, shape.out_channels // shape.groups

    def dense(*expected: int) -> bool:
        found = zip((channels, height, width), (channel, y, x), expected, strict=True)
        return column > 1 and all(size == 1 or stride == step for size, stride, step in found)

    if taps == 1 and weight_layout(StridedOperand(weight.dtype, (0, channel, column))):
        weight = StridedOperand(weight.dtype, (columns * column, channel, column))
    elif dense(1, width * channels, channels):
        weight = StridedOperand(weight.dtype, (columns * column, 1, column))
    elif dense(taps, width, 1) and terms.segments == taps <= INTERLEAVED_TAPS and not terms.short:
        weight = StridedOperand(weight.dtype, (columns * column, 1, column))
        terms = terms._replace(interleaved=True)
    else:
        source = StridedOperand(weight.dtype, (column, y, x, channel))
        index, _ = builder.repack(WEIGHT, source, (shape.out_channels, height, width, channels))
        weight = StridedOperand("float32", (columns * taps * channels, 1, taps * channels))
    return index, plain_weight(builder.machine, WEIGHT, weight), terms
