"""`accelerate`: capture a model's graphs, and keep them if they agree with the original and are faster."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import nn

from opcost.acceleration.checking import CheckedCall
from opcost.acceleration.discovery import LAZY, discover, refuse_distributed
from opcost.acceleration.forwards import GraphForward, LayerForward, installed_on, reinstall
from opcost.acceleration.graphs import ModelGraphs
from opcost.acceleration.swaps import swaps_of, uncaptured_layers, unswapped_modules
from opcost.acceleration.timing import is_clear_gain, time_model, time_regions
from opcost.errors import OpcostError
from opcost.measure.timers import timer_for
from opcost.progress import shown_on_terminal
from opcost.reports import terminal
from opcost.reports.swaps import Left, Swaps
from opcost.runtime.call import Backward, Call, state_of
from opcost.runtime.interrupts import safe_interrupts, uninterrupted
from opcost.runtime.tensors import distinct_bytes, has_values

log = logging.getLogger("opcost")


class _Rejected(Exception):
    """Raised with the reason why a model's new graphs aren't kept."""


@dataclass
class _Attempt:
    """What preparing for one kind of call changes, kept so that it can be rolled back."""

    known_graphs: int
    forwards_before: dict[nn.Module, GraphForward]
    earlier_before: list[GraphForward]
    displaced: list[GraphForward] = field(default_factory=list)
    """The forwards that the model had, which are taken out for the checks."""
    forwards: list[GraphForward] = field(default_factory=list)
    """The forwards that are being tried."""


class _Accelerator:
    """One model's graphs, the forwards that run them, and the earlier forwards that those replaced."""

    def __init__(self, model: Any, freeze: bool) -> None:
        self.model, self.graphs = model, ModelGraphs(freeze)
        self.forwards: dict[nn.Module, GraphForward] = {}
        self.earlier: list[GraphForward] = []
        self.is_undone = False

    def prepare(self, args: Any, kwargs: Mapping[str, Any] | None, backward: Backward) -> Acceleration:
        """Capture, check and time the graphs for one kind of call, and install them if they win."""
        attempt = _Attempt(len(self.graphs.compiled), dict(self.forwards), list(self.earlier))
        try:
            with safe_interrupts():
                swaps = self._try(args, kwargs, backward, attempt)
                if swaps.swaps:
                    self._keep(attempt)
                else:
                    self._roll_back(attempt)
                record = {member.name: getattr(swaps, member.name) for member in fields(Swaps)}
                return Acceleration(**record, _accelerator=self, _backward=backward)
        except BaseException:  # Also once the graphs are in, as the caller then gets no result to undo.
            uninterrupted(lambda: self._roll_back(attempt))
            raise

    def _try(
        self, args: Any, kwargs: Mapping[str, Any] | None, backward: Backward, attempt: _Attempt
    ) -> Swaps:
        """Find the call's modules, take out any earlier graphs, and capture, check and time new ones."""
        if self.graphs.packed and backward:
            raise OpcostError("frozen weights can't be trained; leave out freeze or backward")
        call = Call.of(self.model, args, kwargs, backward)
        _check_runnable(self.model, call)
        with self._preparing(), shown_on_terminal():
            structure = discover(call)
            if self.graphs.packed and structure.is_training_step:
                raise OpcostError(
                    "frozen weights can't be trained, and this is a training step; leave out freeze"
                )
            attempt.displaced = installed_on(structure.modules)
            attempt.forwards = list(map(self._forward_for, structure.roots))
            for forward in attempt.displaced:
                forward.remove()
            with torch.set_grad_enabled(structure.grad_enabled):
                return self._evaluate(CheckedCall(structure), attempt.forwards)

    def _forward_for(self, module: nn.Module, kind: type[GraphForward] = GraphForward) -> GraphForward:
        return self.forwards.get(module) or kind(module, self.graphs)

    @contextmanager
    def _preparing(self) -> Iterator[None]:
        """Keep the misses of our own runs from the user."""
        misses, self.graphs.is_preparing = self.graphs.misses.copy(), True
        try:
            yield
        finally:
            self.graphs.misses, self.graphs.is_preparing = misses, False
            torch.clear_autocast_cache()  # It would hand our runs' casts of the weights to the caller's.

    def _keep(self, attempt: _Attempt) -> None:
        self.earlier += [
            f for f in attempt.displaced if f.graphs is not self.graphs and f not in self.earlier
        ]
        self.forwards |= {forward.module: forward for forward in attempt.forwards}
        reinstall(self.forwards.values())

    def _roll_back(self, attempt: _Attempt) -> None:
        for graph in self.graphs.compiled[attempt.known_graphs :]:
            graph.reject()
        for forward in attempt.forwards:
            forward.remove()
        self.forwards, self.earlier = attempt.forwards_before, attempt.earlier_before
        reinstall(attempt.displaced)

    def _evaluate(self, checked: CheckedCall, forwards: list[GraphForward]) -> Swaps:
        """The swaps and their gain. There are none if the graphs fail, disagree or aren't faster."""
        structure, timer = checked.structure, timer_for(checked.device)
        names = structure.names()
        try:
            self._capture_and_check(checked, forwards)
            log.info("timing the regions")
            times = time_regions(checked, forwards, timer)
            swaps = tuple(swaps_of(times, names))
            left = unswapped_modules(times, structure, swaps, names)
            if not swaps:
                return Swaps((), left, None, None, checked.trains)
            log.info("timing the whole model")
            saved = sum(swap.seconds_before - swap.seconds_after for swap in swaps)
            timings = time_model(checked, forwards, timer, saved)
            if timings.speedup <= 1:
                raise _Rejected(f"the graph isn't faster: it runs at {timings.speedup:.2f} times the speed")
        except _Rejected as reason:
            left = tuple(Left(names[root], type(root).__name__, str(reason)) for root in structure.roots)
            return Swaps((), left, None, None, checked.trains)
        frozen = distinct_bytes([t for values in self.graphs.frozen() for t in values.tensors()])
        return Swaps(swaps, left, *timings.seconds, checked.trains, not is_clear_gain(timings), frozen)

    def _capture_and_check(self, checked: CheckedCall, forwards: list[GraphForward]) -> None:
        """Capture the graphs and check their results. Adds to `forwards` the layers that Dynamo skips."""
        try:
            log.info("capturing the model with Dynamo")
            with self.graphs.capturing(checked.structure.counters):
                checked.outputs(forwards)
                if layers := uncaptured_layers(self.graphs.compiled, checked.structure):
                    forwards += [self._forward_for(layer, LayerForward) for layer in layers]
                    checked.outputs(forwards)
            log.info("checking the graph against the original")
            self.graphs.misses.clear()
            actual = checked.outputs(forwards)
        except Exception as error:
            checked.is_repeatable()  # If the model now fails by itself, this raises, and no graph is blamed.
            log.debug("the graph failed", exc_info=error)
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:100]}"
            subject = "training step" if checked.trains else "model"
            raise _Rejected(f"with the graph, the {subject} raises {cause}") from None
        # Nothing can be learnt from the results of a model that differs from itself.
        if (difference := checked.difference(actual)) and checked.is_repeatable():
            raise _Rejected(f"the graph changes the model's {difference}")

    def undo(self) -> None:
        """Take our forwards out, free the frozen values, and put back the forwards that ours replaced."""
        for forward in self.forwards.values():
            forward.retire()
        for values in self.graphs.frozen():
            values.clear()
        if not self.is_undone:
            reinstall(self.earlier)
        self.is_undone = True


