"""Plan a convolution as a job for the depthwise, Winograd or GEMM kernel.

The GEMM kernel takes a convolution as a matrix product whose rows are the output pixels.
"""

from __future__ import annotations

import torch

from opcost.backends.cpu.job import Job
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
from opcost.backends.cpu.products.depthwise import depthwise_table
from opcost.backends.cpu.products.epilogue import epilogue_table, estimate_cycles
from opcost.backends.cpu.products.gemm import InputWindows
from opcost.backends.cpu.products.job_builder import JobBuilder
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
from opcost.compiler.layout import ceil_div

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
    if _is_depthwise(channels * groups, columns, groups):
        return weight.detach()[:, 0].permute(1, 2, 0).clone(memory_format=torch.contiguous_format)
    panel = machines.current().panel
    direct = pack_panels(weight.permute(0, 2, 3, 1).reshape(groups, columns // groups, -1).mT, panel)
    suitable = weight.dtype == torch.float32 and _suits_winograd(channels, columns, groups, (height, width))
    if suitable and unit_steps:
        return torch.cat([direct.flatten(), transform_weight(weight, panel).flatten()])
    return direct


def _is_depthwise(in_channels: int, out_channels: int, groups: int) -> bool:
    return in_channels == out_channels == groups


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
) -> Job:
    """Return a job that convolves `x` with the weight and runs the epilogue.

    The strides of `x` and of the result run along (n, c, h, w), and the weight's along (o, i, kh, kw). Any
    strides work, and channels-last ones are fastest. `packed` says that the weight comes from
    `pack_convolution_weight`. The job's operands are `x`, the weight, the epilogue's tensor inputs and its
    outputs.
    """
    machine = machines.current()
    builder = JobBuilder(machine, FIRST_EPILOGUE_TENSOR + len(bound_epilogue.strides))
    tensors, (out_height, out_width) = list(range(builder.operands)), shape.out_size
    columns = shape.out_channels // shape.groups
    strides = [(c * columns, n, h, w, c) for n, c, h, w in bound_epilogue.strides]
    epilogue = epilogue_table(
        machine, bound_epilogue, strides, (shape.batch, out_height, out_width), FIRST_EPILOGUE_TENSOR
    )
    if _is_depthwise(shape.in_channels, shape.out_channels, shape.groups):
        if packed:
            weight = StridedOperand(weight.dtype, (1, 0, shape.kernel[1] * shape.groups, shape.groups))
        builder.call(
            depthwise_table(machine, shape, x, weight, estimate_cycles(bound_epilogue.epilogue)) + epilogue,
            tensors,
        )
        return builder.job()

    tensors[X], windows, terms = _activations(builder, shape, x)
    if packed:
        count = terms.segments * terms.length
        plan = packed_weight(machine, WEIGHT, weight.dtype, count, ceil_div(columns, machine.panel))
    else:
        tensors[WEIGHT], plan, terms = _weights(builder, shape, weight, terms)
    groups = [PlannedGroup(columns, [plan], epilogue, estimate_cycles(bound_epilogue.epilogue))]
    # The direct and Winograd methods are both compiled now, so that a new image size compiles nothing.
    table = gemm_table(machine, shape.groups, shape.batch * out_height * out_width, terms, windows, groups)
    unit_steps = {*shape.stride, *shape.dilation} == {1}
    if unit_steps and _suits_winograd(shape.in_channels, columns, shape.groups, shape.kernel):
        dtype = weight.dtype if tensors[WEIGHT] == WEIGHT else "float32"
        if start := _winograd(builder, shape, tensors, dtype, plan, terms):
            table = [*start, *windows, *epilogue]
    builder.call(table, tensors)
    return builder.job()


def _winograd(
    builder: JobBuilder,
    shape: ConvolutionShape,
    tensors: list[int],
    dtype: str,
    weight: PlannedWeight,
    terms: ReductionShape,
) -> list[int] | None:
    """Return the start of the Winograd kernel's table, or None if the direct method would be faster.

    If the weight isn't transformed yet, a call that transforms it is added to the job, and `tensors[WEIGHT]`
    is changed to that call's result.
    """
    machine, channels, columns = builder.machine, shape.in_channels, shape.out_channels
    count, (height, width) = patches(shape.out_size), shape.out_size
    ready = weight.layout == "packed" and dtype == "float32"
    tap_bytes = 4 * channels * ceil_div(columns, machine.panel) * machine.panel
    table = winograd_table(machine, shape.batch * count, channels, columns, TAPS * tap_bytes * ready)
    transform = (
        None if ready else transform_table(machine, dtype, weight, channels, columns, terms.interleaved)
    )
    # The cost is in multiplications for each pair of an input and an output channel.
    cost = POSITIONS * (max(shape.batch * count, MEMORY_ROWS) + (0 if ready else TRANSFORM_ROWS))
    if cost > 0.8 * TAPS * shape.batch * height * width:
        return None
    if transform:
        source, tensors[WEIGHT] = tensors[WEIGHT], builder.reserve(POSITIONS * tap_bytes)
        builder.call(transform, (source, tensors[WEIGHT]))
    return table


def _activations(
    builder: JobBuilder, shape: ConvolutionShape, x: StridedOperand
) -> tuple[int, InputWindows, ReductionShape]:
    """Return the index of the tensor that holds the activations, their windows and the shape of the sum.

    If the kernel can't read `x` in place, a channels-last float32 copy of it is added to the job.
    """
    image, channel, y, pixel = x.strides
    index, x = X, StridedOperand(x.dtype, (image, y, pixel, channel))
    size, kernel, padding, channels = shape.size, shape.kernel, shape.padding, shape.in_channels
    by_line = shape.groups == 1 and channels < FEW_CHANNELS and kernel[1] > 1 and shape.dilation[1] == 1
    readable = x.dtype == "float32" and (channel == 1 or channels == 1)
    if not readable or (by_line and (pixel != channels or padding[1])):
        index, x = builder.repack(X, x, (shape.batch, *size, channels), (0, padding[1]))
        size, padding = (size[0], size[1] + 2 * padding[1]), (padding[0], 0)
    length = channels // shape.groups
    strides = 4 * length, *x.byte_strides[:3]
    if by_line:
        kernel, length = (kernel[0], 1), kernel[1] * channels
    overpadded = any(pad >= taps for pad, taps in zip(shape.padding, shape.kernel, strict=True))
    short = shape.groups > 1 or shape.out_channels < NARROW_SIDE or overpadded
    words = *strides, *size, *shape.out_size, *kernel, *shape.stride, *padding, *shape.dilation
    return index, InputWindows(*words), ReductionShape(kernel[0] * kernel[1], length, short=short)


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
