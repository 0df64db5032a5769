"""Run a kernel under autograd: what its forward saves, and the kernel that computes its gradients.

On small tensors these Python calls cost as much as the kernels, so each decision is taken once and kept.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import repeat
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import torch

from opcost.backends import index_maps
from opcost.compiler.graph import SCANS
from opcost.compiler.program import Program
from opcost.compiler.training import backward, scan_gradient, training
from opcost.errors import OpcostError
from opcost.torch_private.compiled import hidden_from_dynamo
from opcost.torch_private.kernels import below_autograd, raw_apply

TensorSequence = Sequence[torch.Tensor]
Runner = Callable[[TensorSequence], TensorSequence]
Picker = Callable[[Sequence[Any]], Any]
IS_POSITIONS = "_opcost_positions"
"""The attribute that marks an `arange` from which kernels read their positions."""


class ForwardModeError(OpcostError, NotImplementedError):
    """Forward-mode differentiation reached a compiled kernel."""


class HasProgram(Protocol):
    """What this module needs of a `Kernel`."""

    program: Program

    def with_program(self, program: Program, is_gradient: bool) -> Any: ...


def picker(positions: Sequence[int]) -> Picker:
    """Make a function that picks a tuple's items at these positions. It is quicker than a loop."""
    if len(positions) > 1:
        return itemgetter(*positions)
    if not positions:
        return itemgetter(slice(0))
    [at] = positions
    return itemgetter(slice(at, None if at == -1 else at + 1))


class _BackwardPass(NamedTuple):
    """Backward for one choice of gradients that arrive and gradients that are wanted."""

    pick_incoming: Picker
    run: Runner
    """`run` takes the saved tensors and the incoming gradients, and computes the new gradients."""
    pick_gradients: Picker
    """`pick_gradients` takes all of those tensors followed by a None, and gives what autograd expects."""


class AutogradKernel:
    """A kernel's forward and backward kernels, for one choice of inputs that need a gradient."""

    def __init__(self, kernel: HasProgram, needs_input_grad: tuple[bool, ...]) -> None:
        self._plan = training(kernel.program, needs_input_grad)
        self.forward = kernel.with_program(self._plan.forward, False)
        self.results = len(kernel.program.outputs)
        """How many of the forward outputs are results. The rest are statistics and copies for backward."""
        self.pick_saved = self._with_copies(picker(self._plan.saved))
        self.constant_outputs = [at for at, flag in enumerate(self._plan.differentiable) if not flag]
        self.backward_passes: dict[Any, _BackwardPass] = {}

    def record(self, run: Runner, tensors: TensorSequence) -> TensorSequence:
        """Call `run`, a launch of the forward kernel, as one node of autograd's graph."""
        outputs: TensorSequence = _apply_directly((self, run), *self._without_unreached(tensors))
        return outputs[: self.results]

    def record_unguarded(self, tensors: TensorSequence) -> TensorSequence:
        """Record a call as `record` does, for tensors for which no launch has been chosen."""
        outputs: TensorSequence = _DirectFunction.apply(
            (self, self.forward.run), *self._without_unreached(tensors)
        )
        return outputs[: self.results]

    def record_visibly(self, tensors: TensorSequence) -> TensorSequence:
        """Record a call that runs as the operator `opcost::fused`, which modes and transforms can see."""
        outputs: TensorSequence = _TransformableFunction.apply(self, *self._without_unreached(tensors))
        return outputs[: self.results]

    def derive(self, key: Any, needs_input_grad: tuple[bool, ...], incoming: Sequence[Any]) -> _BackwardPass:
        """Make the backward pass for a call, and keep it under `key`."""
        present = [at for at, gradient in enumerate(incoming) if gradient is not None]
        flags = tuple(at in present for at in range(len(incoming)))
        program, sources = backward(self._plan, needs_input_grad[1:], flags)
        run: Runner = self.forward.with_program(program, True).__call__ if sources else lambda _: ()
        pick_incoming = self._with_scans(picker(present), present)
        places = {at: len(program.inputs) + output for at, output in sources.items()}
        pick_gradients = picker([-1, *(places.get(at, -1) for at in range(len(needs_input_grad) - 1))])
        found = _BackwardPass(pick_incoming, run, self._with_index_maps(pick_gradients, list(sources)))
        return self.backward_passes.setdefault(key, found)

    def _with_copies(self, pick: Picker) -> Picker:
        """Copy each saved input that the caller may overwrite. The kernel has copied the full-size ones."""
        copied = [at in self._plan.forward.unsaved for at in self._plan.saved]

        def pick_and_copy(tensors: Sequence[Any]) -> Any:
            with torch.enable_grad():  # A second derivative flows through the copy.
                return [x.clone() if flag else x for x, flag in zip(pick(tensors), copied, strict=True)]

        return pick_and_copy if any(copied) else pick

    def _without_unreached(self, tensors: TensorSequence) -> TensorSequence:
        """Detach the inputs that get no gradient, or a backward pass would go on to free their graphs."""
        unreached = self._plan.unreached
        if not unreached:
            return tensors
        return [x.detach() if at in unreached else x for at, x in enumerate(tensors)]

    def _with_scans(self, pick: Picker, present: Sequence[int]) -> Picker:
        """Sum the incoming gradient of each running sum in the other direction, before backward."""
        program = self._plan.forward
        scans = {
            number: self.forward.with_program(scan_gradient(program.outputs[at], program.results[at]), True)
            for number, at in enumerate(present)
            if program.results[at].op in SCANS
        }

        def pick_and_sum(incoming: Sequence[Any]) -> Any:
            return [scans[at]((g,))[0] if at in scans else g for at, g in enumerate(pick(incoming))]

        return pick_and_sum if scans else pick

    def _with_index_maps(self, pick: Picker, wanted: Sequence[int]) -> Picker:
        """Move the gradient of each padded, rolled, pooled or gathered input back to its real shape."""
        inputs, numbers = self._plan.forward.inputs, self.forward.numbers
        maps = {at: index_map for at in wanted if (index_map := inputs[at].index_map)}

        def pick_and_move(tensors: Sequence[Any]) -> Any:
            gradients, saved = list(pick(tensors)), dict(zip(self._plan.saved, tensors, strict=False))
            for at, index_map in maps.items():
                gradients[1 + at] = index_maps.gradient(index_map, gradients[1 + at], numbers, saved)
            return tuple(gradients)

        return pick_and_move if maps else pick


