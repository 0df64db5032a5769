"""A program with its sizes and numbers, ready to be called on tensors under autograd.

Plain tensors take a short path, straight to the back end. Whenever a mode, a subclass, a transform
or a tracer is in play, the call goes through the operator `opcost::fused`, which they all can see.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from opcost.backends import Launch, backend_for, reference
from opcost.compiler.program import Program, parse
from opcost.compiler.training import Training, backward, training
from opcost.errors import OpcostError
from opcost.torch_private.kernels import (
    TRACING_TYPES,
    below_autograd,
    has_plain_memory,
    in_forward_mode,
    intercepted,
    transforms_active,
)

Tensors = Sequence[torch.Tensor]
PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))
KNOWN_TYPES = PLAIN_TYPES | set(TRACING_TYPES)


class ForwardModeError(OpcostError, NotImplementedError):
    """Forward-mode differentiation reached a compiled kernel."""


class Kernel:
    def __init__(self, program: Program, sizes: Sequence[int], numbers: Sequence[float], recipe: str) -> None:
        self.program, self.sizes, self.numbers, self.recipe = program, tuple(sizes), tuple(numbers), recipe
        self._launches: dict[Any, Launch | None] = {}
        self._trainers: dict[tuple[bool, ...], Trainer] = {}

    def __call__(self, tensors: Tensors) -> Tensors:
        if transforms_active():
            # Under vmap a tensor doesn't say whether the one inside it wants a gradient.
            return self.train(tensors, tuple(t.is_floating_point() for t in tensors), visibly=True)
        if intercepted() or not all(type(t) in PLAIN_TYPES and not t.is_meta for t in tensors):
            if all(type(t) in KNOWN_TYPES for t in tensors):
                return self.dispatch(tensors)
        needs = _needs(tensors)
        return self.train(tensors, needs) if needs else self.run(tensors)

    def dispatch(self, tensors: Tensors) -> Tensors:
        outputs: Tensors = torch.ops.opcost.fused.default(
            tensors, self.sizes, self.numbers, self.program.text, self.recipe
        )
        return outputs

    def train(self, tensors: Tensors, needs: tuple[bool, ...], visibly: bool = False) -> Tensors:
        """Run it and record it for backward; `visibly`, through the operator."""
        trainer = self._trainers.get(needs) or self._trainers.setdefault(needs, Trainer(self, needs))
        outputs: Tensors = (_Transformable if visibly else _Direct).apply(trainer, *tensors)
        return outputs[: len(self.program.outputs)]

    def launch_for(self, tensors: Tensors) -> Launch | None:
        """The back end's code for tensors laid out like these, if there is any."""
        key = tuple([(t.shape, t.stride(), t.dtype, t.device) for t in tensors])
        if key not in self._launches:
            # A kernel trusts its table, so this is all that stands between a wrong shape and memory.
            found = [(tuple(t.shape), t.dtype) for t in tensors]
            expected = [(slot.shape(self.sizes), getattr(torch, slot.dtype)) for slot in self.program.inputs]
            if found != expected:
                raise OpcostError(f"a kernel for {expected} was given {found}")
            device, *others = {t.device for t in tensors}
            prepare = None if others or 0 in self.sizes else backend_for(device)
            strides = [t.stride() for t in tensors]
            self._launches[key] = prepare and prepare(self.program, self.sizes, self.numbers, strides, device)
        return self._launches[key]

    def run(self, tensors: Tensors) -> Tensors:
        """Compute the outputs, with no autograd."""
        if all(type(t) in PLAIN_TYPES and has_plain_memory(t) for t in tensors):
            if launch := self.launch_for(tensors):
                return launch(tensors)
        device = _leading(tensors).device
        if device.type != "cpu" and any(map(_is_cpu_number, tensors)):
            # Unlike a copy, filling waits for nothing, and a CUDA graph can capture it.
            filled = [
                torch.full((), t.item(), dtype=t.dtype, device=device) if _is_cpu_number(t) else t
                for t in tensors
            ]
            return self.run(filled)
        return reference.run(self.program, self.sizes, self.numbers, tensors)

    def batched(self, size: int, dims: Sequence[int | None], tensors: Tensors) -> Tensors:
        """Its rule under vmap: the batch is one more axis."""
        program = self.program.batched(len(self.sizes), [dim is not None for dim in dims])
        moved = [t if dim is None else t.movedim(dim, 0) for t, dim in zip(tensors, dims, strict=True)]
        return kernel_for(program, (*self.sizes, size), self.numbers, self.recipe)(moved)


_cached = lru_cache(maxsize=1024)(
    lambda program, sizes, numbers, recipe, _: Kernel(program, sizes, numbers, recipe)
)


def kernel_for(program: Program, sizes: Sequence[int], numbers: Sequence[float], recipe: str) -> Kernel:
    if not all(isinstance(size, int) for size in sizes):  # symbolic sizes have no hash
        return Kernel(program, sizes, numbers, recipe)
    kernel: Kernel = _cached(program, tuple(sizes), tuple(numbers), recipe, repr(numbers))  # -0.0 isn't 0.0
    return kernel


