"""Checking and timing a change to the whole call, on the user's own inputs, leaving no trace."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from opcost.lowering.fragment import map_leaves
from opcost.measure.agreement import agree, is_narrow, random_like
from opcost.measure.timers import Timer, Timing, TimingPair, take_turns
from opcost.profiling.changes import Change
from opcost.runtime.call import Call
from opcost.runtime.snapshot import Snapshot
from opcost.runtime.tensors import is_strided, named_tensors, tensors_in
from opcost.torch_private import dispatch
from opcost.torch_private.dispatch import Args, Kwargs, Operator

# Until timing has taken so many seconds, so many rounds are wanted of a change that may be a gain.
_ROUNDS = ((0.5, 25), (4.0, 9), (20.0, 5), (math.inf, 3))
# A change that is so many times slower gets no further round, once timing has taken so many seconds. Before
# then, one interruption would be enough to dismiss a change that is ten times as fast.
_HOPELESS, _HOPELESS_SECONDS = 1.5, 4.0
_CLEAR = 1.5  # A change that is so many times faster in each of three rounds needs no more.

_Applied = Callable[[], AbstractContextManager[Call]]


@dataclass
class _Results:
    """The outputs, gradients and weight updates of one run."""

    outputs: list[Tensor] = field(default_factory=list)
    gradients: list[Tensor | None] = field(default_factory=list)
    updates: list[Tensor] = field(default_factory=list)  # What the optimizers added to the parameters.
    ran_narrow: bool = False  # Whether any operator took 16-bit floats, as under the call's own autocast.


class _ComparedRun(dispatch.Mode):
    """A mode that notes any work in 16 bits, and gives an element the same random number in any layout.

    torch draws in the order of memory, so dropout would give a channels-last image another mask.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ran_narrow = False

    def dispatch(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        inputs = tensors_in(*args, *kwargs.values())
        self.ran_narrow = self.ran_narrow or is_narrow(inputs)
        first = args[0] if args else None
        is_random = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
        is_image = is_random and isinstance(first, Tensor) and is_strided(first) and first.dim() == 4
        schema = dispatch.schema_of(op)
        if not is_image or "attention" in schema.name or args[0].is_contiguous():
            return dispatch.run(op, args, kwargs, inputs)
        result = op(args[0].contiguous(), *args[1:], **kwargs)
        if schema.parameters[0].written:
            return args[0].copy_(result)
        return map_leaves(result, partial(_laid_out_like, args[0]))


def _laid_out_like(model: Tensor, value: Any) -> Any:
    """Return a tensor of ``model``'s shape in its layout too, and any other value as it is."""
    is_alike = isinstance(value, Tensor) and value.shape == model.shape
    return torch.empty_like(model, dtype=value.dtype).copy_(value) if is_alike else value


class ChangeTimer:
    """Runs a call with and without a change. Every run starts from the snapshot's state."""

    def __init__(self, call: Call, optimizers: Sequence[Optimizer], snapshot: Snapshot, timer: Timer) -> None:
        self._call, self._optimizers, self._snapshot, self._timer = call, optimizers, snapshot, timer

    def error(self, change: Change) -> float | None:
        """The relative error that a change makes in the outputs, or None if the results don't agree."""
        expected, actual = (self._results(side, change.is_in_optimizer) for side in self._sides(change))
        if not (expected.outputs or any(gradient is not None for gradient in expected.gradients)):
            return None  # There is nothing to compare.
        if change.changes_numbers:
            actual.outputs = _cast_like(actual.outputs, expected.outputs)
            actual.gradients = _cast_like(actual.gradients, expected.gradients)
        narrow = change.changes_numbers or expected.ran_narrow or is_narrow(expected.outputs)
        agrees = (
            agree(expected.outputs, actual.outputs, narrow=narrow)
            and agree(expected.gradients, actual.gradients, narrow=narrow, gradients=True)
            and agree(expected.updates, actual.updates, narrow=narrow, gradients=True)
        )
        return max(map(_relative_error, expected.outputs, actual.outputs), default=0.0) if agrees else None

    def time(self, change: Change) -> TimingPair:
        """Time runs without and with a change in turns: the whole of each, or only the optimizers' steps."""
        start = self._timer.now()

        def is_enough(taken: list[list[float]]) -> bool:
            rounds, slowdown = len(taken[0]), min(taken[1]) / max(min(taken[0]), 1e-12)
            elapsed = self._timer.now() - start
            if (slowdown > _HOPELESS and elapsed > _HOPELESS_SECONDS) or (rounds >= 3 and slowdown >= 1):
                return True
            if rounds >= 3 and _CLEAR * max(taken[1]) < min(taken[0]):
                return True
            return rounds >= next(wanted for seconds, wanted in _ROUNDS if elapsed < seconds)

        turns = [partial(self._seconds, side, change.is_in_optimizer) for side in self._sides(change)]
        try:
            before, after = take_turns(turns, is_enough)
        finally:
            self._snapshot.restore()
        return TimingPair(Timing(tuple(before)), Timing(tuple(after)))

    def _sides(self, change: Change) -> tuple[_Applied, _Applied]:
        return (lambda: nullcontext(self._call)), change.applied

    def _seconds(self, applied: _Applied, only_optimizer: bool) -> float:
        """Time one run with a change applied, from the saved state: all of it, or only the optimizer."""
        self._snapshot.restore()
        self._snapshot.clear_gradients()
        marks: list[float] = []

        def mark(*_: Any) -> None:
            marks.append(self._timer.now())

        with applied() as call, self._around_steps(mark, mark) if only_optimizer else nullcontext():
            start = self._timer.now()
            output = call.run()
            seconds = self._timer.now() - start
            del output  # Freeing the result is the caller's cost.
        return sum(marks[1::2]) - sum(marks[::2]) if only_optimizer else seconds

    def _results(self, applied: _Applied, with_updates: bool) -> _Results:
        """Run once with a change applied, and collect the outputs, the gradients and the weights' updates."""
        results, weights, mode = _Results(), list[Tensor](), _ComparedRun()

        def before_step(optimizer: Optimizer, *_: Any) -> None:
            results.gradients += _gradients(_parameters_of(optimizer))
            weights[:] = [p.detach().clone() for p in _parameters_of(optimizer)] if with_updates else []

        def after_step(optimizer: Optimizer, *_: Any) -> None:
            results.updates += [
                p.detach() - old for p, old in zip(_parameters_of(optimizer), weights, strict=False)
            ]

        with self._snapshot.watching(), applied() as call, self._around_steps(before_step, after_step):
            with call.grad_mode(), mode.pushed():
                output = call.forward()
                results.outputs = _outputs(output)
                if call.backward:
                    roots, _ = call.roots(output)
                    torch.autograd.backward(roots, random_like(roots))
            if not self._optimizers:
                results.gradients = _gradients([*call.state, *call.inputs])
        results.ran_narrow = mode.ran_narrow
        return results

    @contextmanager
    def _around_steps(self, before: Callable[..., None], after: Callable[..., None]) -> Iterator[None]:
        """Call two functions around each outermost step. A subclass's step, or a wrapper's, holds another."""
        depth = 0

        def enter(optimizer: Optimizer, *_: Any) -> None:
            nonlocal depth
            if (depth := depth + 1) == 1:
                before(optimizer)

        def leave(optimizer: Optimizer, *_: Any) -> None:
            nonlocal depth
            if (depth := depth - 1) == 0:
                after(optimizer)

        with ExitStack() as hooks:
            for optimizer in self._optimizers:
                hooks.enter_context(optimizer.register_step_pre_hook(enter))
                hooks.enter_context(optimizer.register_step_post_hook(leave))
            yield


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _gradients(tensors: Sequence[Tensor]) -> list[Tensor | None]:
    return [None if t.grad is None else t.grad.clone() for t in tensors if t.is_leaf and t.requires_grad]


def _outputs(output: Any) -> list[Tensor]:
    """Copies of a call's tensors. A step often returns its loss as a plain number."""
    if isinstance(output, float):
        return [torch.tensor(output)]
    return [tensor.detach().clone() for _, tensor in named_tensors(output) if not tensor.is_nested]


def _cast_like(tensors: Sequence[Any], models: Sequence[Any]) -> list[Any]:
    cast = [t if t is None or m is None else t.to(m.dtype) for t, m in zip(tensors, models, strict=False)]
    return [*cast, *tensors[len(cast) :]]


def _relative_error(expected: Tensor, actual: Tensor) -> float:
    if not expected.is_floating_point():
        return 0.0
    expected, actual = expected.to_dense().float(), actual.to_dense().float()
    difference, size = ((t.nan_to_num(0, 0, 0)).norm().item() for t in (actual - expected, expected))
    return difference / size if size else 0.0
