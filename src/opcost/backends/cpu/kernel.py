"""This module emits a kernel's LLVM function, which runs a range of blocks of tasks.

plan.py defines those terms. The function's parts come from table.py, which reads the call's sizes and
strides, loop_nest.py, which walks the loops, passes.py, which reduces, and outputs.py, which writes.
"""

from __future__ import annotations

from contextlib import nullcontext

from llvmlite import ir

from opcost.backends.cpu.builder import I1, I8, I64, POINTER, VOID, FunctionBuilder, IRValue, constant, word
from opcost.backends.cpu.expressions import Expressions
from opcost.backends.cpu.job import CONTEXT_FAULT, LINE, Fault
from opcost.backends.cpu.loop_nest import LoopNest
from opcost.backends.cpu.outputs import OutputWriter
from opcost.backends.cpu.rows import RowEmitter
from opcost.backends.cpu.table import HeaderWord, OperandWord, TableReader
from opcost.backends.cpu.target import Target
from opcost.backends.cpu.tiles import TileEmitter
from opcost.backends.cpu.variant import CpuVariant
from opcost.compiler.schedule import Schedule

NAME = "kernel"


def emit(variant: CpuVariant, target: Target) -> ir.Module:
    """Return a module with the function `void kernel(begin, end, context)` for this variant."""
    module, schedule = ir.Module("opcost"), variant.schedule
    b = FunctionBuilder(module, NAME, VOID, {"begin": I64, "end": I64, "context": POINTER})
    begin, end, context = b.function.args
    code = Expressions(b, target, variant)
    table = TableReader(code, schedule, context)
    nest, writer = LoopNest(code, variant, table), OutputWriter(code, variant, table, target.x86)
    passes = (TileEmitter if variant.tiled else RowEmitter)(nest, writer)
    pointers = list(table.pointers)
    stash_memory = _allocate_stashes(b, schedule, table, pointers, context) if schedule.stashes else None
    totals = [index for index, operand in enumerate(schedule.operands) if operand.role == "total"]
    # Without totals a block is one task, so `begin` and `end` are task numbers already.
    with b.loop(begin, end) if totals else nullcontext() as block:
        if totals:
            begin = b.mul(block, table.header[HeaderWord.BLOCK_TASKS])
            end = b.least(b.add(begin, table.header[HeaderWord.BLOCK_TASKS]), table.header[HeaderWord.TASKS])
        for index in totals:
            size = table.operands[index][OperandWord.BLOCK_BYTES]
            pointers[index] = b.at(pointers[index], b.mul(block, size))
            b.intrinsic("llvm.memset.p0.i64", VOID, pointers[index], constant(I8, 0), size, constant(I1, 0))
        with nest.tasks(pointers, begin, end) as task:
            passes.emit(task)
    writer.fence()
    if stash_memory:
        b.call_python("PyMem_RawFree", VOID, stash_memory)
    b.ret_void()
    return module


def _allocate_stashes(
    b: FunctionBuilder, schedule: Schedule, table: TableReader, pointers: list[IRValue], context: IRValue
) -> IRValue:
    """Emit the allocation of a thread's own stashes, and return the memory, which the caller must free.

    The stashes' entries in `pointers` are changed to point there, in those calls whose plan is `private`.
    """
    elements = table.header[HeaderWord.PRIVATE_ELEMENTS]
    size = b.mul(elements, word(8))
    memory = b.call_python(
        "PyMem_RawMalloc", POINTER, b.add(b.mul(size, word(len(schedule.stashes))), word(LINE))
    )
    address = b.ptrtoint(memory, I64)
    with b.if_then(b.same(address, 0), likely=False):
        b.store(word(int(Fault.NO_MEMORY)), b.at(context, CONTEXT_FAULT, I64))
        b.ret_void()
    start = b.at(memory, b.and_(b.neg(address), word(LINE - 1)))
    for number, (index, _) in enumerate(schedule.stashes):
        pointers[index] = b.select(
            b.less(0, elements), b.at(start, b.mul(size, word(number))), pointers[index]
        )
    return memory
