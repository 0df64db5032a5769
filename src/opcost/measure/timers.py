"""Timing work on the device that does it, and comparing callables fairly."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from opcost.errors import OpcostError
from opcost.torch_private.cuda_timing import stall_stream

Clock = Callable[[], float]
Span = Any  # What a timer's `start` or `stop` returns, which only that timer can read.
T = TypeVar("T")


class Timer(Protocol):
    """Times spans of work. On a device with a queue, a span's length is known only later."""

    def start(self) -> Span:
        """Begin a span."""

    def stop(self, start: Span) -> Span:
        """End the span that ``start`` began, and return it."""

    def seconds(self, span: Span) -> float:
        """How long the device worked in a span. It waits for the work if need be."""

    def seconds_with_launch(self, span: Span) -> float:
        """The longer of `seconds` and the host's time to queue the work, since either holds a model back."""

    def now(self) -> float:
        """The wall clock, once the device is idle."""


class HostTimer:
    """Times work that is done when its call returns, by a clock."""

    def __init__(self, clock: Clock = time.perf_counter) -> None:
        self._clock = clock

    def start(self) -> float:
        return self._clock()

    def stop(self, start: float) -> float:
        return self._clock() - start

    def seconds(self, span: float) -> float:
        return span

    def seconds_with_launch(self, span: float) -> float:
        return span

    def now(self) -> float:
        return self._clock()


class CudaQueue:
    """The current stream of a CUDA device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def record(self) -> torch.cuda.Event:
        """An event that notes when the device reaches this point."""
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def stall(self, cycles: int) -> None:
        """Keep the device busy."""
        with torch.cuda.device(self._device):
            stall_stream(cycles)

    def drain(self) -> None:
        """Wait for all queued work."""
        torch.cuda.synchronize(self._device)


class _EventSpan(NamedTuple):
    start: torch.cuda.Event
    end: torch.cuda.Event
    host_seconds: float


class EventTimer:
    """Times queued work, by two events on the device.

    An idle device would pass the first event at once, and the span would hold the wait for the launch. So the
    device is stalled first, for longer whenever it was seen to get to that event before the launch was over.
    """

    _FIRST_STALL, _LONGEST_STALL = 1 << 17, 1 << 21  # Cycles: about 0.07 and 1 ms.

    def __init__(self, queue: CudaQueue, clock: Clock = time.perf_counter) -> None:
        self._queue, self._clock = queue, clock
        self._stall = self._FIRST_STALL

    def start(self) -> tuple[torch.cuda.Event, float]:
        self._queue.stall(self._stall)
        return self._queue.record(), self._clock()

    def stop(self, start: tuple[torch.cuda.Event, float]) -> _EventSpan:
        """Record the end event and return the span. If the device got to the start first, stall longer."""
        event, started = start
        host_seconds = self._clock() - started
        end = self._queue.record()
        if event.query():
            self._stall = min(2 * self._stall, self._LONGEST_STALL)
        return _EventSpan(event, end, host_seconds)

    def seconds(self, span: _EventSpan) -> float:
        span.end.synchronize()
        return float(span.start.elapsed_time(span.end)) / 1000

    def seconds_with_launch(self, span: _EventSpan) -> float:
        return max(self.seconds(span), span.host_seconds)

    def now(self) -> float:
        self._queue.drain()
        return self._clock()


def timer_for(device: torch.device) -> Timer:
    """The timer of a device's work."""
    if device.type == "cpu":
        return HostTimer()
    if device.type == "cuda":
        return EventTimer(CudaQueue(device))
    fix = "use opcost.count, or real tensors" if device.type == "meta" else "use the CPU or CUDA"
    raise OpcostError(f"opcost can't time work on the {device.type} device; {fix}")


@dataclass(frozen=True)
class Timing:
    """Repeated measurements of one thing, in seconds."""

    samples: tuple[float, ...]

    @property
    def median(self) -> float:
        """The median sample."""
        return statistics.median(self.samples)

    @property
    def best(self) -> float:
        """The shortest sample, which other work disturbed least."""
        return min(self.samples)

    @property
    def quartiles(self) -> tuple[float, float]:
        """The lower and upper quartiles. Other work only ever adds time, so the lower is the steadier."""
        if len(self.samples) < 2:
            return self.median, self.median
        low, _, high = statistics.quantiles(self.samples, n=4, method="inclusive")
        return low, high

    @property
    def spread(self) -> float:
        """Half the range between the quartiles."""
        low, high = self.quartiles
        return (high - low) / 2

    @property
    def error(self) -> float:
        """The median's standard error, 1.25 sigma / sqrt(n), where a normal spread is 0.67 sigma."""
        return float(1.86 * self.spread / len(self.samples) ** 0.5)


@dataclass(frozen=True)
class TimingPair:
    """The timings of some code before and after a change."""

    before: Timing
    after: Timing

    @property
    def seconds(self) -> tuple[float, float]:
        """The lower quartiles, before and after. Interruptions would inflate the slower side's median."""
        return self.before.quartiles[0], self.after.quartiles[0]

    @property
    def speedup(self) -> float:
        """How many times as fast the code is after the change."""
        return self.seconds[0] / self.seconds[1]

    @property
    def wins(self) -> bool:
        """Whether the change is faster by more than the noise.

        The middle halves must not overlap, and chance must explain the order of the runs less than once in a
        hundred times (the Mann-Whitney test). Too few runs for that must all be faster by a quarter.
        """
        before, after = self.before.samples, self.after.samples
        pairs = len(before) * len(after)
        lost = sum(ours >= theirs for ours in after for theirs in before)
        deviation = (pairs * (len(before) + len(after) + 1) / 12) ** 0.5
        is_unlikely = pairs / 2 - lost > 2.33 * deviation or 1.25 * max(after) < min(before)
        return is_unlikely and self.after.quartiles[1] < self.before.quartiles[0]


def take_turns(turns: Sequence[Callable[[], T]], is_enough: Callable[[list[list[T]]], bool]) -> list[list[T]]:
    """Call each function once a round until ``is_enough`` accepts their results, and return those.

    The order reverses each round, so that a drift in the machine's speed, or what one leaves in the cache,
    falls on all alike.
    """
    results: list[list[T]] = [[] for _ in turns]
    order = list(zip(turns, results, strict=True))
    while not (results[0] and is_enough(results)):
        with collector_paused():
            for turn, taken in order:
                taken.append(turn())
        order.reverse()
    return results


def compare(
    functions: Sequence[Callable[[], object]],
    timer: Timer,
    *,
    budget: float = 0.05,
    min_rounds: int = 5,
    max_rounds: int = 200,
) -> list[Timing]:
    """Time one call of each function, round after round, until ``budget`` seconds are spent.

    The first round only warms them up.
    """
    deadline = 0.0

    def turn(function: Callable[[], object]) -> Span:
        start = timer.start()
        function()
        return timer.stop(start)

    def is_enough(spans: list[list[Span]]) -> bool:
        nonlocal deadline
        rounds = len(spans[0]) - 1
        if not rounds:
            deadline = timer.now() + budget
        return rounds >= max_rounds or (rounds >= min_rounds and timer.now() >= deadline)

    spans = take_turns([partial(turn, function) for function in functions], is_enough)
    return [Timing(tuple(map(timer.seconds, taken[1:]))) for taken in spans]


@contextmanager
def collector_paused() -> Iterator[None]:
    """Keep Python's garbage collector from landing in some operator's time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
