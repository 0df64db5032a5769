"""A program with its sizes and numbers, ready to be called on tensors under autograd.

Plain tensors take a short path, straight to the back end. Whenever a mode, a subclass, a transform
or a tracer is in play, the call goes through the operator `opcost::fused`, which they all can see.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from opcost.backends import Launch, backend_for, index_maps, reference
from opcost.compiler.graph import SCANS
from opcost.compiler.program import Program, parse
from opcost.compiler.training import Training, backward, scan_gradient, training
from opcost.errors import OpcostError
from opcost.torch_private.kernels import (
    TRACING_TYPES,
    bare_apply,
    below_autograd,
    has_plain_memory,
    in_forward_mode,
    intercepted,
    matcher,
    plain_grad_mode,
    transforms_active,
)

Tensors = Sequence[torch.Tensor]
Runner = Callable[[Tensors], Tensors]
MAX_ROUTES = 8
PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))
KNOWN_TYPES = PLAIN_TYPES | set(TRACING_TYPES)


class ForwardModeError(OpcostError, NotImplementedError):
    """Forward-mode differentiation reached a compiled kernel."""


class Route(NamedTuple):
    """The short path for one kind of call, with every decision already taken."""

    recording: bool
    matches: Callable[..., bool]
    run: Runner


class Kernel:
    def __init__(self, program: Program, sizes: Sequence[int], numbers: Sequence[float], recipe: str) -> None:
        self.program, self.sizes, self.numbers, self.recipe = program, tuple(sizes), tuple(numbers), recipe
        self._launches: dict[Any, Launch | None] = {}
        self._trainers: dict[tuple[bool, ...], Trainer] = {}
        self._routes: tuple[Route, ...] = ()

    def __call__(self, tensors: Tensors) -> Tensors:
        state = plain_grad_mode()
        for recording, matches, run in self._routes:
            if state is recording and matches(*tensors):
                return run(tensors)
        if route := self.route(tensors):
            self._routes = (route, *self._routes[: MAX_ROUTES - 1])
            return route.run(tensors)
        if transforms_active():
            # Under vmap a tensor doesn't say whether the one inside it wants a gradient.
            return self.train(tensors, tuple(t.is_floating_point() for t in tensors), visibly=True)
        plain = not intercepted() and all(type(t) in PLAIN_TYPES and not t.is_meta for t in tensors)
        if not plain and all(type(t) in KNOWN_TYPES for t in tensors):
            return self.dispatch(tensors)
        needs = _needs(tensors)
        return self.train(tensors, needs) if needs else self.run(tensors)

    def route(self, tensors: Tensors) -> Route | None:
        """For calls like this one, if nothing watches it and a back end takes its tensors."""
        recording = plain_grad_mode()
        if recording is None or transforms_active() or len(set(map(id, tensors))) < len(tensors):
            return None
        if not _in_plain_memory(tensors):
            return None
        needs = _needs(tensors)
        launch = (self._trainer(needs).forward if needs else self).launch_for(tensors)
        if launch is None:
            return None
        run: Runner = launch.__call__  # bound, it is quicker to call than the object
        return Route(recording, matcher(tensors), partial(self._trainer(needs).record, run) if needs else run)

    def dispatch(self, tensors: Tensors) -> Tensors:
        outputs: Tensors = torch.ops.opcost.fused.default(
            tensors, self.sizes, self.numbers, self.program.text, self.recipe
        )
        return outputs

    def _trainer(self, needs: tuple[bool, ...]) -> Trainer:
        return self._trainers.get(needs) or self._trainers.setdefault(needs, Trainer(self, needs))

    def train(self, tensors: Tensors, needs: tuple[bool, ...], visibly: bool = False) -> Tensors:
        """Run it and record it for backward; `visibly`, through the operator."""
        trainer = self._trainer(needs)
        outputs: Tensors = (
            _Transformable.apply(trainer, *tensors)
            if visibly
            else _Direct.apply((trainer, trainer.forward.run), *tensors)
        )
        return outputs[: trainer.results]

    def launch_for(self, tensors: Tensors) -> Launch | None:
        """The back end's code for tensors laid out like these, if there is any."""
        key = tuple([(t.shape, t.stride(), t.dtype, t.device) for t in tensors])
        if key not in self._launches:
            # A kernel trusts its table, so this is all that stands between a wrong shape and memory.
            found = [(tuple(t.shape), t.dtype) for t in tensors]
            expected = [
                (slot.source_shape(self.sizes, self.numbers), getattr(torch, slot.dtype))
                for slot in self.program.inputs
            ]
            if found != expected:
                raise OpcostError(f"a kernel for {expected} was given {found}")
            device, *others = {t.device for t in tensors}
            prepare = None if others or 0 in self.sizes else backend_for(device)
            strides = [t.stride() for t in tensors]
            self._launches[key] = prepare and prepare(self.program, self.sizes, self.numbers, strides, device)
        return self._launches[key]

    def run(self, tensors: Tensors) -> Tensors:
        """Compute the outputs, with no autograd."""
        if _in_plain_memory(tensors) and (launch := self.launch_for(tensors)):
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
        marked = [dim is not None for dim in dims]
        moved = [t if dim is None else t.movedim(dim, 0) for t, dim in zip(tensors, dims, strict=True)]
        for at, slot in enumerate(self.program.inputs):
            index = slot.index_map.index if slot.index_map else None
            if index is not None and marked[index] and not marked[at]:  # A gather varies with its indices.
                marked[at], moved[at] = True, moved[at].expand(size, *moved[at].shape)
        program = self.program.batched(len(self.sizes), marked)
        return kernel_for(program, (*self.sizes, size), self.numbers, self.recipe)(moved)


