"""`profile`: counting a model, timing its operators, and reporting the losses with their remedies."""

from __future__ import annotations

import logging
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from opcost.costs import ConventionLike, Cost
from opcost.counting import count
from opcost.counting.pricing import Pricer
from opcost.counting.registry import RuleFunction
from opcost.counting.reporting import with_timed_entries
from opcost.errors import OpcostError
from opcost.measure.timers import timer_for
from opcost.profiling.advice import Adviser
from opcost.profiling.benchmarks import Benchmarks
from opcost.profiling.call_remedies import time_kernel
from opcost.profiling.called import find_participants
from opcost.profiling.ceilings import measure_ceilings
from opcost.profiling.findings import find_losses
from opcost.profiling.floors import Floors
from opcost.profiling.model_remedies import RemedySearch
from opcost.profiling.observers import CallRecorder, CallTimer
from opcost.profiling.records import OperatorCall, settle_times, timing_of
from opcost.profiling.runs import time_runs
from opcost.progress import shown_on_terminal
from opcost.reports.measurement import Measurement, TimedCall, main_bound, overall_speedup
from opcost.reports.report import Entry, Phase, Report
from opcost.reports.swaps import Swaps
from opcost.runtime.call import Backward, Call, is_offloaded, state_of
from opcost.runtime.interrupts import safe_interrupts
from opcost.runtime.snapshot import Snapshot
from opcost.runtime.tensors import distinct_bytes, has_values
from opcost.torch_private.compiled import is_compiled
from opcost.trials.discovery import Participants
from opcost.trials.optimizers import optimizers_saved_in, save_weights

_MOST_SHAPES = 4  # Of one call in the timeline. An optimizer's call may have thousands of inputs.

log = logging.getLogger("opcost")


