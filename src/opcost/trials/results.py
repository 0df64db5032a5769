"""Recording all that one run of a call computes: its outputs, its gradients and the state that it changes."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opcost.measure.agreement import random_like
from opcost.runtime.call import Call
from opcost.runtime.snapshot import Snapshot
from opcost.runtime.tensors import named_tensors, on_gradient
from opcost.torch_private.dispatch import unobserved
from opcost.torch_private.module_state import calls_wrapped, own_attributes, own_buffers
from opcost.torch_private.tensor_state import version_of
from opcost.trials.discovery import Participants
from opcost.trials.values import Value, copy_of, held_data, held_tensors, is_object, parts_of

# A function's first calls of modules are recorded too. Generation makes one for each token.
_FEWEST_CALLS, _BYTES_OF_CALLS = 3, 64 << 20


class Role(Enum):
    """What a recorded value is to the call."""

    OUTPUT = "outputs"
    ARGUMENT = "arguments"
    BUFFER = "buffers"
    GRADIENT = "gradients"
    UPDATE = "weight updates"
    STORED = "stored results"
    RANDOM = "random numbers"


class Key(NamedTuple):
    """The name of a recorded value."""

    role: Role
    name: str
    is_optional: bool = False
    """Whether a run may lack the value. An attribute may be a cache, which only some runs fill."""
    is_opaque: bool = False
    """Whether the value is an object in which no data was found, so that only its class is compared."""


Values = dict[Key, Value]


class ModuleCall(NamedTuple):
    """One call that a function made of a module."""

    inputs: Values
    outputs: Values


@dataclass
class Results:
    """Copies of what one run computed."""

    calls: list[ModuleCall] = field(default_factory=list)
    values: Values = field(default_factory=dict)
    unchanged: dict[Key, Tensor] = field(default_factory=dict)
    """The state that the run left alone, which isn't copied."""


class Recorder:
    """Records runs of a call, which must start from the snapshot's state."""

    def __init__(self, participants: Participants, snapshot: Snapshot, with_generator: bool) -> None:
        """``with_generator`` also records where a run leaves torch's random generator."""
        self._with_generator = with_generator
        self._participants, self._snapshot = participants, snapshot
        self._names = participants.names()
        self.weights: dict[Tensor, str] = {}
        for module, name in self._names.items():
            for path, weight in module.named_parameters(name, recurse=False):
                self.weights.setdefault(weight, path)
        for optimizer in participants.optimizers:
            for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
                self.weights.setdefault(weight, f"parameter {len(self.weights)}")

    def record(self, call: Call, with_updates: bool) -> Results:
        """Run a call once. ``with_updates`` records the weights that its optimizers leave."""
        results = Results()
        before = {key: (tensor, version_of(tensor)) for key, tensor in self._state(call)}
        with call.grad_mode(), self._first_gradients(call) as gradients:
            with self._noting_calls(results.calls):
                output = call.forward()
            results.values |= _outputs(output, "output")
            if call.backward:
                roots, _ = call.roots(output)
                with unobserved():
                    incoming = random_like(roots)
                torch.autograd.backward(roots, incoming)
        with unobserved():
            for key, tensor in self._state(call):
                old, version = before.get(key, (None, 0))
                if old is tensor and version == version_of(tensor) and not self._snapshot.is_written(tensor):
                    results.unchanged[key] = tensor
                else:
                    results.values[key] = copy_of(tensor)
            results.values |= gradients
            if self._with_generator:
                state = zlib.crc32(torch.get_rng_state().numpy().tobytes())
                results.values[Key(Role.RANDOM, "the state of torch's generator")] = f"{state:08x}"
            if with_updates:
                for weight, name in self.weights.items():
                    if (start := self._snapshot.saved_values(weight)) is not None:
                        results.values[Key(Role.UPDATE, name)] = weight.detach() - start
        return results

    def _state(self, call: Call) -> Iterator[tuple[Key, Tensor]]:
        """Yield the tensors of the arguments and the modules. Weights that train are judged by gradients."""
        for name, tensor in _arguments(call.args, call.kwargs):
            yield Key(Role.ARGUMENT, name, is_optional=True), tensor
        for module, prefix in self._names.items():
            for name, value in (*own_buffers(module), *own_attributes(module)):
                if isinstance(value, Tensor | list | tuple | dict):
                    for path, tensor in held_tensors(value, f"{prefix}.{name}".lstrip("."), depth=0):
                        yield Key(Role.BUFFER, path, is_optional=True), tensor
        if self._participants.is_training_step:
            return
        yield from ((Key(Role.BUFFER, name), weight) for weight, name in self.weights.items())
        for name, value, _ in self._snapshot.objects.variables:  # A hook may keep features in a global.
            if isinstance(value, list | dict):
                for path, tensor in held_tensors(value, name, depth=0):
                    yield Key(Role.STORED, path, is_optional=True), tensor

    @contextmanager
    def _first_gradients(self, call: Call) -> Iterator[Values]:
        """Copy the first gradient that reaches each weight and argument, as a step clears ``.grad``."""
        gradients: Values = {}

        def keep(key: Key, gradient: Tensor | None) -> None:
            if isinstance(gradients[key], str) and gradient is not None:
                with unobserved():
                    gradients[key] = copy_of(gradient.detach())

        named = [(name, weight) for weight, name in self.weights.items()]
        named += _arguments(call.args, call.kwargs)
        with ExitStack() as hooks:
            for name, tensor in named:
                if self._participants.trains and tensor.requires_grad:
                    key = Key(Role.GRADIENT, f"the gradient of {name}")
                    gradients[key] = copy_of(None)
                    hooks.enter_context(on_gradient(tensor, partial(keep, key)))
            yield gradients

    @contextmanager
    def _noting_calls(self, calls: list[ModuleCall]) -> Iterator[None]:
        """Add to ``calls`` those that a function makes of modules, until they fill their share of memory."""
        thread = get_ident()
        is_inside = False
        size = 0

        def around(module: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            nonlocal is_inside, size
            is_full = len(calls) >= _FEWEST_CALLS and size > _BYTES_OF_CALLS
            if is_inside or is_full or get_ident() != thread:
                return run(*args, **kwargs)
            with unobserved():
                given = enumerate(tensor for _, tensor in named_tensors((args, kwargs)))
                inputs = {Key(Role.ARGUMENT, str(index)): copy_of(tensor) for index, tensor in given}
            is_inside = True
            try:
                output = run(*args, **kwargs)
            finally:
                is_inside = False
            name = f"{self._names[module] or type(module).__name__}(...)"
            calls.append(ModuleCall(inputs, _outputs(output, name)))
            size += sum(v.nbytes for values in calls[-1] for v in values.values() if isinstance(v, Tensor))
            return output

        modules = self._participants.outermost
        if self._participants.call.model in modules:  # Its one call is the run itself.
            modules = []
        with calls_wrapped(modules, around):
            yield


def _arguments(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[tuple[str, Tensor]]:
    return [*held_tensors(args, "args"), *held_tensors(kwargs, "kwargs")]


def _outputs(output: object, path: str) -> Values:
    values: Values = {}
    with unobserved():
        for name, part in parts_of(output, path):
            if not is_object(part):
                values[Key(Role.OUTPUT, name)] = copy_of(part)
                continue
            held = dict(held_data(part, name))
            values[Key(Role.OUTPUT, name, is_opaque=not held)] = copy_of(part)
            for inner, data in held.items():
                values[Key(Role.OUTPUT, inner, is_optional=True)] = copy_of(data)
    return values
