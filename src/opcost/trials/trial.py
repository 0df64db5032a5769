"""One trial: a call and a change go in, and agreement and timings come out. It leaves no trace."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from opcost.measure.timers import Span, Timer, TimingPair
from opcost.runtime.call import Call
from opcost.runtime.observer import compiled_code_running_eagerly
from opcost.runtime.snapshot import Snapshot
from opcost.runtime.weights import rounds_activations
from opcost.torch_private.dispatch import unobserved
from opcost.trials.comparison import Comparison, Gap, Verdict, repeated_exactly
from opcost.trials.discovery import Participants
from opcost.trials.failures import raise_if_internal
from opcost.trials.modes import ComparedRun, Noise
from opcost.trials.optimizers import optimizers_saved_in
from opcost.trials.results import Recorder, Results
from opcost.trials.timing import time_in_turns

Side = Callable[[], AbstractContextManager[Call]]
"""Sets one side of a trial up, gives the call to run, and then takes the set-up back."""

_NOISE, _NARROW_NOISE = 2**-15, 2**-7
_NOISE_SEEDS = (0, 1 << 32)  # Each gives two runs.


@dataclass(frozen=True)
class Change:
    """One way to run a call differently."""

    applied: Side
    changes_numbers: bool = False  # Whether it computes in another dtype.
    is_in_optimizer: bool = False  # Whether only the optimizer's step is affected, and so timed.
    runs_graphs: bool = False  # If so, it is checked under no dispatch mode, which would turn them off.


class Trial:
    """Runs a call with and without a change. Every run starts from the snapshot's state.

    This is a context manager. Entering it runs the original, and leaving it restores the snapshot.
    """

    def __init__(
        self, participants: Participants, change: Change, snapshot: Snapshot, original: Side | None = None
    ) -> None:
        self._participants, self._change, self._snapshot = participants, change, snapshot
        self._original: Side = original or (lambda: nullcontext(participants.call))
        # A model's graphs must draw as eager code does, where other changes may draw in their own way.
        with_generator = change.runs_graphs and bool(participants.called)
        self._recorder = Recorder(participants, snapshot, with_generator)

    def __enter__(self) -> Trial:
        self._expected, ran_narrow = self._watched(self._original)
        self._ran_narrow = ran_narrow or any(map(rounds_activations, self._recorder.weights))
        return self

    def __exit__(self, *_: object) -> None:
        self._snapshot.restore()

    @property
    def device(self) -> torch.device:
        """The device that does the work. A model on a GPU has some tensors on the CPU too."""
        values = *self._expected.values.values(), *self._expected.unchanged.values()
        tensors = (value for value in values if isinstance(value, Tensor))
        return next((t.device for t in tensors if not (t.is_cpu or t.is_meta)), torch.device("cpu"))

    @contextmanager
    def running(self, side: Side | None = None) -> Iterator[Call]:
        """Give the changed call, or another side's, to run once. The saved state is put back afterwards."""
        with (
            self._snapshot.repeating(),
            optimizers_saved_in(self._snapshot),
            (side or self._change.applied)() as call,
        ):
            yield call

    def run_original(self) -> Results:
        """Run the original again."""
        return self._watched(self._original)[0]

    def check(self) -> Verdict:
        """Run the changed call, and compare all that it computes with the original's."""
        change = self._change
        if change.runs_graphs:
            with compiled_code_running_eagerly(), self.running() as call:
                found = self._recorder.record(call, change.is_in_optimizer)
        else:
            found, _ = self._watched(change.applied)
        is_narrow = self._ran_narrow or change.changes_numbers
        comparison = Comparison(self._expected, is_narrow, ignores_dtypes=change.changes_numbers)
        verdict = _judge(comparison, found)
        if not verdict.difference:
            return verdict
        again = self.run_original()
        is_repeatable = not _judge(comparison, again).difference
        if not is_repeatable:
            with unobserved():
                comparison.expected = repeated_exactly(self._expected, again)
            verdict = _judge(comparison, found)
        verdict = self._allowing_for_rounding(verdict, comparison, found)
        return verdict if is_repeatable else replace(verdict, gap=Gap.UNREPEATABLE)

    def warm_up(self) -> None:
        """Run each side once, untimed. `check` does that too."""
        for side in (self._original, self._change.applied):
            with self.running(side) as call:
                call.run()

    def time(self, timer: Timer, seconds: float, saved: float = math.inf) -> TimingPair:
        """Time runs without and with the change in turns, as `time_in_turns` says."""
        original = partial(self._seconds, self._original, timer)
        changed = partial(self._seconds, self._change.applied, timer)
        return time_in_turns(original, changed, timer.now, seconds, saved)

    def _allowing_for_rounding(self, verdict: Verdict, comparison: Comparison, found: Results) -> Verdict:
        """While a run differs, run the original with noise to see what rounding can change."""
        size = _NARROW_NOISE if comparison.narrow else _NOISE
        for seed in _NOISE_SEEDS:
            if not verdict.difference:
                break
            try:
                runs = [self._watched(self._original, Noise(signed, seed))[0] for signed in (size, -size)]
            except Exception as error:  # The model checks its own numbers, and the noise has tripped that.
                raise_if_internal(error)
                break
            comparison.noisy = [*comparison.noisy, *runs]
            verdict = _judge(comparison, found)
        return verdict

    def _watched(self, side: Side, noise: Noise | None = None) -> tuple[Results, bool]:
        """Record a run that shows the snapshot its writes. Also returns whether it worked in 16 bits."""
        mode = ComparedRun(in_any_layout=not self._change.runs_graphs)
        with (
            compiled_code_running_eagerly(),
            self._snapshot.watching(),
            self.running(side) as call,
            mode.pushed(),
            noise.pushed() if noise else nullcontext(),
        ):
            return self._recorder.record(call, self._change.is_in_optimizer), mode.ran_narrow

    def _seconds(self, side: Side, timer: Timer) -> float:
        """Time one run: all of it, or only its optimizers' steps."""
        with self.running(side) as call:
            if self._change.is_in_optimizer:
                with _timing_steps(self._participants.optimizers, timer) as spans:
                    call.run()
                return sum(map(timer.seconds, spans))
            start = timer.start()
            output = call.run()
            span = timer.stop(start)
            del output  # Freeing the result is the caller's cost.
            return timer.seconds(span)


def _judge(comparison: Comparison, found: Results) -> Verdict:
    with unobserved():
        return comparison.judge(found)


@contextmanager
def _timing_steps(optimizers: Sequence[Optimizer], timer: Timer) -> Iterator[list[Span]]:
    """Collect the span of each outermost step. A subclass's step, or a wrapper's, holds another."""
    starts: list[Span] = []
    spans: list[Span] = []

    def enter(*_: object) -> None:
        starts.append(timer.start())

    def leave(*_: object) -> None:
        start = starts.pop()
        if not starts:
            spans.append(timer.stop(start))

    with ExitStack() as hooks:
        for optimizer in optimizers:
            hooks.enter_context(optimizer.register_step_pre_hook(enter))
            hooks.enter_context(optimizer.register_step_post_hook(leave))
        yield spans
