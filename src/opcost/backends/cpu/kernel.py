"""This module emits a kernel's LLVM function, which runs a range of blocks of tasks.

plan.py defines those terms. The function's parts come from table.py, which reads the call's sizes and
strides, loop_nest.py, which walks the loops, passes.py, which reduces, and outputs.py, which writes.
"""

from __future__ import annotations

from contextlib import nullcontext

from llvmlite import ir

from opcost.backends.cpu.builder import VOID, FunctionBuilder
from opcost.backends.cpu.expressions import Expressions
from opcost.backends.cpu.job import CONTEXT_WORKSPACE
from opcost.backends.cpu.loop_nest import LoopNest
from opcost.backends.cpu.outputs import OutputWriter
from opcost.backends.cpu.rows import RowEmitter
from opcost.backends.cpu.table import HeaderWord, OperandWord, TableReader
from opcost.backends.cpu.target import Target
from opcost.backends.cpu.tiles import TileEmitter
from opcost.backends.cpu.variant import CpuVariant

NAME = "kernel"


def emit(variant: CpuVariant, target: Target) -> ir.Module:
    """Return a module with the function `void kernel(begin, end, context)` for this variant."""
    module, schedule = ir.Module("opcost"), variant.schedule
    b = FunctionBuilder(module, NAME, VOID, ("begin", "end", "context"))
    begin, end, context = b.words
    code = Expressions(b, target, variant)
    table = TableReader(code, schedule, context)
    nest, writer = LoopNest(code, variant, table), OutputWriter(code, variant, table, target.x86)
    passes = TileEmitter(nest, writer) if variant.tiled else RowEmitter(nest, writer)
    pointers = list(table.pointers)
    elements = table.header[HeaderWord.PRIVATE_ELEMENTS]
    for number, (index, _) in enumerate(schedule.stashes):  # A `private` plan keeps them in the workspace.
        own = b.word_at(context, CONTEXT_WORKSPACE) + elements * (8 * number)
        pointers[index] = b.select(elements > 0, own.pointer, pointers[index])
    totals = [index for index, operand in enumerate(schedule.operands) if operand.role == "total"]
    # Without totals a block is one task, so `begin` and `end` are task numbers already.
    with b.for_range(begin, end) if totals else nullcontext() as block:
        if totals:
            begin = block * table.header[HeaderWord.BLOCK_TASKS]
            end = (begin + table.header[HeaderWord.BLOCK_TASKS]).at_most(table.header[HeaderWord.TASKS])
        for index in totals:
            size = table.operands[index][OperandWord.BLOCK_BYTES]
            pointers[index] = b.at(pointers[index], block * size)
            b.clear(b.address(pointers[index]), size)
        with nest.tasks(pointers, begin, end) as task:
            passes.emit(task)
    writer.fence()
    b.ret_void()
    return module
