"""Checking and timing a piece of code against its replacement, on random tensors like the model's own."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opcost.measure.agreement import agree, is_narrow, random_like
from opcost.measure.timers import Timer, TimingPair, compare
from opcost.profiling.records import TensorInfo
from opcost.profiling.samples import copy_into, sample_arguments
from opcost.runtime.tensors import tensors_in

_SECONDS_EACH, _SECONDS_IN_ALL = 0.04, 15.0
_PROMISING = 1.25

log = logging.getLogger("opcost")


@dataclass(frozen=True)
class Candidate:
    """A function and its arguments, with a TensorInfo in place of each tensor."""

    function: Callable[..., Any]
    arguments: Sequence[Any]

    @property
    def layouts(self) -> Hashable:
        return tuple(
            (value.shape, value.stride, value.dtype, value.device, value.requires_grad)
            if isinstance(value, TensorInfo)
            else value
            for value in self.arguments
        )


class Benchmarks:
    """Runs each distinct benchmark once, until the time for them is spent."""

    def __init__(self, timer: Timer) -> None:
        self._timer = timer
        self._spent = 0.0
        self._results: dict[Hashable, Any] = {}

    def once(self, key: Hashable, work: Callable[[], Any]) -> Any:
        """The result of some work, or None if it fails or there is no time left."""
        if key not in self._results and self._spent < _SECONDS_IN_ALL:
            start = self._timer.now()
            log.info("trying replacement %d", len(self._results) + 1)
            try:
                self._results[key] = work()
            except Exception as error:
                # Code that won't fuse, or no memory for the copies, mustn't end a profile.
                log.debug("no gain measured for %s", key, exc_info=error)
                self._results[key] = None
            self._spent += self._timer.now() - start
        return self._results.get(key)

    def time(
        self,
        name: Hashable,
        original: Candidate,
        changed: Candidate,
        backward: bool,
        reference: Candidate | None,
    ) -> TimingPair | None:
        """Time both, with gradients if ``backward``. None if ``changed`` disagrees with a ``reference``."""

        def work() -> TimingPair | None:
            with torch.set_grad_enabled(backward):
                if reference and not results_agree(reference, changed, gradients=backward):
                    return None
                return self._timed((original, changed), backward)

        result: TimingPair | None = self.once((name, original.layouts, changed.layouts, backward), work)
        return result

    def _timed(self, candidates: Sequence[Candidate], backward: bool) -> TimingPair:
        """Time the original against its replacement, each on its own random arguments."""
        runs: list[Callable[[], object]] = []
        written: list[tuple[Tensor, Tensor]] = []
        for candidate in candidates:
            operands = sample_arguments(candidate.arguments, backward)
            before = [(tensor, tensor.detach().clone()) for tensor in tensors_in(operands)]
            run = partial(candidate.function, *operands)
            results = [result for result in tensors_in(run()) if result.requires_grad]
            written += [(tensor, data) for tensor, data in before if not torch.equal(tensor, data)]
            runs.append(partial(_with_backward, run, random_like(results)) if results else run)

        def reset() -> None:
            """Undo writes in place, which would wear the values down to slow subnormals."""
            for tensor, data in written:
                copy_into(tensor, data)

        timings = TimingPair(*compare(runs, self._timer, budget=_SECONDS_EACH, reset=reset))
        if (
            not timings.wins and timings.before.best > _PROMISING * timings.after.best
        ):  # Noise may be hiding a gain.
            timings = TimingPair(
                *compare(runs, self._timer, budget=_SECONDS_EACH, min_rounds=25, reset=reset)
            )
        return timings


def results_agree(original: Candidate, changed: Candidate, gradients: bool) -> bool:
    """Whether two functions give the same results and gradients, and leave their arguments alike."""
    (values, needs, grads), (our_values, our_needs, our_grads) = (
        _results(candidate, gradients) for candidate in (original, changed)
    )
    narrow = is_narrow(values)
    return (
        needs == our_needs
        and agree(values, our_values, narrow=narrow)
        and agree(grads, our_grads, narrow=narrow, gradients=True)
    )


def _results(candidate: Candidate, gradients: bool) -> tuple[list[Tensor], list[bool], list[Tensor | None]]:
    """The results and the arguments afterwards, which of the results need a gradient, and the gradients."""
    leaves = sample_arguments(candidate.arguments, gradients)
    operands = [_as_result(value) for value in leaves]
    devices = {tensor.device for tensor in tensors_in(leaves) if tensor.is_cuda}
    with torch.random.fork_rng(devices):  # Both sides then draw the same random numbers.
        results = tensors_in(candidate.function(*operands))
    roots = [result for result in results if result.requires_grad]
    needed = [tensor for tensor in tensors_in(leaves) if tensor.requires_grad]
    found = torch.autograd.grad(roots, needed, random_like(roots), allow_unused=True) if roots else ()
    grads = [torch.zeros_like(t) if grad is None else grad for t, grad in zip(needed, found, strict=False)]
    return [*results, *tensors_in(operands)], [result.requires_grad for result in results], list(grads)


def _as_result(value: Any) -> Any:
    """A copy of a leaf that code may write to in place, as it may to an earlier layer's result."""
    return value.clone() if isinstance(value, Tensor) and value.requires_grad else value


def _with_backward(run: partial[Any], gradients: list[Tensor]) -> object:
    roots = [result for result in tensors_in(run()) if result.requires_grad]
    needed = [operand for operand in tensors_in(run.args) if operand.requires_grad]
    return torch.autograd.grad(roots, needed, gradients, allow_unused=True)
