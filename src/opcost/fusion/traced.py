"""Trace one call of a function to its kernel, and run that kernel in the function's place."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from opcost.errors import FuseError, OpcostError
from opcost.fusion import recipe
from opcost.fusion.kernel import Kernel, Tensors, kernel_for
from opcost.fusion.tape import ESCAPED, Ref
from opcost.fusion.tracing import Run, StandIn, Tree, local
from opcost.fusion.translation import Translation, translate
from opcost.torch_private.kernels import flatten, has_plain_memory, intercepted, unflatten

EMITS = ("graph", "llvm", "asm", "triton", "ptx")


@dataclass(frozen=True)
class Ending:
    """The end of a path through a function's tree."""

    translation: Translation
    kernel: Kernel


class Traced(NamedTuple):
    """One call of a function, with its tensor operations still to do."""

    ending: Ending
    run: Run
    result: Any
    """What the function returned, with stand-ins for tensors."""

    @property
    def operands(self) -> list[torch.Tensor]:
        tensors = self.run.tensors
        return [s.fetch(tensors) if s.views else tensors[s.position] for s in self.ending.translation.sources]

    def finish(self) -> Any:
        """Run the kernel, and give the function's result."""
        translation, tensors = self.ending.translation, self.run.tensors
        outputs = self._outputs() if translation.program.outputs else ()
        for position, index in translation.overwritten:
            if outputs[index] is not tensors[position]:
                tensors[position].copy_(outputs[index])
        real = [outputs[at] if isinstance(at, int) else at.fetch(tensors) for at in translation.returned]
        if type(self.result) is StandIn:
            return real[0]
        leaves, structure = _leaves(self.result)
        pending = iter(real)
        leaves = [next(pending) if type(leaf) is StandIn else leaf for leaf in leaves]
        return tuple(leaves) if structure is None else unflatten(leaves, structure)

    def _outputs(self) -> Tensors:
        kernel, operands = self.ending.kernel, self.operands
        if self.run.symbolic:
            kernel = kernel_for(kernel.program, _sizes(kernel, operands), kernel.numbers, kernel.recipe)
        if overwritten := self.ending.translation.overwritten:
            targets = [self.run.tensors[position] for position, _ in overwritten]
            if _can_overwrite(kernel, operands, targets) and (launch := kernel.launch_for(operands)):
                torch.autograd.graph.increment_version(targets[0])
                return launch(operands, targets)
            if torch.is_grad_enabled() and any(t.requires_grad for t in operands):
                # Backward needs the values that are about to be overwritten.
                changed = {position for position, _ in overwritten}
                sources = self.ending.translation.sources
                operands = [
                    t.clone() if s.position in changed else t for s, t in zip(sources, operands, strict=True)
                ]
        return kernel(operands)

    def code(self, emit: str, cpu: str | None = None) -> str:
        """The kernel's graph, or the code that is generated for it."""
        kernel = self.ending.kernel
        if emit not in EMITS:
            raise OpcostError(f"can't emit {emit!r}: choose from {', '.join(EMITS)}")
        if emit == "graph":
            return str(kernel.program)
        strides = [t.stride() for t in self.operands]
        if emit in ("triton", "ptx"):
            from opcost.backends.cuda.launch import listing as cuda_listing

            return cuda_listing(kernel.program, kernel.sizes, kernel.numbers, strides, emit == "ptx")
        from opcost.backends.cpu.launch import listing

        return listing(kernel.program, kernel.sizes, strides, emit == "asm", cpu)


def _can_overwrite(kernel: Kernel, operands: Tensors, targets: Tensors) -> bool:
    """Whether an elementwise kernel may write straight over its input, with nothing to record."""
    target, program = targets[0], kernel.program
    if intercepted() or (torch.is_grad_enabled() and any(t.requires_grad for t in operands)):
        return False
    if program.row or len(program.outputs) > 1 or program.outputs[0].axes != program.axes:
        return False
    if not all(map(has_plain_memory, (target, *operands))) or target.is_meta:
        return False
    if target.is_inference() and not torch.is_inference_mode_enabled():
        return False
    memory = target.untyped_storage().data_ptr()
    apart = all(t is target or t.untyped_storage().data_ptr() != memory for t in operands)
    return apart and target.stride() == program.outputs[0].strides(kernel.sizes)


def _sizes(kernel: Kernel, operands: Tensors) -> list[int]:
    """The kernel's sizes, with the operands' symbols in place of the values that they were traced with."""
    sizes = list(kernel.sizes)
    for slot, tensor in reversed(list(zip(kernel.program.inputs, operands, strict=True))):
        for dim, size in zip(slot.dims, tensor.shape, strict=True):
            if dim and not isinstance(size, int):
                sizes[dim[0]] = size // math.prod(kernel.sizes[axis] for axis in dim[1:])
    return sizes


def _leaves(result: Any) -> tuple[list[Any], Any]:
    if type(result) is tuple and all(type(item) is StandIn for item in result):
        return list(result), None
    return flatten(result)


def _arguments(args: tuple[Any, ...], default_dtype: torch.dtype) -> tuple[Any, ...]:
    """The first step of every path. Being called through a run swaps its tensors for stand-ins."""
    return args


def trace(tree: Tree, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Traced:
    """It raises `Unsupported` for tensors that no kernel takes, and `FuseError` for code that none can do."""
    run, outer = Run(tree), local.run
    values = [*args, *kwargs.values()]
    places = [at for at, value in enumerate(values) if _holds_tensors(value)]
    stand_ins = run.call(_arguments, (tuple([values[at] for at in places]), torch.get_default_dtype()), {})
    for at, stand_in in zip(places, stand_ins, strict=True):
        values[at] = stand_in
    local.run = run
    try:
        result = function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
    finally:
        local.run = outer
    leaves = [result] if type(result) is StandIn else _leaves(result)[0]
    returned = tuple([leaf.ref for leaf in leaves if type(leaf) is StandIn])
    for leaf in leaves:
        if any(type(value) is StandIn for value in getattr(leaf, "__dict__", {}).values()):
            raise FuseError(
                f"a fused function returns tensors, or tuples, lists and dicts of them, not {type(leaf)}"
            )
    ending = run.step.after.get(returned) or tree.grow(run.step, returned, _ending(run, returned))
    return Traced(ending, run, result)


def _holds_tensors(value: Any) -> bool:
    if type(value) in (tuple, list):
        return bool(value) and all(isinstance(item, torch.Tensor) for item in value)
    return isinstance(value, torch.Tensor)


def _ending(run: Run, returned: Sequence[Ref]) -> Ending:
    path = run.step.path()
    given = [tensor.ref for step in path for tensor in step.given]
    entries = [entry for step in path for entry in step.entries]
    if not set(returned) <= {*given, *(ref for entry in entries for ref in entry.results)}:
        raise FuseError(ESCAPED)
    found = translate(given, entries, returned)
    text = recipe.write(entries, found.dims, len(found.sizes))
    return Ending(found, kernel_for(found.program, found.sizes, found.numbers, text))
