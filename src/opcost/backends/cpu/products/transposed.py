"""Plan a transposed convolution as a few ordinary ones.

The outputs whose positions are equal modulo the stride, a *phase*, all use the same taps of the filter. So
each phase is a convolution with those taps in reverse order, and it multiplies no inserted zeros.
"""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

import torch

from opcost.backends.cpu.job import Job, Place
from opcost.backends.cpu.products import machine as machines
from opcost.backends.cpu.products.convolution import convolution_job, pack_convolution_weight, packed_elements
from opcost.backends.cpu.products.job_builder import JobBuilder, byte_offset
from opcost.backends.cpu.products.operands import (
    ITEMSIZE,
    BoundEpilogue,
    ConvolutionShape,
    HeightWidth,
    StridedOperand,
)
from opcost.compiler.layout import ceil_div


class _Phase(NamedTuple):
    """One phase along the height or the width, as a convolution of stride 1."""

    taps: int
    last_tap: int
    first_output: int
    outputs: int
    first_input: int
    inputs: int
    padding: int

    @property
    def extra(self) -> int:
        """How many more outputs there are than the same padding at both ends would give."""
        return self.outputs - (self.inputs + 2 * self.padding - self.taps + 1)


def _phases(shape: ConvolutionShape, out_size: HeightWidth, axis: int) -> list[_Phase]:
    """Return the phase of each first tap. Input i adds to output `i * stride + tap - padding`."""
    size, kernel = shape.size[axis], shape.kernel[axis]
    stride, padding = shape.stride[axis], shape.padding[axis]
    phases = []
    for tap in range(stride):
        taps, first_output = ceil_div(kernel - tap, stride), (tap - padding) % stride
        start = (first_output + padding - tap) // stride - (taps - 1)
        outputs, first_input = ceil_div(out_size[axis] - first_output, stride), max(start, 0)
        inputs, last_tap = max(size - first_input, 0), tap + (taps - 1) * stride
        phases.append(_Phase(taps, last_tap, first_output, outputs, first_input, inputs, first_input - start))
    return phases


def pack_transposed_weight(weight: torch.Tensor, groups: int, stride: HeightWidth) -> torch.Tensor:
    """Return a packed copy of an (i, o, kh, kw) weight, for `packed=True` on this machine."""
    weight = weight.transpose(0, 1) if groups == 1 else weight
    parts = [
        pack_convolution_weight(weight[:, :, y :: stride[0], x :: stride[1]].flip(2, 3), groups).flatten()
        for y, x in product(*map(range, stride))
    ]
    return torch.cat(parts)


def transposed_convolution_job(
    shape: ConvolutionShape,
    out_size: HeightWidth,
    x: StridedOperand,
    weight: StridedOperand,
    packed: bool,
    bound_epilogue: BoundEpilogue,
) -> Job:
    """Return a job like `convolution_job`'s for a transposed convolution, whose weight is (i, o, kh, kw).

    It must be dense or depthwise, with no dilation, and with a filter at least as large as its stride.
    """
    builder = JobBuilder(machines.current(), 2 + len(bound_epilogue.strides))
    (y_step, x_step), packed_offset = shape.stride, 0
    for down, across in product(_phases(shape, out_size, 0), _phases(shape, out_size, 1)):
        phase = shape._replace(
            size=(down.inputs, across.inputs),
            kernel=(down.taps, across.taps),
            stride=(1, 1),
            padding=(down.padding, across.padding),
            extra=(down.extra, across.extra),
            by_tap=True,
        )
        if packed:
            taps, offset = weight, packed_offset
            packed_offset += packed_elements(phase, weight.dtype) * ITEMSIZE[weight.dtype]
        else:
            first, second, line, pixel = weight.strides
            channels = (second, first) if shape.groups == 1 else (first, second)
            taps = StridedOperand(weight.dtype, (*channels, -y_step * line, -x_step * pixel))
            offset = byte_offset(weight, (0, 0, down.last_tap, across.last_tap))
        if down.outputs > 0 and across.outputs > 0:
            strides = [(n, c, h * y_step, w * x_step) for n, c, h, w in bound_epilogue.strides]
            corner = 0, 0, down.first_output, across.first_output
            offsets = [byte_offset(x, (0, 0, down.first_input, across.first_input)), offset]
            offsets += [byte_offset(tensor, corner) for tensor in bound_epilogue.operands]
            job = convolution_job(phase, x, taps, packed, bound_epilogue._replace(strides=strides))
            builder.include(job, [Place(*pair) for pair in enumerate(offsets)])
    return builder.job()
