"""Compile a program for the CPU, and run it on tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import torch
from llvmlite import ir

from opcost.backends.cpu import target
from opcost.backends.cpu.buffers import CPU, Allocate, allocator
from opcost.backends.cpu.entry import job_runner
from opcost.backends.cpu.job import Job, KernelCall
from opcost.backends.cpu.kernel import NAME
from opcost.backends.cpu.plan import CpuPlan, CpuVariant
from opcost.backends.cpu.rows import RowKernel
from opcost.backends.cpu.tiles import TileKernel
from opcost.compiler.layout import lay_out, summing
from opcost.compiler.operands import CallValues
from opcost.compiler.program import Program
from opcost.compiler.schedule import bind_with_stashes


def emit(variant: CpuVariant, instruction_set: target.Target) -> ir.Module:
    return (TileKernel if variant.tiled else RowKernel)(variant, instruction_set).module


@cache
def compiled(variant: CpuVariant) -> int:
    return target.load(emit(variant, target.host()), NAME)


def plan_for(program: Program, call: CallValues) -> CpuPlan:
    binding = bind_with_stashes(program)
    layout = lay_out(program, binding, call)
    totals = {index: math.prod(call.sizes[axis] for axis in axes) for index, axes in layout.totals.items()}
    slots = program.inputs + program.outputs
    whole = [slots[at].axes == program.axes and not slots[at].index_map for at in binding.positions]
    return CpuPlan(binding.schedule, layout, totals, whole)


def listing(program: Program, call: CallValues, assembly: bool, cpu: str | None) -> str:
    """The kernel's LLVM IR or assembly, for this machine or a named instruction set."""
    instruction_set = target.named(cpu) if cpu else target.host()
    module = emit(plan_for(program, call).variant, instruction_set)
    return target.listing(module, instruction_set, assembly)


def kernel_job(
    program: Program, sizes: Sequence[int], numbers: Sequence[float], strides: Sequence[Sequence[int]]
) -> Job:
    """The job's operands are the program's inputs and outputs.

    Its scratch blocks are each total's partial sums, and room for stashes and chunks. A stash that isn't
    private to a thread lies in its output, if that holds all of its digits.
    """
    call = CallValues(sizes, numbers, strides)
    binding, plan = bind_with_stashes(program), plan_for(program, call)
    tensors, count = list(binding.positions), len(program.inputs) + len(program.outputs)
    scratch: list[int] = []
    sums: list[tuple[Job, int, int]] = []
    for index, axes in plan.layout.totals.items():
        adder = summing(program.outputs[index], axes, len(sizes), plan.variant.dtype(index))
        extended = (*sizes, plan.blocks)
        tensors[index] = count + len(scratch)
        scratch.append(plan.total_sizes[index] * plan.blocks * plan.widths[index])
        adding = kernel_job(adder, extended, (), [adder.inputs[0].strides(extended)])
        sums.append((adding, tensors[index], len(program.inputs) + index))
    for index, _ in () if plan.private else plan.schedule.stashes:
        output = program.outputs[tensors[index] - len(program.inputs)]
        if output.dtype != plan.variant.dtype(index):
            tensors[index] = count + len(scratch)
            scratch.append(math.prod(output.shape(sizes)) * plan.widths[index])
    if plan.partial_words:
        scratch.append(8 * plan.partial_words)
    own = count + len(scratch)
    table = plan.table(compiled(plan.variant), binding.numbers(call), tensors, own)
    calls = [KernelCall(table, range(own))]
    for adding, partials, total in sums:
        [(table, used)] = adding.calls
        calls.append(KernelCall(table, (partials, total, count + len(scratch))[: len(used)]))
        scratch.append(adding.scratch_bytes)
    return Job(calls, count, scratch)


class JobLaunch:
    """Runs a job on tensors, and allocates its outputs unless they are given."""

    def __init__(self, job: Job, outputs: Sequence[Allocate]) -> None:
        self._job, self._outputs = job, outputs
        self._scratch = [allocator((job.scratch_bytes,), (1,), torch.uint8)] if job.scratch_bytes else []
        self._only_output = outputs[0] if len(outputs) == 1 and not self._scratch else None
        self._address, self._run = job.address, job_runner()

    def __call__(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor] | None = None
    ) -> Sequence[torch.Tensor]:
        if outputs is None:
            if allocate := self._only_output:  # the usual call, spared a list and a loop
                self._run(self._address, *inputs, output := allocate())
                return (output,)
            outputs = [allocate() for allocate in self._outputs]
        if self._scratch:
            self._run(self._address, *inputs, *outputs, self._scratch[0]())
        else:
            self._run(self._address, *inputs, *outputs)
        return outputs


class CpuLaunch(JobLaunch):
    def __init__(
        self,
        program: Program,
        sizes: Sequence[int],
        numbers: Sequence[float],
        strides: Sequence[Sequence[int]],
        device: torch.device = CPU,
    ) -> None:
        outputs = [
            allocator(slot.shape(sizes), slot.strides(sizes), getattr(torch, slot.dtype))
            for slot in program.outputs
        ]
        super().__init__(kernel_job(program, sizes, numbers, strides), outputs)
