"""The kernels that update a static key-value cache: `index_copy_`, and exact sums of int64 positions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir

from opcost.backends.cpu.builder import SCALAR
from opcost.backends.cpu.integers import IntLike
from opcost.backends.cpu.job import LINE, Fault, Job
from opcost.backends.cpu.products import machine as machines
from opcost.backends.cpu.products.job_builder import JobBuilder
from opcost.backends.cpu.products.machine import Machine
from opcost.backends.cpu.products.operands import ITEMSIZE, StridedOperand
from opcost.backends.cpu.products.routine import JobKernelBuilder, compile_routine, table_head


class _ScatterPlan(NamedTuple):
    """The table of `index_copy_` along the third of four dimensions. Strides are in bytes."""

    heads: IntLike
    count: IntLike
    width: IntLike
    positions: IntLike
    index_stride: IntLike
    source_batch: IntLike
    source_head: IntLike
    source_row: IntLike
    target_batch: IntLike
    target_head: IntLike
    target_row: IntLike


def scatter_job(
    sizes: Sequence[int], positions: int, index_stride: int, source: StridedOperand, target: StridedOperand
) -> Job:
    """Return a job that copies the rows of a (batch, head, row, width) source to indexed rows of a target.

    Each row's elements are adjacent. An index that isn't below `positions` ends the job with
    `Fault.INDEX_OUT_OF_RANGE`. The job's operands are the int64 indices, `source` and `target`.
    """
    machine, size = machines.current(), ITEMSIZE[source.dtype]
    strides = 8 * index_stride, *source.byte_strides[:3], *target.byte_strides[:3]
    head = table_head(
        compile_routine(emit_scatter, machine, size), math.prod(sizes[:2]), math.prod(sizes[2:]) / 4
    )
    builder = JobBuilder(machine, 3)
    builder.call([*head, *sizes[1:], positions, *strides], range(3))
    return builder.job()


def emit_scatter(machine: Machine, size: int) -> ir.Module:
    """Emit the kernel for elements of `size` bytes. A block is a head, so the last of equal indices wins."""
    f, element = JobKernelBuilder(machine), ir.IntType(8 * size)
    plan = f.read_record(_ScatterPlan, f.table)
    with f.for_range(f.begin, f.end) as block, f.for_range(0, plan.count) as row:
        batch, head = block // plan.heads, block % plan.heads
        index = f.word_at(f.tensor(0) + row * plan.index_stride)
        f.fail_if(f.not_(index.within(plan.positions)), Fault.INDEX_OUT_OF_RANGE)
        source = f.tensor(1) + batch * plan.source_batch + head * plan.source_head + row * plan.source_row
        target = f.tensor(2) + batch * plan.target_batch + head * plan.target_head + index * plan.target_row
        for column, width in f.strip_mine(plan.width, [LINE // size, SCALAR]):
            f.store_at(f.load_at(source, width, element, column * size), target, column * size)
    return f.finish()


class _SumPlan(NamedTuple):
    """The table of `first + factor * second + number`. Strides are in bytes."""

    first_stride: IntLike
    second_stride: IntLike
    out_stride: IntLike
    factor: IntLike
    number: IntLike


def integer_sum_job(count: int, strides: Sequence[int], factor: int, number: int) -> Job:
    """Return a job that gives `first + factor * second + number` for int64 vectors, wrapping as torch does.

    The job's operands are `first`, `second` and the output, which may be `first`.
    """
    machine, builder = machines.current(), JobBuilder(machines.current(), 3)
    head = table_head(compile_routine(emit_integer_sum, machine), count, 1)
    builder.call([*head, *(8 * stride for stride in strides), factor, number], range(3))
    return builder.job()


def emit_integer_sum(machine: Machine) -> ir.Module:
    """Emit that kernel. A block is one element."""
    f = JobKernelBuilder(machine)
    plan = f.read_record(_SumPlan, f.table)
    with f.for_range(f.begin, f.end) as at:
        first = f.word_at(f.tensor(0) + at * plan.first_stride)
        second = f.word_at(f.tensor(1) + at * plan.second_stride)
        f.write_words(f.tensor(2) + at * plan.out_stride, [first + second * plan.factor + plan.number])
    return f.finish()
