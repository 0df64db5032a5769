"""Read the code for instruction sets that this machine may not run."""

import re

import pytest
import torch

from opcost.backends.cpu import target
from opcost.backends.cpu.products import (
    attention,
    block,
    depthwise,
    gemm,
    gemv,
    interpolation,
    microkernel,
    pool,
    repack,
    winograd,
)
from opcost.backends.cpu.products.epilogue import OperandUse, emit_epilogue
from opcost.backends.cpu.products.machine import TILE_ROWS, Machine
from opcost.backends.cpu.products.winograd_weights import emit_transform
from opcost.compiler.schedule import bind
from tests.backends.cpu.products.harness import FORMULAS, epilogue

MULTIPLY_ADD = re.compile(r"vfmadd\d+ps|fmla")


def assembly(name, emit, *variant):
    machine = Machine(target.named(name), 2**15, 2**20)
    return target.listing(emit(machine, *variant), machine.target, assembly=True)


def busiest_block(text):
    return max(re.split(r"^\.?LBB\w+:", text, flags=re.M), key=lambda part: len(MULTIPLY_ADD.findall(part)))


def vector_spills(text):
    return [
        line
        for line in text.splitlines()
        if re.search(r"[xyz]mm.*\(%rsp\)|\(%rsp\).*[xyz]mm|\bq\d+, \[sp", line)
    ]


@pytest.mark.parametrize(("name", "vectors"), [("avx2", 2), ("avx512", 4), ("neon", 4)])
def test_the_register_tile_stays_in_registers(name, vectors):
    loop = busiest_block(assembly(name, microkernel.emit_microkernel, vectors, False))
    assert len(MULTIPLY_ADD.findall(loop)) >= 16 * TILE_ROWS
    assert not vector_spills(loop)


@pytest.mark.parametrize("name", ["avx2", "avx512", "neon"])
@pytest.mark.parametrize(
    "routine",
    [
        (gemv.emit_dots, "bfloat16", False),
        (gemv.emit_scaled_rows, "bfloat16", False),
        (depthwise.emit_depthwise, "float32", "float32", depthwise.FilterRow(7, 1, 1)),
    ],
    ids=lambda routine: routine[0].__name__,
)
def test_inner_loops_keep_their_sums_in_registers(name, routine):
    assert not vector_spills(busiest_block(assembly(name, *routine)))


@pytest.mark.parametrize("name", ["x86-64", "avx512", "neon"])
def test_every_routine_compiles(name):
    schedule = bind(epilogue(FORMULAS["gated"], [], torch.bfloat16).program).schedule
    uses = (
        OperandUse("contiguous", True),
        OperandUse("contiguous", True, 0),
        OperandUse("contiguous", True, 1),
    )
    half = "float16", "contiguous"
    for routine in [
        (microkernel.emit_microkernel, 1, False),
        (block.emit_block, "float16", "terms", (1, 2), 3),
        (block.emit_block, "bfloat16", "columns", (1, 2), 3),
        (gemm.emit_gemm,),
        (winograd.emit_winograd,),
        (emit_transform, "float32", "terms"),
        (emit_epilogue, schedule, uses),
        (attention.emit_attention, "float16", half, half),
        (pool.emit_pool, "max", half, ("float32", "strided")),
        (repack.emit_repack, "bfloat16"),
        (interpolation.emit_interpolation, "float16", True, True),
    ]:
        assert "ret" in assembly(name, *routine)
