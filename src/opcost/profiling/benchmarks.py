"""Checking and timing a piece of code against its replacement, on random tensors like the model's own."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from opcost.measure.timers import Timer, TimingPair
from opcost.profiling.records import TensorInfo
from opcost.profiling.samples import sample_arguments
from opcost.trials.failures import raise_if_internal
from opcost.trials.functions import function_trial
from opcost.trials.trial import Trial

_SECONDS_EACH, _SECONDS_IN_ALL = 0.04, 15.0

T = TypeVar("T")
log = logging.getLogger("opcost")


@dataclass(frozen=True)
class Candidate:
    """A function and its arguments, with a TensorInfo in place of each tensor."""

    function: Callable[..., Any]
    arguments: Sequence[Any]
    module: nn.Module | None = None  # One whose weights and state the function uses.

    def runs(self) -> bool:
        """Return whether the function takes these arguments, which the user's code may refuse."""
        with suppress(Exception), _trial(self, self):
            return True
        return False

    @property
    def layouts(self) -> Hashable:
        """What the time depends on: each tensor's layout, and the other arguments."""
        layouts = []
        for value in self.arguments:
            if isinstance(value, TensorInfo):
                value = (value.shape, value.stride, value.dtype, value.device, value.requires_grad)
            layouts.append(value)
        return tuple(layouts)


class Benchmarks:
    """Runs each distinct benchmark once, until the time for them is spent."""

    def __init__(self, timer: Timer) -> None:
        self._timer = timer
        self._spent = 0.0
        self._results: dict[Hashable, Any] = {}

    def once(self, key: Hashable, work: Callable[[], T]) -> T | None:
        """The result of some work, or None if it fails or there is no time left."""
        if key not in self._results and self._spent < _SECONDS_IN_ALL:
            start = self._timer.now()
            log.info("trying replacement %d", len(self._results) + 1)
            try:
                self._results[key] = work()
            except Exception as error:
                # Code that won't fuse, or no memory for the copies, mustn't end a profile.
                raise_if_internal(error)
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
                if reference and not results_agree(reference, changed):
                    return None
                with _trial(original, changed) as trial:
                    trial.warm_up()
                    return trial.time(self._timer, _SECONDS_EACH)

        return self.once((name, original.layouts, changed.layouts, backward), work)


def results_agree(original: Candidate, changed: Candidate) -> bool:
    """Whether two functions give the same results, effects on their arguments and, if on, gradients."""
    with _trial(original, changed) as trial:
        verdict = trial.check()
    return not (verdict.difference or verdict.gap)


def _trial(original: Candidate, changed: Candidate) -> Trial:
    """Return a trial of two candidates on random arguments, which they share if their layouts are equal."""
    theirs = ours = sample_arguments(original.arguments, torch.is_grad_enabled())
    if changed.layouts != original.layouts:
        ours = sample_arguments(changed.arguments, torch.is_grad_enabled())
    return function_trial((original.function, theirs), (changed.function, ours), original.module)
