"""Plan a convolution with a weight in an integer format, as a job for the GEMM kernel.

Each pixel's channels are rounded once, in groups, and each tap of the filter is a segment of the sum.
"""

from __future__ import annotations

import math

import torch

from opcost.backends.cpu.job import Job
from opcost.backends.cpu.products import machine as machines
from opcost.backends.cpu.products.blocking import PlannedGroup, ReductionShape, gemm_table, packed_weight
from opcost.backends.cpu.products.convolution import FIRST_EPILOGUE_TENSOR, WEIGHT, X, convolution_epilogue
from opcost.backends.cpu.products.epilogue import estimate_cycles
from opcost.backends.cpu.products.formats import FORMATS
from opcost.backends.cpu.products.gemm import InputWindows
from opcost.backends.cpu.products.integer_rows import add_rounding
from opcost.backends.cpu.products.integer_weights import pack_integer_weight
from opcost.backends.cpu.products.job_builder import JobBuilder
from opcost.backends.cpu.products.operands import BoundEpilogue, ConvolutionShape, StridedOperand
from opcost.compiler.layout import ceil_div


def pack_integer_filter(weight: torch.Tensor, dtype: str) -> torch.Tensor:
    """Return a convolution's (o, i, ...) weight in an integer format."""
    return pack_integer_weight(weight.movedim((0, 1), (-1, -2)), dtype)


def integer_convolution_job(
    shape: ConvolutionShape, x: StridedOperand, dtype: str, bound_epilogue: BoundEpilogue
) -> Job:
    """Return a job like `convolution_job`'s, for one group and a weight from `pack_integer_filter`."""
    machine, found = machines.current(), FORMATS[dtype]
    builder = JobBuilder(machine, FIRST_EPILOGUE_TENSOR + len(bound_epilogue.strides))
    (image, channel, y, pixel), (height, width) = x.strides, shape.size
    source = StridedOperand(x.dtype, (image, y, pixel, channel))
    rounded, step = add_rounding(builder, X, source, (shape.batch, height, width, shape.in_channels), found)
    strides = 0, height * width * step, width * step, step
    window = *shape.kernel, *shape.stride, *shape.padding, *shape.dilation
    windows = InputWindows(*strides, *shape.size, *shape.out_size, *window)
    terms = ReductionShape(math.prod(shape.kernel), ceil_div(shape.in_channels, found.terms), format=found)
    rows = shape.batch, *shape.out_size
    group = PlannedGroup(
        shape.out_channels,
        [packed_weight(machine, WEIGHT, dtype, terms.segments * terms.length)],
        convolution_epilogue(machine, shape, bound_epilogue, rows),
        estimate_cycles(bound_epilogue.epilogue),
    )
    table = gemm_table(machine, 1, math.prod(rows), terms, windows, [group])
    builder.call(table, [rounded, *range(WEIGHT, builder.operands)])
    return builder.job()