_cached = lru_cache(maxsize=1024)(
    lambda program, sizes, numbers, recipe, _: Kernel(program, sizes, numbers, recipe)
)


def kernel_for(program: Program, sizes: Sequence[int], numbers: Sequence[float], recipe: str) -> Kernel:
    if not all(isinstance(size, int) for size in sizes):  # symbolic sizes have no hash
        return Kernel(program, sizes, numbers, recipe)
    kernel: Kernel = _cached(program, tuple(sizes), tuple(numbers), recipe, repr(numbers))  # -0.0 isn't 0.0
    return kernel


def _in_plain_memory(tensors: Tensors) -> bool:
    return all(type(t) in PLAIN_TYPES and has_plain_memory(t) for t in tensors)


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
        self.results = len(kernel.program.outputs)
        """The outputs after these are statistics for backward."""
        self._constant = [at for at, flag in enumerate(self.plan.differentiable) if not flag]
        self._backward: dict[Any, tuple[Kernel | None, dict[int, int]]] = {}
        program = kernel.program
        self._scans = {
            at: Kernel(scan_gradient(program.outputs[at], node), kernel.sizes, (), "")
            for at, node in enumerate(program.results)
            if node.op in SCANS
        }
        self._index_maps = {at: slot.index_map for at, slot in enumerate(program.inputs) if slot.index_map}

    def record(self, run: Runner, tensors: Tensors) -> Tensors:
        outputs: Tensors = _apply_directly((self, run), *tensors)
        return outputs[: self.results]

    def save(self, ctx: Any, inputs: tuple[torch.Tensor, ...], outputs: tuple[torch.Tensor, ...]) -> None:
        ctx.trainer = self
        ctx.save_for_backward(*map((inputs + outputs).__getitem__, self.plan.saved))
        ctx.set_materialize_grads(False)
        if self._constant:
            ctx.mark_non_differentiable(*[outputs[at] for at in self._constant])

    def gradients(self, ctx: Any, incoming: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        """Run backward. The result has a place for the function's first argument, and one for each tensor."""
        if self._scans:
            incoming = [
                self._scans[at]((gradient,))[0] if at in self._scans and gradient is not None else gradient
                for at, gradient in enumerate(incoming)
            ]
        needs, present, given = ctx.needs_input_grad, [], []
        for gradient in incoming:
            present.append(gradient is not None)
            if gradient is not None:
                given.append(gradient)
        key = (needs, *present)
        kernel, sources = self._backward.get(key) or self._derive(key)
        result: list[Any] = [None] * len(needs)
        if sources:
            tensors = (*ctx.saved_tensors, *given)
            tensors = (*tensors, *kernel(tensors)) if kernel else tensors
            for at, source in sources.items():
                result[1 + at] = tensors[source]
            for at, index_map in self._index_maps.items():
                if at in sources:
                    saved = dict(zip(self.plan.saved, tensors, strict=False))
                    result[1 + at] = index_maps.gradient(
                        index_map, result[1 + at], self.forward.numbers, saved
                    )
        return result

    def _derive(self, key: tuple[Any, ...]) -> tuple[Kernel | None, dict[int, int]]:
        program, sources = backward(self.plan, key[0][1:], key[1:])
        kernel = Kernel(program, self.forward.sizes, self.forward.numbers, "") if program.outputs else None
        return self._backward.setdefault(key, (kernel, sources))


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> Any:
        return tuple(ctx.trainer.gradients(ctx, incoming))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise ForwardModeError("opcost's kernels have no forward-mode derivative here: use reverse mode")


class _Direct(_Differentiable):
    @staticmethod
    def forward(ctx: Any, how: tuple[Trainer, Runner], *tensors: torch.Tensor) -> Any:
        trainer, run = how
        outputs = tuple(run(tensors))
        trainer.save(ctx, tensors, outputs)
        return outputs


_apply_directly = bare_apply(_Direct)


class _Transformable(_Differentiable):
    """The form that torch.func needs. It costs more for each call."""

    @staticmethod
    def forward(trainer: Trainer, *tensors: torch.Tensor) -> Any:
        with below_autograd():
            return tuple(trainer.forward.dispatch(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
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
