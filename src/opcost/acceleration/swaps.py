"""The account of an acceleration: each region with its modules and times, and the modules that are left."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from torch import nn

from opcost.acceleration.forwards import why_not_replaceable
from opcost.acceleration.timing import RegionTimes
from opcost.capture.backend import CompiledGraph
from opcost.graph.listing import operators_of
from opcost.graph.nodes import origin_of, view_parent
from opcost.graph.observed import module_id_of
from opcost.graph.regions import GraphStep, Region
from opcost.lowering.refusals import Refusal
from opcost.reports.swaps import Left, Swap
from opcost.torch_private.dynamo_graphs import module_of
from opcost.trials.discovery import Participants

_IDLE = (nn.Identity, nn.Sequential)


def swaps_of(times: RegionTimes, names: Mapping[nn.Module, str]) -> Iterator[Swap]:
    """A `Swap` for each region that ran. Regions that share an original call share its time equally."""
    by_id, seconds = {id(module): module for module in names}, times.seconds
    for (root, graph), calls in times.runs.items():
        if not graph.link:
            continue
        shares = Counter(source for step in graph.steps for source in _sources(step))
        for region in graph.link.steps:
            if not (isinstance(region, Region) and seconds.get((root, region))):
                continue
            modules = dict.fromkeys(by_id.get(origin_of(node).module_id, root) for node in region.nodes)
            originals = (seconds.get((root, (graph, call)), 0.0) / shares[call] for call in _sources(region))
            yield Swap(
                modules=tuple(names[module] for module in modules),
                kind=" + ".join(dict.fromkeys(type(module).__name__ for module in modules)),
                calls=calls,
                seconds_before=sum(originals),
                seconds_after=seconds[root, region],
                trains=region.needs_grad,
                ops=tuple(operators_of(region)),
            )


def _sources(step: GraphStep) -> list[str]:
    """The names of the calls in Dynamo's graph that a step's operators come from."""
    return list(dict.fromkeys(origin_of(node).source for node in step.nodes))


def _owners(graph: CompiledGraph) -> set[int]:
    """The ids of the modules whose operators a graph holds, and 0 for the module that is called."""
    own = {module_of(node)[1] for node in graph.module.graph.nodes if node.op.startswith("call")}
    return own.union(*map(_owners, graph.inner))


def uncaptured_layers(graphs: Sequence[CompiledGraph], example: Participants) -> list[nn.Module]:
    """The layers of torch's that run outside any graph.

    Dynamo never starts a graph in one by itself, so after a graph break in a loop, such as a Sequential's, it
    leaves them all.
    """
    captured = set[int]().union(*map(_owners, graphs))
    left = (module for module in example.called if id(module) not in captured)
    return [module for module in left if _is_torch_layer(module) and module not in example.outermost]


def _is_torch_layer(module: nn.Module) -> bool:
    """Return whether a module is a leaf of torch's that does some work, and whose forward we can replace."""
    is_leaf = next(module.children(), None) is None
    is_torchs = type(module).__module__.startswith("torch.nn.")
    return is_leaf and is_torchs and not isinstance(module, _IDLE) and not why_not_replaceable(module)


def unswapped_modules(
    times: RegionTimes, example: Participants, swaps: Sequence[Swap], names: Mapping[nn.Module, str]
) -> tuple[Left, ...]:
    """Every module that did work of its own and is in no region, with the reason."""
    by_id = {id(module): module for module in names}
    reasons = {module: reason for module in names if (reason := why_not_replaceable(module))}
    operators: dict[nn.Module, str] = {}
    captured: set[nn.Module] = set()
    for root, graph in times.runs:
        owners = {by_id.get(owner, root) for owner in _owners(graph)}
        captured |= owners
        if graph.reason:
            reasons |= dict.fromkeys(owners, graph.reason)
        for step in graph.steps:
            if not isinstance(step, Region) and view_parent(step.node) is None and step.inputs:
                name, module = operators_of(step)[0], by_id.get(module_id_of(step), root)
                if module not in reasons and step.reason.kind is Refusal.NO_KERNEL:
                    operators[module], reasons[module] = name, f"it runs {name}"
                reasons.setdefault(module, step.reason.about(name))
    for module in set(example.called) - captured:
        has_weights = next(module.parameters(recurse=False), None) is not None
        if has_weights or (not captured and module in example.outermost):
            reasons.setdefault(module, "Dynamo captures no operator of it")
    swapped = {name for swap in swaps for name in swap.modules}
    found = ((module, name) for module, name in names.items() if module in reasons and name not in swapped)
    return tuple(
        Left(name, type(module).__name__, reasons[module], operators.get(module, ""))
        for module, name in found
    )