def _save(ctx: Any, kernel: AutogradKernel, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
    """Save on autograd's context what backward needs, and mark the outputs that have no gradient."""
    ctx.kernel, saved = kernel, kernel.pick_saved(inputs + outputs)
    if all(map(hasattr, saved, repeat(IS_POSITIONS))):
        ctx.constants = saved  # Eager saves nothing here, and so allows any number of backward passes.
    else:
        ctx.constants = None
        ctx.save_for_backward(*saved)
    ctx.set_materialize_grads(False)
    if kernel.constant_outputs:
        ctx.mark_non_differentiable(*[outputs[at] for at in kernel.constant_outputs])


class _KernelFunction(torch.autograd.Function):
    """The backward of both forms of the function. Forward's first argument is no tensor, so it gets None."""

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> Any:
        kernel, key = ctx.kernel, (ctx.needs_input_grad, *map(type, incoming))
        found = kernel.backward_passes.get(key) or kernel.derive(key, key[0], incoming)
        pick_incoming, run, pick_gradients = found
        saved = ctx.saved_tensors if ctx.constants is None else ctx.constants
        tensors = (*saved, *pick_incoming(incoming))
        return pick_gradients((*tensors, *run(tensors), None))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise ForwardModeError("opcost's kernels have no forward-mode derivative here: use reverse mode")


class _DirectFunction(_KernelFunction):
    """The quick form, for plain tensors that nothing watches."""

    @staticmethod
    def forward(ctx: Any, launch: tuple[AutogradKernel, Runner], *tensors: torch.Tensor) -> Any:
        kernel, run = launch
        _save(ctx, kernel, tensors, outputs := tuple(run(tensors)))
        return outputs


_apply_directly = raw_apply(_DirectFunction)


class _TransformableFunction(_KernelFunction):
    """The form that torch.func needs. It costs more for each call."""

    @staticmethod
    def forward(kernel: AutogradKernel, *tensors: torch.Tensor) -> Any:
        with below_autograd():
            return tuple(kernel.forward.dispatch(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        _save(ctx, inputs[0], inputs[1:], output)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], kernel: AutogradKernel, *tensors: torch.Tensor) -> Any:
        outputs = tuple(kernel.forward.batched(info.batch_size, dims[1:], tensors))
        return outputs, (0,) * len(outputs)
