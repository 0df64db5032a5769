"""Plan a matrix product as a job for the GEMM kernel."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from opcost.backends.cpu.huge_pages import empty_in_huge_pages
from opcost.backends.cpu.job import Job
from opcost.backends.cpu.products import machine as machines
from opcost.backends.cpu.products.blocking import (
    NARROW_SIDE,
    PlannedGroup,
    ReductionShape,
    gemm_table,
    packed_weight,
    plain_weight,
    scaled_weight,
    weight_layout,
)
from opcost.backends.cpu.products.epilogue import epilogue_table, estimate_cycles
from opcost.backends.cpu.products.formats import FORMATS, PAIRS, ProductFormat
from opcost.backends.cpu.products.gemm import InputWindows
from opcost.backends.cpu.products.integer_rows import add_rounding
from opcost.backends.cpu.products.integer_weights import pack_integer_weight
from opcost.backends.cpu.products.job_builder import JobBuilder, byte_offset, pieces
from opcost.backends.cpu.products.operands import StridedOperand, WeightGroup
from opcost.backends.cpu.products.panels import pack_panels
from opcost.compiler.layout import ceil_div


def pack_matmul_weight(weight: torch.Tensor, dtype: str = "") -> torch.Tensor:
    """Return a packed copy of a (k, n) weight, for a `WeightGroup` with `packed=True`.

    `dtype` is one of `FORMATS`, and by default the weight's own. The copy suits only this machine.
    """
    if dtype == PAIRS:
        weight = weight.mT.contiguous().view(torch.int32).mT
    elif dtype and FORMATS[dtype].bits:
        return pack_integer_weight(weight, dtype)
    return pack_panels(weight, machines.current().panel, empty_in_huge_pages)


def can_pair(k: int, a: StridedOperand) -> bool:
    """Return whether these activations can be multiplied two terms at a time, by bfloat16 weights."""
    machine = machines.current()
    has_instruction = machine.lanes == 16 and machine.target.has("avx512bf16")
    return has_instruction and a.dtype == "bfloat16" and a.strides[2] == 1 and k % 2 == 0


def matmul_job(batch: int, m: int, k: int, a: StridedOperand, groups: Sequence[WeightGroup]) -> Job:
    """Return a job that multiplies `a` by each group's weights and runs each group's epilogue.

    `a` has strides along (batch, m, k), and a group's result has the dimensions (batch, m, n). The job's
    operands are `a`, and then for each group its weights, its epilogue's tensor inputs and its outputs. `a`
    and the weights may each be float32, bfloat16 or float16. If one weight is packed in another format,
    all must be.
    """
    if can_pair(k, a):
        groups = _paired(groups)
    operands = 1 + sum(len(g.weights) * g.tensors_per_weight + len(g.bound_epilogue.strides) for g in groups)
    builder = JobBuilder(machines.current(), operands)
    for batches, rows in pieces((batch, m), _copied_bytes(k, a, groups)):
        if batches.start or rows.start:
            builder.start_piece(_offsets(a, groups, batches.start, rows.start))
        _add_product(builder, len(batches), len(rows), k, a, groups)
    return builder.job()


def _paired(groups: Sequence[WeightGroup]) -> Sequence[WeightGroup]:
    """View all weights as pairs of terms, if each is bfloat16 and has its terms adjacent."""
    paired = []
    for group in groups:
        weights = []
        for dtype, (batch, term, column) in group.weights:
            if dtype == PAIRS:
                weights.append(StridedOperand(PAIRS, (batch, term, column)))
            elif group.packed or dtype != "bfloat16" or term != 1 or batch % 2 or column % 2 or column < 4:
                return groups
            else:
                weights.append(StridedOperand(PAIRS, (batch // 2, 1, column // 2)))
        paired.append(group._replace(weights=weights))
    return paired


def _format_of(groups: Sequence[WeightGroup]) -> ProductFormat:
    return FORMATS[groups[0].weights[0].dtype]


def _copied_bytes(k: int, a: StridedOperand, groups: Sequence[WeightGroup]) -> int:
    """Return the size of the copy that the kernel needs of a row of activations, or 0 if it needs none."""
    found = _format_of(groups)
    is_readable = a.strides[2] == 1 and (a.dtype == "float32" or found is FORMATS[PAIRS])
    return 0 if is_readable and not found.bits else ceil_div(k, found.terms) * found.activation_bytes


def _offsets(a: StridedOperand, groups: Sequence[WeightGroup], batch: int, row: int) -> list[int]:
    """Return the offset in bytes of each operand, for the piece that starts at this batch and row."""
    offsets = [byte_offset(a, (batch, row))]
    for group in groups:
        for weight in group.weights:
            offsets += [0 if group.packed else byte_offset(weight, (batch,))] * group.tensors_per_weight
        offsets += [byte_offset(tensor, (batch, row)) for tensor in group.bound_epilogue.operands]
    return offsets


def _add_product(
    builder: JobBuilder, batch: int, m: int, k: int, a: StridedOperand, groups: Sequence[WeightGroup]
) -> None:
    """Add the calls for one piece of a product to a job."""
    machine, tensors, found = builder.machine, list(range(builder.operands)), _format_of(groups)
    batch_stride, row_stride, _ = a.byte_strides
    if found.bits:
        source = StridedOperand(a.dtype, (0, *a.strides))
        tensors[0], row_stride = add_rounding(builder, 0, source, (1, batch, m, k), found)
        batch_stride = m * row_stride
    elif _copied_bytes(k, a, groups):
        tensors[0], a = _dense(builder, 0, a, batch, m, k)
        batch_stride, row_stride, _ = a.byte_strides
    steps = ceil_div(k, found.terms)
    # Batches that share their weights are merged into the rows of one product.
    shared = all(group.packed or not weight.strides[0] for group in groups for weight in group.weights)
    images, batches = (batch, 1) if shared else (1, batch)
    columns, index = [], 1
    for group in groups:
        weights, bound_epilogue = [], group.bound_epilogue
        for at, matrix in enumerate(group.weights):
            if group.packed:
                weights.append(packed_weight(machine, index, matrix.dtype, steps))
            elif group.scalings:
                weights.append(scaled_weight(machine, index, k, group.scalings[at]))
            else:
                if not weight_layout(matrix):
                    tensors[index], matrix = _dense(builder, index, matrix, batch, k, group.n)
                weights.append(plain_weight(machine, index, matrix))
            index += group.tensors_per_weight
        strides = [
            (0, b, 0, row, column) if shared else (b, 0, 0, row, column)
            for b, row, column in bound_epilogue.strides
        ]
        epilogue = epilogue_table(machine, bound_epilogue, strides, (images, 1, m), index)
        columns.append(PlannedGroup(group.n, weights, epilogue, estimate_cycles(bound_epilogue.epilogue)))
        index += len(strides)
    windows = InputWindows(
        batch_stride, batch_stride, 0, row_stride, height=1, width=m, out_height=1, out_width=m
    )
    terms = ReductionShape(
        1, steps, short=min(images * m, *(group.n for group in groups)) < NARROW_SIDE, format=found
    )
    builder.call(gemm_table(machine, batches, images * m, terms, windows, columns), tensors)


def _dense(
    builder: JobBuilder, index: int, matrix: StridedOperand, batch: int, rows: int, columns: int
) -> tuple[int, StridedOperand]:
    """Add a copy of an operand to contiguous float32 scratch, and return the copy's index and strides."""
    batch_stride, row, column = matrix.strides
    source = StridedOperand(matrix.dtype, (batch_stride, 0, row, column))
    copy, _ = builder.repack(index, source, (batch if batch_stride else 1, 1, rows, columns))
    return copy, StridedOperand("float32", (rows * columns if batch_stride else 0, columns, 1))
