"""`profile`, as a sequence of stages. `profile_call` runs them in order, and each has a file of its own."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

from torch import nn

from opcost.costs import ConventionLike
from opcost.counting.counter import check_complete, count_call, explaining_depth
from opcost.counting.pricing import Pricer
from opcost.counting.registry import Rules
from opcost.errors import OpcostError
from opcost.measure.timers import timer_for
from opcost.profiling.advice import Adviser
from opcost.profiling.benchmarks import Benchmarks
from opcost.profiling.call_remedies import compare_with_kernels
from opcost.profiling.called import find_participants
from opcost.profiling.ceilings import measure_ceilings
from opcost.profiling.findings import find_losses
from opcost.profiling.floors import Floors
from opcost.profiling.model_remedies import RemedySearch
from opcost.profiling.reporting import measurement_of, report_of
from opcost.profiling.runs import TimedRun, device_of, record_run, time_run
from opcost.progress import shown_on_terminal
from opcost.reports.interface import Report
from opcost.reports.swaps import Swaps
from opcost.runtime.call import Backward, Call, Model
from opcost.runtime.interrupts import safe_interrupts
from opcost.runtime.snapshot import Snapshot
from opcost.runtime.tensors import distinct_bytes
from opcost.trials.discovery import Participants
from opcost.trials.optimizers import optimizers_saved_in, save_weights

log = logging.getLogger("opcost")


class Profile(NamedTuple):
    """A profile's report, and the results of trying `accelerate` as a remedy, by ``freeze``."""

    report: Report
    accelerations: dict[bool, Swaps]


def profile(
    model: Model,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backward: Backward = False,
    convention: ConventionLike = "standard",
    strict: bool = False,
    rules: Rules | None = None,
    repeats: int | None = None,
    remedies: bool = True,
) -> Report:
    """Count a model, time each of its operators, and find those that run slower than their cost allows.

    The arguments are those of `count`, and the model and inputs are likewise left as they were. The model may
    be a function that makes a whole training step: the report then has the modules that it calls.

    An optimizer that hasn't stepped yet gets a temporary state, so the figures are those of later steps. A
    note says if the optimizer didn't step, as under a new ``GradScaler``.

    Args:
        repeats: The number of timed runs. By default 3 to 25: more for a quicker or noisier model.
        remedies: Whether to try remedies for the losses, such as `accelerate`. That takes most of the time.
    """
    call = Call.of(model, args, kwargs, backward)
    return profile_call(
        call, convention=convention, strict=strict, rules=rules, repeats=repeats, remedies=remedies
    ).report


@safe_interrupts()
@explaining_depth()
def profile_call(
    call: Call,
    *,
    convention: ConventionLike,
    strict: bool,
    repeats: int | None,
    remedies: bool,
    rules: Rules | None = None,
) -> Profile:
    """Run the stages of `profile`. From the second on, every run of the model starts from one snapshot."""
    if repeats is not None and (type(repeats) is not int or repeats < 1):
        raise OpcostError(f"repeats must be a whole number, 1 or more, not {repeats!r}")
    pricer = Pricer(rules)

    with shown_on_terminal():
        # 1. Find the modules and optimizers that the call uses. A function is run once for that.
        participants = find_participants(call)
        call = participants.call

        with _starting_state(participants) as snapshot:
            # 2. Count the call, in one run.
            counted = count_call(call, pricer, convention, snapshot)
            check_complete(counted.uncounted, strict, stacklevel=6)
            _prepare_for_repeats(call, counted, snapshot)

            # 3. Record each operator call with its tensors and its line, in one run.
            recorder = record_run(call, snapshot, pricer)
            timer = timer_for(device_of(recorder))

            # 4. Time the whole call and each operator call, in many runs.
            run = time_run(call, snapshot, recorder, timer, repeats)

            # 5. Measure the machine, and give each operator call its floor.
            floors = _assign_floors(run, weight_bytes=distinct_bytes(call.state))

            benchmarks = Benchmarks(timer)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # The model's own have been shown. The rest are about trials.

                # 6. Try changes to the whole call, each as a trial.
                tried = None
                if remedies:
                    peak_bytes = counted.peak_bytes or 0
                    tried = RemedySearch(participants, snapshot, run, peak_bytes, timer, benchmarks).search()

                # 7. Find where time is lost, and try changes to those places, on random tensors.
                adviser = Adviser(benchmarks, tried, is_function=call.called is not None)
                findings = find_losses(run.calls, floors, adviser, recorder.checkpoint_line)
                compare_with_kernels(run.calls, benchmarks)

    # 8. Add the times, findings and remedies to the count.
    measurement = measurement_of(run, floors.ceilings, findings, tried, adviser.saved_by_edits)
    report = report_of(counted, participants, run, measurement)
    return Profile(report, tried.attempted_accelerations if tried else {})


@contextmanager
def _starting_state(participants: Participants) -> Iterator[Snapshot]:
    """Give the snapshot that every run starts from, and put the user's own state back afterwards."""
    with participants.past_first_step():
        snapshot = Snapshot(participants.call, is_repeated=True)
        try:
            with optimizers_saved_in(snapshot):
                yield snapshot
        finally:
            snapshot.restore()


def _prepare_for_repeats(call: Call, counted: Report, snapshot: Snapshot) -> None:
    """Refuse a call that can't be repeated, and save what only some of its repeats may write to."""
    if any(collective.group_size > 1 for collective in counted.collectives):
        # Each rank would run it as often as its own timings ask, and wait for the others for ever.
        raise OpcostError(
            "the model talks to other ranks; profile it before you shard or wrap it, or count it"
        )
    if counted.backward.calls and not isinstance(call.model, nn.Module):
        # A step that accumulates gradients, or keeps an average, writes to weights only in some runs.
        save_weights(snapshot, () if call.module is None else call.module.modules())


def _assign_floors(run: TimedRun, weight_bytes: int) -> Floors:
    """Give each call its floor. If one beats it, the ceilings were measured too low, and are redone."""
    for again in (False, True):
        log.info("measuring the machine's ceilings")
        floors = Floors(run.calls, cache(partial(measure_ceilings, run.device, again=again)), weight_bytes)
        for call in run.calls:
            floors.assign(call)
        if not any(0 < call.seconds < (call.floor_seconds or 0.0) for call in run.calls):
            break
    return floors
