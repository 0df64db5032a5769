"""`profile`."""

from __future__ import annotations

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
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
from opcost.measure.timers import Timer, Timing, take_turns, timer_for
from opcost.profiling.ceilings import measure_ceilings
from opcost.profiling.chains import find_chains
from opcost.profiling.findings import find
from opcost.profiling.floors import Floors
from opcost.profiling.gains import Racer
from opcost.profiling.observers import CallRecorder, CallTimer
from opcost.profiling.records import OperatorCall, settle_times, timing_of
from opcost.reports.measurement import Measurement, main_bound, overall_speedup
from opcost.reports.report import Entry, Phase, Report
from opcost.runtime.call import Backward, Call, is_offloaded, state_of
from opcost.runtime.interrupts import safe_interrupts
from opcost.runtime.snapshot import Snapshot
from opcost.runtime.tensors import distinct_bytes, has_values
from opcost.torch_private.compiled import is_compiled

# Until timing has taken so many seconds, so many runs are wanted.
_REPEATS = ((3.0, 25), (8.0, 11), (20.0, 5), (math.inf, 3))
# While the runs disagree, more are made: until each median is known this well, or so many seconds have gone.
_PRECISION, _PATIENCE_SECONDS = 0.02, 60.0

log = logging.getLogger("opcost")


@safe_interrupts()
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
) -> Report:
    """Count a model, time each of its operators, and find those that run slower than their cost allows.

    The arguments are those of `count`, and the model and inputs are likewise left as they were.

    Args:
        repeats: The number of timed runs. By default 3 to 25: more for a quicker or noisier model.
    """
    if repeats is not None and (type(repeats) is not int or repeats < 1):
        raise OpcostError(f"repeats must be a whole number, 1 or more, not {repeats!r}")
    call = Call.of(model, args, kwargs, backward)
    _settle_lazy_modules(call)
    state = state_of(call.module)
    if not (all(map(has_values, (*call.inputs, *state))) or is_offloaded(call.module, call.inputs)):
        raise OpcostError(
            "meta and fake tensors can't be timed; use opcost.count, or real weights and inputs"
        )
    counted = count(
        call.model,
        call.args,
        call.kwargs,
        backward=backward,
        convention=convention,
        strict=strict,
        rules=rules,
    )
    if any(collective.group_size > 1 for collective in counted.collectives):
        # Each rank would run it as often as its own timings ask, and wait for the others for ever.
        raise OpcostError(
            "the model talks to other ranks; profile it before you shard or wrap it, or count it"
        )

    pricer, snapshot = Pricer(rules), Snapshot(call)
    survey = CallRecorder(call.module, pricer)
    with snapshot.watching(), survey.observing():
        survey.note_returned(call.run())
    steps = list(survey.steps.values())
    device = _device(steps)
    timer = timer_for(device)
    try:
        whole, steady = _time(
            call, snapshot, timer, partial(CallTimer, call.module, pricer, timer), survey.steps, repeats
        )
    finally:
        snapshot.restore()

    steps = [step for step in steps if step.place.phase != "backward" or any(step.samples)]
    settle_times(steps)
    floors = _assign_floors(steps, device, distinct_bytes(state))
    racer = Racer(timer)
    exported = isinstance(model, torch.export.ExportedProgram)
    chains = find_chains(steps, None if exported else call.module, bool(backward))
    findings = find(chains, floors, racer, sum(step.seconds for step in steps))
    for step in sorted(steps, key=lambda step: -step.seconds):
        if step.place.phase == "forward" and (race := racer.kernel(step)):
            step.speedup = race.speedup
    counted = with_timed_entries(counted, _entries(steps))
    return replace(
        counted,
        uncounted={**counted.uncounted, **Counter(step.name for step in steps if step.cost is None)},
        setup=replace(counted.setup, notes=(*counted.setup.notes, *_notes(call, steady))),
        measurement=Measurement(
            whole.median, whole.spread, len(whole.samples), floors.ceilings, tuple(findings)
        ),
    )


