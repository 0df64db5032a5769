"""This module plans and compiles a program for the CPU, and runs it on tensors."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch

from opcost.backends.cpu import target
from opcost.backends.cpu.buffers import CPU, Allocate, allocator
from opcost.backends.cpu.entry import job_runner
from opcost.backends.cpu.job import MOST_SCRATCH_BYTES, Job, KernelCall, Place
from opcost.backends.cpu.kernel import NAME, emit
from opcost.backends.cpu.plan import CpuPlan
from opcost.backends.cpu.recipes import load_routine
from opcost.backends.cpu.variant import CpuVariant
from opcost.backends.storages import extents_of
from opcost.compiler.layout import lay_out, partial_sums_program
from opcost.compiler.operands import CallValues
from opcost.compiler.program import Program
from opcost.compiler.schedule import Binding, bind, bind_with_stashes


@cache
def compiled(variant: CpuVariant) -> int:
    """Compile a variant's kernel for this CPU, once, and return the function's address."""
    return load_routine(emit, (variant, target.host()), NAME)


def plan_for(program: Program, call: CallValues) -> tuple[Binding, CpuPlan]:
    """Schedule a program, lay out one call's loops, and divide them into tasks.

    Costly values are computed again, and not stashed, where their stashes would take much scratch memory.
    """
    binding = bind_with_stashes(program)
    plan = _plan(program, binding, call)
    if sum(_stash_buffers(program, binding, plan).values()) > MOST_SCRATCH_BYTES:
        binding = bind(program)
        binding = replace(binding, schedule=replace(binding.schedule, stashes=()))
        plan = _plan(program, binding, call)
    return binding, plan


def _plan(program: Program, binding: Binding, call: CallValues) -> CpuPlan:
    layout = lay_out(program, binding, call)
    totals = {index: math.prod(call.sizes[axis] for axis in axes) for index, axes in layout.totals.items()}
    specs = program.inputs + program.outputs
    full_size = [specs[at].axes == program.axes and not specs[at].index_map for at in binding.positions]
    return CpuPlan(binding.schedule, layout, totals, full_size)


def _stash_buffers(program: Program, binding: Binding, plan: CpuPlan) -> dict[int, int]:
    """Return the size in bytes of each stash that needs a scratch buffer, by its operand's index.

    A stash needs none if it is private to a thread, or if it can lie in its output, which has its dtype.
    """
    if plan.private:
        return {}
    specs = program.inputs + program.outputs
    return {
        index: plan.elements * plan.itemsizes[index]
        for index, _ in plan.schedule.stashes
        if specs[binding.positions[index]].dtype != plan.variant.dtype(index)
    }


def listing(program: Program, call: CallValues, assembly: bool, cpu: str | None) -> str:
    """Return a kernel's LLVM IR or assembly, for this machine or for the instruction set named `cpu`."""
    instruction_set = target.named(cpu) if cpu else target.host()
    _, plan = plan_for(program, call)
    module = emit(plan.variant, instruction_set)
    return target.listing(module, instruction_set, assembly)


def kernel_job(
    program: Program, sizes: Sequence[int], numbers: Sequence[float], strides: Sequence[Sequence[int]]
) -> Job:
    """Return the job that runs a program's kernel, and then adds up the partial sums of each total.

    The job's operands are the program's inputs and outputs. Its scratch buffers hold the totals' partial
    sums, the stashes and the chunks' results.
    """
    call = CallValues(sizes, numbers, strides)
    binding, plan = plan_for(program, call)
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
    for index, size in _stash_buffers(program, binding, plan).items():
        tensors[index] = count + len(scratch)
        scratch.append(size)
    if plan.chunk_result_words:
        scratch.append(8 * plan.chunk_result_words)
    own = count + len(scratch)
    table = plan.table(compiled(plan.variant), binding.numbers(call), tensors, own)
    calls = [KernelCall(table, list(map(Place, range(own))))]
    for adding, partials, total in sums:
        [added] = adding.calls
        places = [Place(partials), Place(total), Place(count + len(scratch))]
        calls.append(KernelCall(added.table, places[: len(added.places)]))
        scratch.append(adding.scratch_bytes)
    return Job(calls, count, scratch)


class JobLaunch:
    """Calling a launch runs its job on tensors, and allocates the outputs unless they are given."""

    def __init__(self, job: Job, outputs: Sequence[Allocate], extents: Sequence[int] = ()) -> None:
        """`extents` gives the bytes that the job uses of each input, and then of each output.

        Without them, the caller answers for the tensors' storages.
        """
        self._job = job  # This keeps the record at `job.address` alive.
        self._outputs = outputs
        self._scratch = [allocator((job.scratch_bytes,), (1,), torch.uint8)] if job.scratch_bytes else []
        self._only_output = outputs[0] if len(outputs) == 1 and not self._scratch else None
        self._address, self._run = job.address, job_runner()
        extents = extents or [0] * job.operands
        inputs = extents[: job.operands - len(outputs)]
        self._extents = array("q", [*inputs, *[0] * len(outputs), 0]), array("q", [*extents, 0])
        self._of_inputs, self._of_all = (words.buffer_info()[0] for words in self._extents)

    def __call__(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor] | None = None
    ) -> Sequence[torch.Tensor]:
        extents = self._of_all
        if outputs is None:
            if allocate := self._only_output:  # The usual call needs no list and no loop.
                self._run(self._address, self._of_inputs, *inputs, output := allocate())
                return (output,)
            extents, outputs = self._of_inputs, [allocate() for allocate in self._outputs]
        if self._scratch:
            self._run(self._address, extents, *inputs, *outputs, self._scratch[0]())
        else:
            self._run(self._address, extents, *inputs, *outputs)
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
        extents = extents_of(program, sizes, numbers, strides)
        super().__init__(kernel_job(program, sizes, numbers, strides), outputs, extents)
