"""A profile's own runs of the model: one that records the operator calls, and many that time them."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass

import torch

from opcost.counting.pricing import Pricer
from opcost.errors import OpcostError
from opcost.measure.timers import Timer, Timing, take_turns
from opcost.profiling.observers import CallRecorder, CallTimer
from opcost.profiling.records import OperatorCall, settle_times, timing_of
from opcost.runtime.call import Call
from opcost.runtime.snapshot import Snapshot

# Until timing has taken so many seconds, so many runs are wanted.
_REPEATS = ((3.0, 25), (8.0, 11), (20.0, 5), (math.inf, 3))
# While the runs disagree, more are made: until each median is known this well, or so many seconds have gone.
_PRECISION, _PATIENCE_SECONDS = 0.02, 60.0

log = logging.getLogger("opcost")


@dataclass(frozen=True)
class TimedRun:
    """A run's operator calls, each with its time, and the time of the ``whole`` with nothing observing it."""

    calls: list[OperatorCall]
    whole: Timing
    device: torch.device
    is_steady: bool  # Whether every run made the same calls.


def record_run(call: Call, snapshot: Snapshot, pricer: Pricer) -> CallRecorder:
    """Run a call once, and return the recorder that holds its operator calls."""
    recorder = CallRecorder(call.module, pricer)
    with snapshot.watching(), recorder.observing():
        recorder.note_returned(call.run())
    return recorder


def device_of(recorder: CallRecorder) -> torch.device:
    """Return the device to time. A model on a GPU does a little work on the CPU too, which is ignored."""
    used = {value.device for call in recorder.calls.values() for value in call.outputs}
    devices = [device for device in used if device.type not in ("cpu", "meta")]
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise OpcostError(
            f"the model runs on {names}, and a profile times one device; profile each part on its own"
        )
    return devices[0] if devices else torch.device("cpu")


def time_run(
    call: Call, snapshot: Snapshot, recorder: CallRecorder, timer: Timer, repeats: int | None
) -> TimedRun:
    """Repeat a recorded run, to time the whole of it and each of its operator calls.

    Observed and unobserved runs take turns, in both orders, so that a change in the machine's speed, or what
    one run leaves in the allocator, falls on both.
    """

    def unobserved() -> float:
        with snapshot.repeating():
            start = timer.now()
            output = call.run()
            seconds = timer.now() - start
            del output  # Freeing the result is the caller's cost.
        return seconds

    def observed() -> bool:
        with snapshot.repeating():
            call_timer = CallTimer(call.module, recorder.pricer, timer)
            with call_timer.observing():
                call.run()
        return call_timer.add_samples(recorder.calls)

    def is_enough(taken: list[list[float]]) -> bool:
        totals = taken[1]
        log.info("timed run %d", len(totals))
        timings = Timing(tuple(totals)), timing_of(recorder.calls.values())
        return len(totals) >= (repeats or _wanted_repeats(timer.now() - start, *timings))

    unobserved()  # Counting and recording warmed the kernels up, but a compiled model compiles only now.
    start = timer.now()
    alike, totals = take_turns([observed, unobserved], is_enough)
    snapshot.restore()
    # Recording can make autograd copy a gradient that it otherwise takes over.
    calls = [one for one in recorder.calls.values() if one.place.phase != "backward" or any(one.samples)]
    settle_times(calls)
    return TimedRun(calls, Timing(tuple(totals)), device_of(recorder), all(alike))


def _wanted_repeats(elapsed: float, *timings: Timing) -> int:
    unsure = any(timing.samples and timing.error > _PRECISION * timing.median for timing in timings)
    if unsure and elapsed < _PATIENCE_SECONDS:
        elapsed = 0.0
    return next(repeats for seconds, repeats in _REPEATS if elapsed < seconds)