def _settle_lazy_modules(call: Call) -> None:
    """Give them their weights. The call holds a copy of such a model, so only its inputs need keeping."""
    if any(map(torch.nn.parameter.is_lazy, state_of(call.module))):
        with Snapshot(replace(call, model=torch.nn.Identity())).watching():
            call.forward()


def _device(steps: Sequence[OperatorCall]) -> torch.device:
    """Where the work is. A model on a GPU does a little on the CPU too."""
    devices = {
        value.device for step in steps for value in step.outputs if value.device.type not in ("cpu", "meta")
    }
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise OpcostError(
            f"the model runs on {names}, and a profile times one device; profile each part on its own"
        )
    return devices.pop() if devices else torch.device("cpu")


def _time(
    call: Call,
    snapshot: Snapshot,
    timer: Timer,
    stopwatch: Callable[[], CallTimer],
    steps: dict[Hashable, OperatorCall],
    repeats: int | None,
) -> tuple[Timing, bool]:
    """Give the steps their samples. Returns the unobserved time, and whether every run made the same calls.

    Observed and unobserved runs take turns, in both orders, so that a change in the machine's speed, or what
    one run leaves in the allocator, falls on both.
    """

    def unobserved() -> float:
        _reset(snapshot)
        start = timer.now()
        output = call.run()
        seconds = timer.now() - start
        del output  # Freeing the result is the caller's cost.
        return seconds

    def observed() -> bool:
        _reset(snapshot)
        watch = stopwatch()
        with watch.observing():
            call.run()
        return watch.add_samples(steps)

    def is_enough(taken: list[list[float]]) -> bool:
        log.info("timed run %d", len(taken[1]))
        timings = Timing(tuple(taken[1])), timing_of(steps.values())
        return len(taken[1]) >= (repeats or _wanted_repeats(timer.now() - start, *timings))

    _reset(snapshot)
    call.run()  # The count and the survey warmed the kernels up, but a compiled model compiles only now.
    start = timer.now()
    alike, totals = take_turns([observed, unobserved], is_enough)
    return Timing(tuple(totals)), all(alike)


def _reset(snapshot: Snapshot) -> None:
    snapshot.restore()
    snapshot.clear_gradients()


def _assign_floors(steps: Sequence[OperatorCall], device: torch.device, weight_bytes: int) -> Floors:
    """If an operator beats its floor, the machine was busy when it was measured, so it gets one more try."""
    for again in (False, True):
        log.info("measuring the machine's ceilings")
        floors = Floors(steps, cache(partial(measure_ceilings, device, again=again)), weight_bytes)
        for step in steps:
            floors.assign(step)
        if not any(0 < step.seconds < (step.floor_seconds or 0.0) for step in steps):
            break
    return floors


def _wanted_repeats(elapsed: float, *timings: Timing) -> int:
    unsure = any(timing.samples and timing.error > _PRECISION * timing.median for timing in timings)
    if unsure and elapsed < _PATIENCE_SECONDS:
        elapsed = 0.0
    return next(repeats for seconds, repeats in _REPEATS if elapsed < seconds)


def _entries(steps: Sequence[OperatorCall]) -> tuple[Entry, ...]:
    groups: dict[tuple[Phase, str, str], list[OperatorCall]] = defaultdict(list)
    for step in steps:
        groups[step.place.phase, step.place.module, step.name].append(step)
    entries = []
    for key, group in groups.items():
        floors = [step.floor_seconds for step in group if step.floor_seconds is not None]
        entries.append(
            Entry(
                *key,
                calls=len(group),
                cost=Cost.total([Cost(bytes=0), *(step.cost for step in group if step.cost)]),
                seconds=sum(step.seconds for step in group),
                spread_seconds=timing_of(group).spread,
                floor_seconds=sum(floors) if floors else None,
                bound=main_bound(group),
                speedup=overall_speedup(group),
            )
        )
    return tuple(entries)


def _notes(call: Call, steady: bool) -> list[str]:
    notes = []
    if not steady:
        notes.append("The model ran other operators from run to run. The rows are those of its first run.")
    if is_compiled(call.model):
        notes.append(
            "Time is the compiled model's. Its operators were timed uncompiled, so they don't add up to it."
        )
    return notes