def _check_runnable(model: Any, call: Call) -> None:
    if isinstance(model, torch.export.ExportedProgram):
        raise OpcostError("an exported program can't be changed; accelerate the model that it came from")
    if call.model is not model:
        raise OpcostError(LAZY)
    if not all(map(has_values, (*call.inputs, *state_of(call.module)))):
        raise OpcostError("kernels can't be checked on meta or fake tensors; use real weights and inputs")
    for module in call.module.modules() if call.module is not None else ():
        refuse_distributed(module)


@dataclass(frozen=True, eq=False, repr=False)
class Acceleration(Swaps):
    """The regions of a model's graph that `accelerate` gave to kernels, and what that gained."""

    _accelerator: _Accelerator = field(kw_only=True)
    _backward: Backward = field(kw_only=True)

    def add(
        self, args: Any = (), kwargs: Mapping[str, Any] | None = None, *, backward: Backward | None = None
    ) -> Acceleration:
        """Prepare for one more kind of call, such as one in another mode or dtype, or with other keywords.

        The new graphs are checked and timed as the first were, and the result describes them. By default,
        ``backward`` is as it was for `accelerate`.
        """
        if self._accelerator.is_undone:
            raise OpcostError("this acceleration was undone; call opcost.accelerate again")
        return self._accelerator.prepare(args, kwargs, self._backward if backward is None else backward)

    @property
    def misses(self) -> dict[str, int]:
        """How many calls have run the original code, or part of it, for each reason."""
        return dict(self._accelerator.graphs.misses)

    def explain(self) -> str:
        """Each graph's regions and the calls that are left to torch, with the reasons, in their order."""
        graphs = self._accelerator.graphs.compiled
        return "\n\n".join(f"Graph {number}. {graph}" for number, graph in enumerate(graphs, 1))

    def undo(self) -> None:
        """Take the graphs out of the model. Copies that were made of it keep theirs."""
        self._accelerator.undo()

    def __repr__(self) -> str:
        return "\n".join(line.plain for line in terminal.swap_lines(self, terminal.terminal_width()))


def accelerate(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backward: Backward = False,
    freeze: bool = False,
) -> Acceleration:
    """Capture a model as a graph of generated kernels, and keep that if it agrees and is faster.

    The model is changed in place, and keeps its classes, parameters and hooks. Print the result to see what
    was swapped and why the rest was left, and call its ``undo`` to take the graph out.

    Args:
        model: A module, or a function or method that calls modules. A whole training step, with its own
            backward pass and optimizer, works too. The checks leave its weights and optimizer as they were.
        args: An example of real inputs, as for `count`. The graph is checked and timed on it.
        kwargs: Its keyword arguments.
        backward: True, or a function from the output to the loss, to accelerate training. Without it the
            example runs with no gradients.
        freeze: A promise that the weights stay as they are, which allows packed and folded copies of them.
    """
    return _Accelerator(model, freeze).prepare(args, kwargs, backward)
