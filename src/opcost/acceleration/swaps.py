"""What a model's graphs run on an example: each region with its modules and its time, and what is left."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import nn
from torch.fx import Interpreter, Node

from opcost.acceleration.example import Example, why_closed
from opcost.acceleration.forwards import Forward
from opcost.capture.backend import CompiledGraph
from opcost.graph.listing import operators_of
from opcost.graph.nodes import origin_of, viewed
from opcost.graph.observed import Watcher, owner_of
from opcost.graph.regions import Region
from opcost.graph.runner import Function
from opcost.graph.support import NO_KERNEL
from opcost.measure.timers import Clock, take_turns
from opcost.reports.swaps import RUNS, Left, Swap
from opcost.torch_private.dynamo_graphs import module_of

_IDLE = (nn.Identity, nn.Sequential)
_SECONDS, _MOST_ROUNDS = 0.5, 4


class Stopwatch(Watcher):
    """Times each step of the graphs that run, or with `original` each of the calls that Dynamo recorded.

    Each figure is kept under the module that was called, as several may share a graph.
    """

    def __init__(self, clock: Clock, original: bool) -> None:
        self._clock, self._original = clock, original
        self._root: Any = None
        self.seconds: dict[tuple[nn.Module, Hashable], float] = defaultdict(float)
        self.runs: Counter[tuple[nn.Module, CompiledGraph]] = Counter()

    @contextmanager
    def calling(self, module: Any) -> Iterator[None]:
        outer, self._root = self._root, module
        yield
        self._root = outer

    def run_graph(self, graph: Any, stepwise: Function, inputs: Sequence[Any]) -> Any:
        self.runs[self._root, graph] += 1
        return _TimedCalls(graph, self.around).run(*inputs) if self._original else stepwise(*inputs)

    @contextmanager
    def around(self, step: Hashable) -> Iterator[None]:
        start = self._clock()
        yield
        self.seconds[self._root, step] += self._clock() - start


class _TimedCalls(Interpreter):
    def __init__(self, graph: CompiledGraph, lap: Callable[[Hashable], AbstractContextManager[None]]) -> None:
        super().__init__(graph.module)
        self._owner, self._lap = graph, lap

    def run_node(self, node: Node) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        with self._lap((self._owner, node.name)):
            return getattr(self, node.op)(node.target, args, kwargs)


def time_regions(example: Example, forwards: Sequence[Forward], clock: Clock) -> Stopwatch:
    """How often each graph runs on the example, and the least time of each step and each original call."""
    deadline = clock() + _SECONDS

    def turn(original: bool) -> Stopwatch:
        stopwatch = Stopwatch(clock, original)
        with example.running(forwards), example.call.grad_mode(), stopwatch.watching():
            example.call.forward()
        return stopwatch

    originals, (least, *others) = take_turns(
        [lambda: turn(original=True), lambda: turn(original=False)],
        lambda taken: len(taken[0]) >= _MOST_ROUNDS or clock() > deadline,
    )
    for stopwatch in (*originals, *others):
        for key, seconds in stopwatch.seconds.items():
            least.seconds[key] = min(least.seconds.get(key, seconds), seconds)
    return least


def swaps_of(times: Stopwatch, names: Mapping[nn.Module, str]) -> Iterator[Swap]:
    by_id, seconds = {id(module): module for module in names}, times.seconds
    for (root, graph), calls in times.runs.items():
        sources = {step: dict.fromkeys(origin_of(node).source for node in step.nodes) for step in graph.steps}
        shares = Counter(source for found in sources.values() for source in found)
        for region in (
            step for step in graph.steps if isinstance(step, Region) and seconds.get((root, step))
        ):
            modules = dict.fromkeys(by_id.get(origin_of(node).owner, root) for node in region.nodes)
            yield Swap(
                modules=tuple(names[module] for module in modules),
                kind=" + ".join(dict.fromkeys(type(module).__name__ for module in modules)),
                calls=calls,
                seconds_before=sum(seconds.get((root, (graph, s)), 0.0) / shares[s] for s in sources[region]),
                seconds_after=seconds[root, region],
                trains=region.trains,
                ops=tuple(operators_of(region)),
            )


def _owners(graph: CompiledGraph) -> set[int]:
    """The ids of the modules whose operators a graph holds, and 0 for the module that is called."""
    own = {module_of(node)[1] for node in graph.module.graph.nodes if node.op.startswith("call")}
    return own.union(*map(_owners, graph.inner))


def passed_over(graphs: Sequence[CompiledGraph], example: Example) -> list[nn.Module]:
    """The layers of torch's that run outside any graph. Dynamo never starts a graph in one by itself, so
    after a graph break in a loop, such as a Sequential's, it leaves them all."""
    captured = set[int]().union(*map(_owners, graphs))
    return [
        module
        for module in example.called
        if type(module).__module__.startswith("torch.nn.") and next(module.children(), None) is None
        if not (
            id(module) in captured
            or module in example.roots
            or isinstance(module, _IDLE)
            or why_closed(module)
        )
    ]


def left_of(
    times: Stopwatch, example: Example, swaps: Sequence[Swap], names: Mapping[nn.Module, str]
) -> tuple[Left, ...]:
    """Every module that did work of its own and is in no region."""
    by_id = {id(module): module for module in names}
    reasons = {module: reason for module in example.modules if (reason := why_closed(module))}
    captured: set[nn.Module] = set()
    for root, graph in times.runs:
        owners = {by_id.get(owner, root) for owner in _owners(graph)}
        captured |= owners
        reasons |= dict.fromkeys(owners if graph.reason else (), graph.reason)
        for step in graph.steps:
            if not isinstance(step, Region) and viewed(step.node) is None and step.inputs:
                name = operators_of(step)[0]
                reason = RUNS + name if step.reason == NO_KERNEL else step.reason.replace("it", name, 1)
                reasons.setdefault(by_id.get(owner_of(step), root), reason)
    for module in example.called.keys() - captured:
        if next(module.parameters(recurse=False), None) is not None or (
            not captured and module in example.roots
        ):
            reasons.setdefault(module, "Dynamo captures no operator of it")
    swapped = {name for swap in swaps for name in swap.modules}
    found = ((module, name) for module, name in names.items() if module in reasons and name not in swapped)
    return tuple(Left(name, type(module).__name__, reasons[module]) for module, name in found)
