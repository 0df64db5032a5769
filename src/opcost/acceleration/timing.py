"""Timing a model with and without its graphs: each region alone, and then the whole call."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.fx import Interpreter, Node

from opcost.acceleration.checking import CheckedCall
from opcost.acceleration.forwards import GraphForward
from opcost.capture.backend import CompiledGraph
from opcost.graph.observed import Watcher
from opcost.graph.runner import GraphFunction
from opcost.measure.timers import HostTimer, Timer, Timing, TimingPair, compare, take_turns

_REGION_SECONDS, _MOST_REGION_ROUNDS = 0.5, 4
_MODEL_SECONDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 2.0, 3, 50
# A result that is in doubt gets more rounds. Five are the fewest that can rule out chance.
_DOUBT_SECONDS, _FEWEST_IN_DOUBT, _MOST_IN_DOUBT = 20.0, 5, 11
_STEADY = 1.1  # The slowest run over the fastest, on a machine that does nothing else.
_LEAST_SPEEDUP = 1.02  # A machine's speed drifts by this much within seconds.


class RegionTimes(Watcher):
    """Times each step of the graphs that run, or with `original` each of the calls that Dynamo recorded.

    Each figure is kept under the module that was called, as several may share a graph. On a GPU a step is
    charged its launch if that takes longer than its kernel, since the device then waits for the host.
    """

    def __init__(self, timer: Timer, original: bool) -> None:
        self._timer, self._original = timer, original
        self._root: Any = None
        self.seconds: dict[tuple[nn.Module, Hashable], float] = defaultdict(float)
        self.runs: Counter[tuple[nn.Module, CompiledGraph]] = Counter()

    @contextmanager
    def calling(self, module: Any) -> Iterator[None]:
        outer, self._root = self._root, module
        try:
            yield
        finally:  # A checkpoint ends its recomputation by raising.
            self._root = outer

    def run_graph(self, graph: Any, stepwise: GraphFunction, inputs: Sequence[Any]) -> Any:
        self.runs[self._root, graph] += 1
        return _TimedInterpreter(graph, self.around).run(*inputs) if self._original else stepwise(*inputs)

    @contextmanager
    def around(self, step: Hashable) -> Iterator[None]:
        start = self._timer.start()
        yield
        self.seconds[self._root, step] += self._timer.seconds_with_launch(self._timer.stop(start))


class _TimedInterpreter(Interpreter):
    """Runs the graph that Dynamo recorded, with each call inside ``around``."""

    def __init__(
        self, graph: CompiledGraph, around: Callable[[Hashable], AbstractContextManager[None]]
    ) -> None:
        super().__init__(graph.module)
        self._owner, self._around = graph, around

    def run_node(self, node: Node) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        with self._around((self._owner, node.name)):
            return getattr(self, node.op)(node.target, args, kwargs)


def time_regions(checked: CheckedCall, forwards: Sequence[GraphForward], timer: Timer) -> RegionTimes:
    """Find how often each graph runs in the call, and the least time of each step and each original call."""
    deadline = timer.now() + _REGION_SECONDS

    def run(original: bool) -> RegionTimes:
        times = RegionTimes(timer, original)
        with checked.running(forwards), checked.call.grad_mode(), times.watching():
            checked.call.forward()
        return times

    originals, (least, *others) = take_turns(
        [partial(run, original=True), partial(run, original=False)],
        lambda taken: len(taken[0]) >= _MOST_REGION_ROUNDS or timer.now() > deadline,
    )
    for times in (*originals, *others):
        for key, seconds in times.seconds.items():
            least.seconds[key] = min(least.seconds.get(key, seconds), seconds)
    return least


def time_model(
    checked: CheckedCall, forwards: Sequence[GraphForward], timer: Timer, saved: float
) -> TimingPair:
    """Time the whole call without the graphs and with them. ``saved`` is what the regions save, timed alone.

    These are wall times, so that a device's wait for the host counts too.
    """

    def accelerated() -> None:
        for forward in forwards:
            forward.install()
        checked.call.run()

    def reset() -> None:
        for forward in forwards:
            forward.remove()
        checked.reset()

    run_rounds = partial(
        compare, (checked.call.run, accelerated), HostTimer(timer.now), reset=reset, warm_up=False
    )
    with checked.running(forwards):
        timings = run_rounds(budget=_MODEL_SECONDS, min_rounds=_FEWEST_ROUNDS, max_rounds=_MOST_ROUNDS)
        done = len(timings[0].samples)
        room = min(_MOST_IN_DOUBT, _MOST_ROUNDS) - done
        if room > 0 and not _is_beyond_doubt(TimingPair(*timings), saved):
            more = run_rounds(budget=_DOUBT_SECONDS, min_rounds=_FEWEST_IN_DOUBT - done, max_rounds=room)
            timings = [Timing(a.samples + b.samples) for a, b in zip(timings, more, strict=True)]
    return TimingPair(*timings)


def is_clear_gain(timings: TimingPair) -> bool:
    """Whether a gain is beyond the noise. Other work only adds time, so the best runs must show it too."""
    before, after = timings.seconds
    best_runs_agree = timings.before.best - timings.after.best >= (before - after) / 2
    return timings.wins and timings.speedup >= _LEAST_SPEEDUP and best_runs_agree


def _is_beyond_doubt(timings: TimingPair, saved: float) -> bool:
    """Whether a few rounds will do. On a busy machine, other work often falls on one side three times."""
    before, after = timings.seconds
    is_steady = all(max(side.samples) <= _STEADY * side.best for side in (timings.before, timings.after))
    return is_steady and is_clear_gain(timings) and saved >= (before - after) / 2
