"""Plan a 3-D convolution as a 2-D one, whose images are the output's slices along the depth.

The input is copied so that the depth lies just outside the channels. All that a filter spans along the depth
is then one run of memory, which the 2-D convolution takes as its channels. So Winograd's method applies.
"""

from __future__ import annotations

from array import array
from functools import cache
from typing import NamedTuple

import torch

from opcost.backends.cpu.job import MOST_SCRATCH_BYTES, Job, KernelCall, Place
from opcost.backends.cpu.products import machine as machines
from opcost.backends.cpu.products.convolution import convolution_job, pack_convolution_weight
from opcost.backends.cpu.products.job_builder import JobBuilder, byte_offset
from opcost.backends.cpu.products.operands import BoundEpilogue, ConvolutionShape, StridedOperand
from opcost.backends.cpu.products.repack import repack_table


class DepthWindow(NamedTuple):
    """A convolution's sizes along the depth. `size` is the input's."""

    size: int
    kernel: int
    stride: int
    padding: int


def pack_volume_weight(weight: torch.Tensor, unit_steps: bool) -> torch.Tensor:
    """Return a packed copy of an (o, i, kd, kh, kw) weight, as `pack_convolution_weight` does."""
    return pack_convolution_weight(weight.transpose(1, 2).flatten(1, 2), 1, unit_steps=unit_steps)


def volume_convolution_job(
    shape: ConvolutionShape,
    depth: DepthWindow,
    x: StridedOperand,
    weight: StridedOperand,
    packed: bool,
    bound_epilogue: BoundEpilogue,
) -> Job:
    """Return a job like `convolution_job`'s for tensors of five dimensions, the third being the depth.

    There must be one group, the depth's padding must be under its kernel size, and one stride must step
    through the weight's height and width.
    """
    builder = JobBuilder(machines.current(), 2 + len(bound_epilogue.strides))
    channels, (height, width), weight_place = shape.in_channels, shape.size, Place(1)
    plane = shape._replace(in_channels=depth.kernel * channels)
    if not packed:
        column, channel, layer, line, pixel = weight.strides
        source = StridedOperand(
            weight.dtype, (column, pixel if shape.kernel[1] > 1 else line, layer, channel)
        )
        sizes = shape.out_channels, shape.kernel[0] * shape.kernel[1], depth.kernel, channels
        index, copied = builder.repack(1, source, sizes)
        column, tap = copied.strides[:2]
        weight = StridedOperand("float32", (column, 1, shape.kernel[1] * tap, tap))
        weight_place = Place(index)

    # A piece is as many slices of one result as have inputs of about `MOST_SCRATCH_BYTES`.
    slice_bytes = 4 * channels * height * width
    outputs = (depth.size + 2 * depth.padding - depth.kernel) // depth.stride + 1
    most = min(outputs, max(1, MOST_SCRATCH_BYTES // (slice_bytes * depth.stride)))
    copy = builder.reserve(slice_bytes * ((most - 1) * depth.stride + depth.kernel + 2 * depth.padding))
    _, channel, layer, line, pixel = x.strides
    source = StridedOperand(x.dtype, (line, pixel, layer, channel))
    epilogue = bound_epilogue._replace(strides=[(d, c, h, w) for _, c, d, h, w in bound_epilogue.strides])

    @cache
    def piece_jobs(slices: int, inputs: int, padding: int) -> tuple[Job, Job]:
        """Return the jobs that copy some inputs between zeros, and that convolve the copy."""
        table = repack_table(builder.machine, source, (height, width, inputs, channels), (0, padding))
        step = (inputs + 2 * padding) * channels
        images = StridedOperand("float32", (depth.stride * channels, 1, width * step, step))
        copying = Job([KernelCall(array("q", table), [Place(0), Place(1)])], 2)
        return copying, convolution_job(plane._replace(batch=slices), images, weight, packed, epilogue)

    for image in range(shape.batch):
        for first in range(0, outputs, most):
            slices, top = min(most, outputs - first), first * depth.stride - depth.padding
            bottom = top + (slices - 1) * depth.stride + depth.kernel
            start, end = max(top, 0), min(bottom, depth.size)
            padding = max(start - top, bottom - end)
            copying, convolving = piece_jobs(slices, end - start, padding)
            builder.include(copying, [Place(0, byte_offset(x, (image, 0, start))), Place(copy)])
            skipped = 4 * channels * (padding - (start - top))
            offsets = [byte_offset(tensor, (image, 0, first)) for tensor in bound_epilogue.operands]
            tensors = [Place(at, offset) for at, offset in enumerate(offsets, 2)]
            builder.include(convolving, [Place(copy, skipped), weight_place, *tensors])
    return builder.job()