def _is_cpu_number(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "cpu" and not tensor.dim()


def _leading(tensors: Tensors) -> torch.Tensor:
    """One on the kernel's device. As in torch, a CPU tensor with no dimensions goes with any."""
    return next((t for t in tensors if not _is_cpu_number(t)), tensors[0])


def _needs(tensors: Tensors) -> tuple[bool, ...]:
    """Which tensors want a gradient, or nothing if none does."""
    needs = tuple([t.requires_grad for t in tensors]) if torch.is_grad_enabled() else ()
    return needs if True in needs else ()


class Trainer:
    """A kernel's forward and backward kernels, for one choice of inputs that want gradients."""

    def __init__(self, kernel: Kernel, needs: tuple[bool, ...]) -> None:
        self.plan: Training = training(kernel.program, needs)
        self.forward = Kernel(self.plan.forward, kernel.sizes, kernel.numbers, kernel.recipe)
        self._backward: dict[Any, tuple[Kernel, tuple[int, ...]]] = {}

    def save(self, ctx: Any, inputs: Tensors, outputs: Tensors) -> None:
        both = (*inputs, *outputs)
        ctx.trainer = self
        ctx.save_for_backward(*[both[position] for position in self.plan.saved])
        ctx.set_materialize_grads(False)
        if False in self.plan.differentiable:
            flags = self.plan.differentiable
            ctx.mark_non_differentiable(*(t for t, flag in zip(outputs, flags, strict=True) if not flag))

    def gradients(self, ctx: Any, incoming: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        key = (ctx.needs_input_grad[1:], tuple([g is not None for g in incoming]))
        if key not in self._backward:
            program, positions = backward(self.plan, *key)
            self._backward[key] = Kernel(program, self.forward.sizes, self.forward.numbers, ""), positions
        kernel, positions = self._backward[key]
        result: list[torch.Tensor | None] = [None] * len(ctx.needs_input_grad)
        if positions:
            found = kernel([*ctx.saved_tensors, *[g for g in incoming if g is not None]])
            for position, gradient in zip(positions, found, strict=True):
                result[1 + position] = gradient
        return result


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> Any:
        return tuple(ctx.trainer.gradients(ctx, incoming))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise ForwardModeError("opcost's kernels have no forward-mode derivative here: use reverse mode")


class _Direct(_Differentiable):
    @staticmethod
    def forward(ctx: Any, trainer: Trainer, *tensors: torch.Tensor) -> Any:
        outputs = tuple(trainer.forward.run(tensors))
        trainer.save(ctx, tensors, outputs)
        return outputs


class _Transformable(_Differentiable):
    """The form that torch.func needs. It costs more for each call."""

    @staticmethod
    def forward(trainer: Trainer, *tensors: torch.Tensor) -> Any:
        with below_autograd():
            return tuple(trainer.forward.dispatch(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        inputs[0].save(ctx, inputs[1:], output)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], trainer: Trainer, *tensors: torch.Tensor) -> Any:
        outputs = tuple(trainer.forward.batched(info.batch_size, dims[1:], tensors))
        return outputs, (0,) * len(outputs)


def _from_operator(sizes: Sequence[int], numbers: Sequence[float], program: str, recipe: str) -> Kernel:
    return kernel_for(parse(program), sizes, numbers, recipe)


def _with_autograd(tensors: Tensors, *description: Any) -> list[torch.Tensor]:
    kernel, needs = _from_operator(*description), _needs(tensors)
    if needs or in_forward_mode():
        return list(kernel.train(tensors, needs or (False,) * len(tensors), visibly=True))
    with below_autograd():
        return list(kernel.dispatch(tensors))


def _shapes(
    tensors: Tensors, sizes: Sequence[int], numbers: Any, program: str, recipe: str
) -> list[torch.Tensor]:
    like = _leading(tensors)
    return [
        like.new_empty_strided(slot.shape(sizes), slot.strides(sizes), dtype=getattr(torch, slot.dtype))
        for slot in parse(program).outputs
    ]


def _vmap(info: Any, dims: tuple[Any, ...], tensors: Tensors, *description: Any) -> Any:
    outputs = list(_from_operator(*description).batched(info.batch_size, dims[0], tensors))
    return outputs, [0] * len(outputs)


_library = torch.library.Library("opcost", "DEF")
_library.define(
    "fused(Tensor[] inputs, SymInt[] sizes, float[] numbers, str program, str recipe) -> Tensor[]"
)
_library.impl(
    "fused", lambda tensors, *rest: list(_from_operator(*rest).run(tensors)), "CompositeExplicitAutograd"
)
_library.impl("fused", _with_autograd, "Autograd")
torch.library.register_fake("opcost::fused", _shapes, lib=_library)
torch.library.register_vmap("opcost::fused", _vmap, lib=_library)