def profile(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backward: Backward = False,
    convention: ConventionLike = "standard",
    strict: bool = False,
    rules: Mapping[Any, RuleFunction] | None = None,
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
    options = {"convention": convention, "strict": strict, "rules": rules}
    return profile_call(Call.of(model, args, kwargs, backward), options, repeats, {} if remedies else None)


@safe_interrupts()
def profile_call(
    call: Call, options: Mapping[str, Any], repeats: int | None, accelerations: dict[bool, Swaps] | None
) -> Report:
    """Do the work of `profile`. ``options`` are for `count`.

    With ``accelerations``, remedies are tried, and it gains the results of `accelerate` by ``freeze``.
    """
    if repeats is not None and (type(repeats) is not int or repeats < 1):
        raise OpcostError(f"repeats must be a whole number, 1 or more, not {repeats!r}")
    _settle_lazy_modules(call)
    _check_timeable(call)
    with shown_on_terminal():
        participants = find_participants(call)
        _check_timeable(participants.call)
        with participants.past_first_step():
            snapshot, pricer = Snapshot(participants.call, is_repeated=True), Pricer(options.get("rules"))
            try:
                counted = count(participants.call, **options)
            finally:
                snapshot.rewind()  # A count leaves the user's counters as its run set them.
            if any(collective.group_size > 1 for collective in counted.collectives):
                # Each rank would run it as often as its own timings ask, and wait for the others for ever.
                raise OpcostError(
                    "the model talks to other ranks; profile it before you shard or wrap it, or count it"
                )
            if counted.backward.calls and not isinstance(call.model, torch.nn.Module):
                # A step that accumulates gradients, or keeps an average, writes to weights only in some runs.
                modules = () if participants.call.module is None else participants.call.module.modules()
                save_weights(snapshot, modules)
            with optimizers_saved_in(snapshot, set()):
                return _timed(counted, participants, snapshot, pricer, repeats, accelerations)


def _timed(
    counted: Report,
    participants: Participants,
    snapshot: Snapshot,
    pricer: Pricer,
    repeats: int | None,
    accelerations: dict[bool, Swaps] | None,
) -> Report:
    """A count with the times, findings and timeline of the same call."""
    call = participants.call
    recorder = CallRecorder(call.module, pricer)
    with snapshot.watching(), recorder.observing():
        recorder.note_returned(call.run())
    device = _device(list(recorder.calls.values()))
    timer = timer_for(device)
    new_call_timer = partial(CallTimer, call.module, pricer, timer)
    whole, steady = time_runs(call, snapshot, timer, new_call_timer, recorder.calls, repeats)
    calls = [one for one in recorder.calls.values() if one.place.phase != "backward" or any(one.samples)]
    settle_times(calls)
    floors = _assign_floors(calls, device, distinct_bytes(call.state))

    benchmarks, remedies = Benchmarks(timer), None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The model's own have been shown, and the rest are about trials.
            if accelerations is not None:
                run = participants, calls, whole.median, counted.peak_bytes or 0, device
                remedies = RemedySearch(*run, snapshot, timer, benchmarks, accelerations).run()
            adviser = Adviser(benchmarks, remedies, is_function=call.called is not None)
            findings = find_losses(calls, floors, adviser, recorder.checkpoint_line)
            for one in sorted(calls, key=lambda one: -one.seconds):
                if one.place.phase == "forward" and (timings := time_kernel(one, False, benchmarks)):
                    one.speedup = timings.speedup
    finally:
        snapshot.restore()

    measurement = Measurement(
        whole.median, whole.spread, len(whole.samples), floors.ceilings, tuple(findings)
    )
    if remedies is not None:
        saved = min(remedies.saved_in_all(adviser.saved_by_edits), whole.median)
        measurement = replace(
            measurement, remedies=remedies.ranked(), dismissed=tuple(remedies.dismissed), saved_seconds=saved
        )
    counted = with_timed_entries(counted, _entries(calls))
    return replace(
        counted,
        uncounted={**counted.uncounted, **Counter(one.name for one in calls if one.cost is None)},
        setup=replace(counted.setup, notes=(*counted.setup.notes, *_notes(participants, steady, counted))),
        measurement=measurement,
        timeline=tuple(map(_timed_call, calls)),
    )


def _check_timeable(call: Call) -> None:
    if not (all(map(has_values, (*call.inputs, *call.state))) or is_offloaded(call.module, call.inputs)):
        raise OpcostError(
            "meta and fake tensors can't be timed; use opcost.count, or real weights and inputs"
        )


def _settle_lazy_modules(call: Call) -> None:
    """Initialise lazy layers. The call holds a copy of such a model, so only its inputs need keeping."""
    if any(map(torch.nn.parameter.is_lazy, state_of(call.module))):
        with Snapshot(replace(call, model=torch.nn.Identity())).watching():
            call.forward()


def _device(calls: Sequence[OperatorCall]) -> torch.device:
    """The device to time. A model on a GPU does a little work on the CPU too, which is ignored."""
    devices = {
        value.device for call in calls for value in call.outputs if value.device.type not in ("cpu", "meta")
    }
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise OpcostError(
            f"the model runs on {names}, and a profile times one device; profile each part on its own"
        )
    return devices.pop() if devices else torch.device("cpu")


def _assign_floors(calls: Sequence[OperatorCall], device: torch.device, weight_bytes: int) -> Floors:
    """Give each call its floor. If one beats it, the ceilings were measured too low, and are redone."""
    for again in (False, True):
        log.info("measuring the machine's ceilings")
        floors = Floors(calls, cache(partial(measure_ceilings, device, again=again)), weight_bytes)
        for call in calls:
            floors.assign(call)
        if not any(0 < call.seconds < (call.floor_seconds or 0.0) for call in calls):
            break
    return floors


def _entries(calls: Sequence[OperatorCall]) -> tuple[Entry, ...]:
    """Add up the timed calls into one report entry for each phase, module and operator."""
    groups: dict[tuple[Phase, str, str], list[OperatorCall]] = defaultdict(list)
    for call in calls:
        groups[call.place.phase, call.place.module, call.name].append(call)
    entries = []
    for key, group in groups.items():
        floors = [call.floor_seconds for call in group if call.floor_seconds is not None]
        entries.append(
            Entry(
                *key,
                calls=len(group),
                cost=Cost.total([Cost(bytes=0), *(call.cost for call in group if call.cost)]),
                seconds=sum(call.seconds for call in group),
                spread_seconds=timing_of(group).spread,
                floor_seconds=sum(floors) if floors else None,
                bound=main_bound(group),
                speedup=overall_speedup(group),
            )
        )
    return tuple(entries)


def _timed_call(call: OperatorCall) -> TimedCall:
    shapes = tuple(map(str, call.inputs[:_MOST_SHAPES]))
    figures = call.cost, call.floor_seconds, call.bound
    return TimedCall(
        call.place.phase, call.place.module, call.name, call.seconds, shapes, *figures, call.begins
    )


def _notes(participants: Participants, steady: bool, counted: Report) -> Iterator[str]:
    if not steady:
        yield "The model ran other operators from run to run. The rows are those of its first run."
    if is_compiled(participants.call.model) or is_compiled(participants.call.called):
        yield "Time is the compiled model's. Its operators were timed uncompiled, so they don't add up to it."
    if participants.skips_step and counted.backward.calls:
        yield (
            "The optimizer didn't step, so its time is missing. If gradients accumulate, pass a function "
            "that runs all the micro-batches. If a GradScaler is still lowering its scale, train a little."
        )
    if any(state for states in participants.first_states for state in states.values()):
        yield "The optimizer has yet to make its state. These figures are for the later steps, which have it."
