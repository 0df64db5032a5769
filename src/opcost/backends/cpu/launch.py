"""Compile a program for the CPU, and run it on tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import torch
from llvmlite import ir

from opcost.backends.cpu import target
from opcost.backends.cpu.buffers import CPU, Allocate, allocator
from opcost.backends.cpu.entry import entry
from opcost.backends.cpu.kernel import NAME
from opcost.backends.cpu.plan import Plan, Variant
from opcost.backends.cpu.rows import RowKernel
from opcost.backends.cpu.tiles import TileKernel
from opcost.compiler.layout import lay_out, summing
from opcost.compiler.program import Program, Slot
from opcost.compiler.schedule import bind_with_stashes


def emit(variant: Variant, instruction_set: target.Target) -> ir.Module:
    return (TileKernel if variant.tiled else RowKernel)(variant, instruction_set).module


@cache
def compiled(variant: Variant) -> int:
    return target.load(emit(variant, target.host()), NAME)


def plan_for(program: Program, sizes: Sequence[int], strides: Sequence[Sequence[int]]) -> Plan:
    binding = bind_with_stashes(program)
    layout = lay_out(program, binding, sizes, strides)
    totals = {index: math.prod(sizes[axis] for axis in axes) for index, axes in layout.totals.items()}
    slots = program.inputs + program.outputs
    return Plan(
        binding.schedule, layout, totals, [slots[at].axes == program.axes for at in binding.positions]
    )


def listing(
    program: Program, sizes: Sequence[int], strides: Sequence[Sequence[int]], assembly: bool, cpu: str | None
) -> str:
    """The kernel's LLVM IR or assembly, for this machine or a named instruction set."""
    instruction_set = target.named(cpu) if cpu else target.host()
    module = emit(plan_for(program, sizes, strides).variant, instruction_set)
    return target.listing(module, instruction_set, assembly)


class CpuLaunch:
    """A kernel is given the inputs, the outputs, each total's partial sums, and room for stashes and chunks.

    A stash that isn't private to a thread lies in its output, if that holds all of its digits.
    """

    def __init__(
        self,
        program: Program,
        sizes: Sequence[int],
        numbers: Sequence[float],
        strides: Sequence[Sequence[int]],
        device: torch.device = CPU,
    ) -> None:
        binding, plan = bind_with_stashes(program), plan_for(program, sizes, strides)
        self._outputs = [_allocator(slot, sizes) for slot in program.outputs]
        self._scratch: list[Allocate] = []
        self._sums = []
        tensors, count = list(binding.positions), len(program.inputs) + len(program.outputs)
        for index, axes in plan.layout.totals.items():
            adder = summing(program.outputs[index], axes, len(sizes), plan.variant.dtype(index))
            extended = (*sizes, plan.blocks)
            tensors[index] = count + len(self._scratch)
            self._scratch.append(_allocator(adder.inputs[0], extended))
            self._sums.append((index, CpuLaunch(adder, extended, (), [adder.inputs[0].strides(extended)])))
        for index, _ in () if plan.private else plan.schedule.stashes:
            output = program.outputs[tensors[index] - len(program.inputs)]
            if output.dtype != plan.variant.dtype(index):
                tensors[index] = count + len(self._scratch)
                self._scratch.append(_allocator(output._replace(dtype=plan.variant.dtype(index)), sizes))
        if plan.partial_words:
            self._scratch.append(allocator((plan.partial_words,), (1,), torch.float64))
        self._table = plan.table(
            compiled(plan.variant), binding.numbers(numbers, sizes), tensors, count + len(self._scratch)
        )
        self._only_output = self._outputs[0] if len(self._outputs) == 1 and not self._scratch else None
        self._address, self._run = self._table.buffer_info()[0], entry()

    def __call__(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor] | None = None
    ) -> Sequence[torch.Tensor]:
        if outputs is None:
            if allocate := self._only_output:  # the usual call, spared a list and a loop
                self._run(self._address, *inputs, output := allocate())
                return (output,)
            outputs = [allocate() for allocate in self._outputs]
        if not self._scratch:
            self._run(self._address, *inputs, *outputs)
            return outputs
        scratch = [allocate() for allocate in self._scratch]
        self._run(self._address, *inputs, *outputs, *scratch)
        for (index, add_up), partials in zip(self._sums, scratch, strict=False):
            add_up((partials,), (outputs[index],))
        return outputs


def _allocator(slot: Slot, sizes: Sequence[int]) -> Allocate:
    return allocator(slot.shape(sizes), slot.strides(sizes), getattr(torch, slot.dtype))
