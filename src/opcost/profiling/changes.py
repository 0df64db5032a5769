"""Changes to a whole call that may make it faster. Each is applied for one run, and taken back after it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from opcost.lowering.fragment import map_leaves
from opcost.lowering.values import dtype_name
from opcost.runtime.call import Call
from opcost.torch_private.checkpointing import checkpoints_skipped
from opcost.trials.trial import Change

_FLAGS: tuple[str, ...] = ("fused", "foreach")  # An optimizer may have only one of them on.


@dataclass(frozen=True, kw_only=True)
class Proposal(Change):
    """A change that the user could make."""

    name: str  # In a word or two, such as "channels last".
    instruction: str  # What the user does to get it.


def channels_last(call: Call) -> Proposal:
    """The weights and the inputs that are images, laid out with the channels of a pixel side by side."""

    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor

    moved = []
    if any(tensor.dim() == 4 for tensor in call.state):
        moved.append("the model")
    if any(tensor.dim() == 4 for tensor in call.inputs):
        moved.append("the input")
    instruction = f"Move {' and '.join(moved) or 'the model'} .to(memory_format=torch.channels_last)"
    return Proposal(partial(_converted, call, convert), name="channels last", instruction=instruction)


def other_dtype(
    call: Call, old: torch.dtype, new: torch.dtype, device: torch.device, trains: bool
) -> Proposal:
    """The model in another dtype. To train in 16 bits, the weights stay as they are, under autocast."""
    name = dtype_name(new)
    if trains and old == torch.float32:
        instruction = f'Run the call under torch.autocast("{device.type}", {new})'
        applied = partial(_under_autocast, call, device, new)
        return Proposal(applied, changes_numbers=True, name=name, instruction=instruction)

    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(new) if tensor.is_floating_point() else tensor

    has_floats = any(tensor.is_floating_point() for tensor in call.inputs)
    moved = "the model and its inputs" if has_floats else "the model"
    instruction = f"Move {moved} .to({new})"
    return Proposal(
        partial(_converted, call, convert), changes_numbers=True, name=name, instruction=instruction
    )


def optimizer_flag(call: Call, optimizers: Sequence[Optimizer], flag: str) -> Proposal | None:
    """The optimizers that take ``fused`` or ``foreach``, with that turned on. None if none can gain."""
    chosen = [
        optimizer
        for optimizer in optimizers
        if flag in optimizer.defaults
        and not all(group.get(flag) or group.get("fused") for group in optimizer.param_groups)
    ]
    if not chosen:
        return None
    kinds = " and ".join(dict.fromkeys(type(optimizer).__name__ for optimizer in chosen))
    instruction = f"Pass {flag}=True to {kinds}"
    if flag == "fused" and any(group.get("foreach") for one in chosen for group in one.param_groups):
        instruction += ", in place of foreach=True"
    applied = partial(_with_flag, call, chosen, flag)
    return Proposal(applied, is_in_optimizer=True, name=f"{flag}=True", instruction=instruction)


def no_checkpoints(call: Call) -> Proposal:
    """The call with its activations kept, so that the backward pass needn't compute them again."""

    @contextmanager
    def applied() -> Iterator[Call]:
        with checkpoints_skipped():
            yield call

    return Proposal(applied, name="no checkpointing", instruction="Turn checkpointing off")


@dataclass(frozen=True)
class _WrappedCall(Call):
    """A call whose forward pass goes through ``wrapper``."""

    wrapper: Callable[[Call], Any] = Call.forward

    def forward(self) -> Any:
        return self.wrapper(self)


def _wrapped(call: Call, wrapper: Callable[[Call], Any]) -> Call:
    return _WrappedCall(call.model, call.args, call.kwargs, call.backward, call.called, wrapper)


@contextmanager
def _converted(call: Call, convert: Callable[[Tensor], Tensor]) -> Iterator[Call]:
    """Convert the weights as `Module.to` does. Converting the inputs is part of each run, and is timed."""

    def forward(call: Call) -> Any:
        args, kwargs = map_leaves(
            (call.args, call.kwargs), lambda v: convert(v) if isinstance(v, Tensor) else v
        )
        return Call.forward(replace(call, args=args, kwargs=kwargs))

    originals = [(tensor, tensor.data, tensor.grad if tensor.is_leaf else None) for tensor in call.state]
    try:
        for tensor, data, gradient in originals:
            tensor.data = convert(data)
            if gradient is not None:
                tensor.grad = convert(gradient)
        yield _wrapped(call, forward)
    finally:
        for tensor, data, gradient in originals:
            tensor.data = data
            if tensor.is_leaf:
                tensor.grad = gradient


@contextmanager
def _under_autocast(call: Call, device: torch.device, dtype: torch.dtype) -> Iterator[Call]:
    yield _wrapped(call, torch.autocast(device.type, dtype)(Call.forward))


@contextmanager
def _with_flag(call: Call, optimizers: Sequence[Optimizer], flag: str) -> Iterator[Call]:
    """Switch the optimizers to their "fused" or "foreach" form for the length of a `with` block."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    states = [item for optimizer in optimizers for item in optimizer.state.items() if "step" in item[1]]
    settings = [{key: group[key] for key in _FLAGS if key in group} for group in groups]
    counters = [state["step"] for _, state in states]
    try:
        for group, old in zip(groups, settings, strict=True):
            group.update({key: key == flag for key in old})
        if flag == "fused":  # A fused kernel counts on the device.
            for parameter, state in states:
                state["step"] = state["step"].to(parameter.device)
        yield call
    finally:
        for group, old in zip(groups, settings, strict=True):
            group.update(old)
        for (_, state), counter in zip(states, counters, strict=True):
            state["step"] = counter
