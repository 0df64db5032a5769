"""The kernel that rounds a product's activations to 8 bits, with a scale for each group of a row's terms.

A row's result depends on that row alone. A group's largest size becomes 127, where a dot product with
`narrow_pairs` also counts the sum of each pair as a size. If that is infinite, so is the scale, and the
finite values become 0. A group with NaN has NaN as its scale.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir

from opcost.backends.cpu.builder import F32, I8, I32, IRValue, constant, indices, mangled, vector
from opcost.backends.cpu.integers import Int, IntLike
from opcost.backends.cpu.products.formats import (
    CORRECTION_OFFSET,
    FORMATS,
    GROUP,
    SCALE_OFFSET,
    ProductFormat,
)
from opcost.backends.cpu.products.integer_dots import dot_product
from opcost.backends.cpu.products.job_builder import JobBuilder
from opcost.backends.cpu.products.machine import Machine
from opcost.backends.cpu.products.operands import ITEMSIZE, StridedOperand
from opcost.backends.cpu.products.repack import widen_rows
from opcost.backends.cpu.products.routine import JobKernelBuilder, RoutineBuilder, compile_routine, table_head
from opcost.compiler.layout import ceil_div

GROUP_BYTES = FORMATS["int8 groups"].activation_bytes
GROUP_CYCLES = 16
LEAST_HALF = 2.0**-120  # a group whose halves are all smaller becomes zeros, as its scale would be subnormal
ROUNDER = 1.5 * 2**23  # adding this to a small float leaves the nearest integer in the sum's low bits


class _RowsPlan(NamedTuple):
    """The kernel's table: the source as (image, height, width, term), with strides in bytes."""

    height: IntLike
    width: IntLike
    terms: IntLike
    image_stride: IntLike
    height_stride: IntLike
    width_stride: IntLike
    term_stride: IntLike
    weight_offset: IntLike


def add_rounding(
    builder: JobBuilder, index: int, source: StridedOperand, sizes: Sequence[int], weights: ProductFormat
) -> tuple[int, int]:
    """Add the rounding of a 4-D operand to a job. Return the copy's index, and the bytes in a row of it."""
    machine, (images, height, width, terms) = builder.machine, sizes
    dot, groups = dot_product(machine, weights.bits), ceil_div(terms, GROUP)
    assert dot is not None
    rows = images * height * width
    kernel = compile_routine(emit_rounding, machine, source.dtype, dot.narrow_pairs)
    copy = builder.reserve(rows * groups * GROUP_BYTES)
    plan = height, width, terms, *source.byte_strides, dot.offset
    builder.call([*table_head(kernel, rows, groups * GROUP_CYCLES), *_RowsPlan(*plan)], (index, copy))
    return copy, groups * GROUP_BYTES


def emit_rounding(machine: Machine, dtype: str, narrow_pairs: bool) -> ir.Module:
    """Emit the kernel for a dtype. Its tensors are the source and the copy, and a block is a row."""
    f, size = JobKernelBuilder(machine), ITEMSIZE[dtype]
    plan, spare = f.read_record(_RowsPlan, f.table), f.stack(4 * GROUP)
    groups, factor = plan.terms.ceil_div(GROUP), f.trunc(0 - plan.weight_offset, I32)
    in_place = f.choose(plan.term_stride.equals(size), plan.terms // GROUP, 0)
    with f.for_range(f.begin, f.end) as row:
        line = row // plan.width
        source = (
            f.tensor(0) + line // plan.height * plan.image_stride + line % plan.height * plan.height_stride
        )
        source += row % plan.width * plan.width_stride
        copy = f.tensor(1) + row * groups * GROUP_BYTES
        with f.for_range(0, in_place) as group:
            values = f.load_floats(source + group * (GROUP * size), GROUP, dtype)
            _round_group(f, values, factor, copy + group * GROUP_BYTES, narrow_pairs)
        with f.for_range(in_place, groups) as group:
            f.store_at(constant(F32, 0, GROUP), spare)
            start = source + group * GROUP * plan.term_stride
            count = (plan.terms - group * GROUP).at_most(GROUP)
            widen_rows(f, dtype, start, (plan.width_stride, plan.term_stride), 1, count, spare, 0)
            _round_group(f, f.load_at(spare, GROUP), factor, copy + group * GROUP_BYTES, narrow_pairs)
    return f.finish()


def _round_group(f: RoutineBuilder, values: IRValue, factor: IRValue, copy: Int, narrow_pairs: bool) -> None:
    """Store one group's bytes, its scale, and the sum of its bytes times `factor`."""
    words, half = vector(I32, GROUP), _half_of_largest(f, values, narrow_pairs)
    is_tiny = f.fcmp_ordered("<", half, constant(F32, LEAST_HALF))
    half = f.select(is_tiny, constant(F32, 0), half)
    inverse = f.select(is_tiny, half, f.fdiv(constant(F32, 127 / 2), half))
    scaled = f.variable(f.fmul(values, f.splat(inverse, GROUP)))
    with f.if_then(f.fcmp_unordered("==", half, constant(F32, float("inf"))), likely=False):
        f.store(_signs_of_infinities(f, values), scaled)
    shifted = f.bitcast(f.fadd(f.get(scaled), constant(F32, ROUNDER, GROUP)), words)
    integers = f.sub(shifted, f.bitcast(constant(F32, ROUNDER, GROUP), words))
    total = f.intrinsic(f"llvm.vector.reduce.add.{mangled(words)}", I32, integers)
    f.store_at(f.trunc(integers, vector(I8, GROUP)), copy)
    f.store_at(f.fmul(half, constant(F32, 2 / 127)), copy, SCALE_OFFSET)
    f.store_at(f.mul(total, factor), copy, CORRECTION_OFFSET)


def _half_of_largest(f: RoutineBuilder, values: IRValue, narrow_pairs: bool) -> IRValue:
    """Emit half of a group's largest size. The sum of two halves can't overflow."""
    words, halves = vector(I32, GROUP), f.fmul(values, constant(F32, 0.5, GROUP))

    def sizes_of(floats: IRValue) -> IRValue:
        """As integers, the sizes keep their order, and NaN is the largest."""
        return f.and_(f.bitcast(floats, words), constant(I32, 2**31 - 1, GROUP))

    sizes = sizes_of(halves)
    if narrow_pairs:
        partners = f.shuffle_vector(halves, halves, indices([at ^ 1 for at in range(GROUP)]))
        sizes = f.intrinsic(f"llvm.smax.{mangled(words)}", words, sizes, sizes_of(f.fadd(halves, partners)))
    return f.bitcast(f.intrinsic(f"llvm.vector.reduce.smax.{mangled(words)}", I32, sizes), F32)


def _signs_of_infinities(f: RoutineBuilder, values: IRValue) -> IRValue:
    """Emit 1 for each infinity, -1 for each negative one, and 0 for all else."""
    signs = constant(F32, 0, GROUP)
    for sign in (1, -1):
        is_infinite = f.fcmp_ordered("==", values, constant(F32, sign * float("inf"), GROUP))
        signs = f.select(is_infinite, constant(F32, sign, GROUP), signs)
    return signs
