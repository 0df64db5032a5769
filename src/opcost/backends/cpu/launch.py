"""This module plans and compiles a program for the CPU, and runs it on tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import torch

from opcost.backends.cpu import target
from opcost.backends.cpu.buffers import CPU, Allocate, allocator
from opcost.backends.cpu.entry import job_runner
from opcost.backends.cpu.job import Job, KernelCall
from opcost.backends.cpu.kernel import NAME, emit
from opcost.backends.cpu.plan import CpuPlan
from opcost.backends.cpu.variant import CpuVariant
from opcost.compiler.layout import lay_out, partial_sums_program
from opcost.compiler.operands import CallValues
from opcost.compiler.program import Program
from opcost.compiler.schedule import bind_with_stashes


@cache
def compiled(variant: CpuVariant) -> int:
    """Compile a variant's kernel for this CPU, once, and return the function's address."""
    return target.load(emit(variant, target.host()), NAME)


def plan_for(program: Program, call: CallValues) -> CpuPlan:
    """Schedule a program, lay out one call's loops, and divide them into tasks."""
    binding = bind_with_stashes(program)
    layout = lay_out(program, binding, call)
    totals = {index: math.prod(call.sizes[axis] for axis in axes) for index, axes in layout.totals.items()}
    specs = program.inputs + program.outputs
    full_size = [specs[at].axes == program.axes and not specs[at].index_map for at in binding.positions]
    return CpuPlan(binding.schedule, layout, totals, full_size)


def listing(program: Program, call: CallValues, assembly: bool, cpu: str | None) -> str:
    """Return a kernel's LLVM IR or assembly, for this machine or for the instruction set named `cpu`."""
    instruction_set = target.named(cpu) if cpu else target.host()
    module = emit(plan_for(program, call).variant, instruction_set)
    return target.listing(module, instruction_set, assembly)


def kernel_job(
    program: Program, sizes: Sequence[int], numbers: Sequence[float], strides: Sequence[Sequence[int]]
) -> Job:
    """Return the job that runs a program's kernel, and then adds up the partial sums of each total.

    The job's operands are the program's inputs and outputs. Its scratch buffers hold the totals' partial
    sums, the stashes and the chunks' results. A stash that isn't private to a thread lies in its output
    instead, if the two have the same dtype.
    """
    call = CallValues(sizes, numbers, strides)
    binding, plan = bind_with_stashes(program), plan_for(program, call)
    tensors, count = list(binding.positions), len(program.inputs) + len(program.outputs)
    scratch: list[int] = []
    sums: list[tuple[Job, int, int]] = []
    for index, axes in plan.layout.totals.items():
        adder = partial_sums_program(program.outputs[index], axes, len(sizes), plan.variant.dtype(index))
        extended = (*sizes, plan.blocks)
        tensors[index] = count + len(scratch)
        scratch.append(plan.total_sizes[index] * plan.blocks * plan.itemsizes[index])
        adding = kernel_job(adder, extended, (), [adder.inputs[0].strides(extended)])
        sums.append((adding, tensors[index], len(program.inputs) + index))
    for index, _ in () if plan.private else plan.schedule.stashes:
        output = program.outputs[tensors[index] - len(program.inputs)]
        if output.dtype != plan.variant.dtype(index):
            tensors[index] = count + len(scratch)
            scratch.append(math.prod(output.shape(sizes)) * plan.itemsizes[index])
    if plan.chunk_result_words:
        scratch.append(8 * plan.chunk_result_words)
    own = count + len(scratch)
    table = plan.table(compiled(plan.variant), binding.numbers(call), tensors, own)
    calls = [KernelCall(table, range(own))]
    for adding, partials, total in sums:
        [(table, used)] = adding.calls
        calls.append(KernelCall(table, (partials, total, count + len(scratch))[: len(used)]))
        scratch.append(adding.scratch_bytes)
    return Job(calls, count, scratch)


class JobLaunch:
    """Calling a launch runs its job on tensors, and allocates the outputs unless they are given."""

    def __init__(self, job: Job, outputs: Sequence[Allocate]) -> None:
        self._job, self._outputs = job, outputs
        self._scratch = [allocator((job.scratch_bytes,), (1,), torch.uint8)] if job.scratch_bytes else []
        self._only_output = outputs[0] if len(outputs) == 1 and not self._scratch else None
        self._address, self._run = job.address, job_runner()

    def __call__(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor] | None = None
    ) -> Sequence[torch.Tensor]:
        if outputs is None:
            if allocate := self._only_output:  # The usual call needs no list and no loop.
                self._run(self._address, *inputs, output := allocate())
                return (output,)
            outputs = [allocate() for allocate in self._outputs]
        if self._scratch:
            self._run(self._address, *inputs, *outputs, self._scratch[0]())
        else:
            self._run(self._address, *inputs, *outputs)
        return outputs


class CpuLaunch(JobLaunch):
    """A CPU launch runs one program for one set of sizes, strides and numbers."""

    def __init__(
        self,
        program: Program,
        sizes: Sequence[int],
        numbers: Sequence[float],
        strides: Sequence[Sequence[int]],
        device: torch.device = CPU,
    ) -> None:
        outputs = [
            allocator(spec.shape(sizes), spec.strides(sizes), getattr(torch, spec.dtype))
            for spec in program.outputs
        ]
        super().__init__(kernel_job(program, sizes, numbers, strides), outputs)
