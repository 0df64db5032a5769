"""Repeating the user's call without leaving a trace, and checking its results against the original's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from opcost.acceleration.discovery import CallStructure
from opcost.acceleration.forwards import GraphForward
from opcost.acceleration.optimizers import optimizers_saved_in, save_weights
from opcost.measure import agreement
from opcost.runtime.observer import compiled_code_running_eagerly
from opcost.runtime.snapshot import Snapshot
from opcost.runtime.tensors import is_strided, named_tensors
from opcost.torch_private.dispatch import unobserved
from opcost.torch_private.kernels import any_autocast

_MOST_CALLS = 3  # of outermost modules, whose results are compared. Generation makes one for each token.


class _ModuleCall(NamedTuple):
    integers: list[Tensor]
    """The call's inputs that aren't floats, such as tokens."""
    outputs: list[Tensor]


class RunOutputs(NamedTuple):
    """Copies of what one run computed."""

    calls: list[_ModuleCall]
    tensors: list[Tensor]
    """The model's floating-point outputs, and then its inputs."""
    buffers: list[Tensor]
    gradients: list[Tensor | None]


def _copies(value: Any, floats: bool) -> list[Tensor]:
    with unobserved():
        tensors = (t for _, t in named_tensors(value) if not t.is_nested)
        return [t.detach().clone() for t in tensors if (t.is_floating_point() or t.is_complex()) == floats]


class CheckedCall:
    """The user's call with the original's outputs. Every run starts from the state in which this was made.

    Make it once the model holds no earlier graphs.
    """

    def __init__(self, structure: CallStructure) -> None:
        """Save the model's state, and run the original once to record the results that are expected."""
        self.structure, self.modules = structure, structure.modules
        # A training step runs its own backward pass.
        self.call = replace(structure.call, backward=False) if structure.is_training_step else structure.call
        self.weights = [p for module in self.modules for p in module.parameters(recurse=False)]
        self._calls: list[_ModuleCall] = []
        self._ran_narrow = False  # Whether a module ran under an autocast that the call itself turned on.
        self._optimizers: set[Optimizer] = set()
        self._snapshot = Snapshot(self.call)
        if structure.is_training_step:
            save_weights(self._snapshot, self.modules)
        with compiled_code_running_eagerly(), self._snapshot.watching():
            self.expected = self._original_outputs()

    @property
    def trains(self) -> bool:
        """Whether a run has a backward pass."""
        return self.structure.is_training_step or bool(self.call.backward)

    @property
    def device(self) -> torch.device:
        """Where the work is. A model on a GPU has some tensors on the CPU too."""
        tensors = (*self.call.inputs, *self.expected.tensors, *self.expected.buffers, *self.weights)
        return next((t.device for t in tensors if not (t.is_cpu or t.is_meta)), torch.device("cpu"))

    def is_repeatable(self) -> bool:
        """Run the original again, and tell whether it agrees with itself."""
        return not self.difference(self._original_outputs())

    def reset(self) -> None:
        """Go back to the state that every run starts from."""
        self._snapshot.restore()
        self._snapshot.clear_gradients()

    @contextmanager
    def running(self, forwards: Sequence[GraphForward]) -> Iterator[None]:
        """Install these forwards for the block, and restore everything on leaving it."""
        try:
            self._snapshot.clear_gradients()
            for forward in forwards:
                forward.install()
            with optimizers_saved_in(self._snapshot, self._optimizers):
                yield
        finally:
            for forward in forwards:
                forward.remove()
            self._snapshot.restore()

    def outputs(self, forwards: Sequence[GraphForward]) -> RunOutputs:
        """Run the call once with these forwards."""
        self._calls = []
        leaves = [t for t in (*self.weights, *self.call.inputs) if t.requires_grad and t.is_leaf]
        with self.running(forwards), self.call.grad_mode():
            with (
                self._noting_calls(forwards),
                _first_gradients(leaves * self.structure.is_training_step) as gradients,
            ):
                output = self.call.forward()
            buffers = [buffer for module in self.modules for buffer in module.buffers(recurse=False)]
            tensors = _copies((output, self.call.inputs), floats=True)
            buffers = _copies(list(filter(is_strided, buffers)), floats=True)
            if self.call.backward:
                roots, _ = self.call.roots(output)
                torch.autograd.backward(roots, agreement.random_like(roots))
                gradients = [leaf.grad for leaf in leaves if leaf.is_leaf]
            return RunOutputs(self._calls, tensors, buffers, gradients)

    def difference(self, actual: RunOutputs) -> str:
        """What differs from the original's run: "outputs", "buffers", "gradients", or "" for nothing."""
        expected = self.expected
        has_narrow = agreement.is_narrow([*expected.tensors, *expected.buffers, *self.weights])
        narrow = any_autocast() or self._ran_narrow or has_narrow
        pairs = []
        for theirs, ours in zip(expected.calls, actual.calls, strict=False):
            # Rounding can tip the choice of a token, and then all later calls differ with good reason.
            if not agreement.agree(theirs.integers, ours.integers):
                break
            pairs.append(("outputs", theirs.outputs, ours.outputs))
        else:
            pairs.append(("outputs", expected.tensors, actual.tensors))
            pairs.append(("buffers", expected.buffers, actual.buffers))
        for name, wanted, found in pairs:
            if not agreement.agree(wanted, found, narrow=narrow):
                return name
        same = agreement.agree(expected.gradients, actual.gradients, narrow=narrow, gradients=True)
        return "" if same else "gradients"

    def _original_outputs(self) -> RunOutputs:
        return self.outputs([GraphForward(root, None) for root in self.structure.roots])

    @contextmanager
    def _noting_calls(self, forwards: Sequence[GraphForward]) -> Iterator[None]:
        try:
            for forward in forwards:
                forward.on_result = self._note_call if forward.module in self.structure.roots else None
            yield
        finally:
            for forward in forwards:
                forward.on_result = None

    def _note_call(self, args: Any, kwargs: Any, output: Any) -> None:
        self._ran_narrow = self._ran_narrow or any_autocast()
        if len(self._calls) < _MOST_CALLS:
            self._calls.append(
                _ModuleCall(_copies((args, kwargs), floats=False), _copies(output, floats=True))
            )


@contextmanager
def _first_gradients(leaves: Sequence[Tensor]) -> Iterator[list[Tensor | None]]:
    """Copy the first gradient that reaches each leaf inside the block, as a step clears ``.grad`` itself."""
    gradients: list[Tensor | None] = [None] * len(leaves)

    def keep(index: int, gradient: Tensor | None) -> None:
        if gradients[index] is None and gradient is not None:
            with unobserved():
                gradients[index] = gradient.detach().clone()

    with ExitStack() as hooks:
        for index, leaf in enumerate(leaves):
            hooks.enter_context(leaf.register_hook(partial(keep, index)))
        yield gradients
