"""Finding where time is lost, worst first."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from opcost.costs import Cost
from opcost.profiling.advice import Adviser
from opcost.profiling.chains import Chain, Repeats, find_chains
from opcost.profiling.floors import Floors
from opcost.profiling.layers import is_torchs, layer_of
from opcost.profiling.records import OperatorCall, TensorInfo, timing_of
from opcost.reports.measurement import Finding, main_bound
from opcost.source_lines import SourceLine
from opcost.torch_private.dispatch import schema_of

_LEAST_SHARE = 0.01  # Of the operators' time.
_LEAST_SHARE_ALONE = 0.001  # For a measured remedy, when there is nothing else to report.
_FAR_FROM_FLOOR = 2.0  # Nearer than this, a library's kernel is about as good as they come.
_DISTURBED = 5.0  # A median so many times the best run points to a busy machine, and not to the operator.
_MOST_FINDINGS = 12


@dataclass(frozen=True)
class _Loss:
    """A finding before it has advice."""

    finding: Finding
    is_slow: bool  # Whether it is worth reporting even with no remedy.
    parts: Sequence[Repeats] = ()  # The one that loses most first. A whole phase has none.


def find_losses(
    calls: Sequence[OperatorCall], floors: Floors, adviser: Adviser, checkpoint_line: SourceLine
) -> list[Finding]:
    """Return a finding for each slow layer or other chain, for the optimizer, and for recomputation."""
    chains = find_chains(calls, any(call.place.phase == "backward" for call in calls))
    losses = [
        *_joined_by_layer(_chain_losses(chains, floors)),
        *_phase_losses(calls, floors, checkpoint_line),
    ]
    total = sum(call.seconds for call in calls)
    findings: list[Finding] = []
    for loss in sorted(losses, key=lambda loss: -loss.finding.lost_seconds):
        lost = loss.finding.lost_seconds
        least_share = _LEAST_SHARE if findings else _LEAST_SHARE_ALONE
        if lost <= least_share * total or len(findings) == _MOST_FINDINGS:
            break
        if loss.parts:
            finding = adviser.advise(loss.finding, loss.parts)
        else:
            finding = adviser.advise_on_phase(loss.finding)
        if finding.speedup or (loss.is_slow and lost >= _LEAST_SHARE * total):
            findings.append(finding)
    return findings


def _chain_losses(chains: Iterable[Chain], floors: Floors) -> Iterator[_Loss]:
    """Group the chains by their operators and source line, and yield the time that each group loses."""
    by_line: dict[Hashable, list[Chain]] = defaultdict(list)
    for chain in chains:
        if chain.working[0].cost is not None:
            names = tuple(call.name for call in chain.working)
            first = chain.working[0]
            by_line[names, first.source, first.has_causal_mask, _layer_class(first)].append(chain)
    for group in by_line.values():
        # Calls on the same shapes are judged together, so that noise doesn't pick some layers out of many.
        by_shapes: dict[Hashable, list[Chain]] = defaultdict(list)
        for chain in group:
            by_shapes[tuple(info.shape for info in chain.inputs)].append(chain)
        slow = [chain for alike in by_shapes.values() if _is_slow(alike, floors) for chain in alike]
        if group[0].fusable:
            yield _chain_loss(group, floors, is_slow=True)
        else:
            yield _chain_loss(slow or group, floors, is_slow=bool(slow))


def _layer_class(call: OperatorCall) -> type | None:
    run = layer_of(call)
    return type(run.module) if run else None


def _joined_by_layer(losses: Iterable[_Loss]) -> Iterator[_Loss]:
    """Make one loss of all those in layers of one class."""
    by_class: dict[type, list[_Loss]] = defaultdict(list)
    for loss in sorted(losses, key=lambda loss: -loss.finding.lost_seconds):
        if kind := _layer_class(loss.parts[0].chains[0].working[0]):
            by_class[kind].append(loss)
        else:
            yield loss
    for kind, group in by_class.items():
        parts = [loss.parts[0] for loss in group]
        calls = {call for part in parts for chain in part.chains for call in chain.working}
        runs = dict.fromkeys(layer_of(chain.working[0]) for part in parts for chain in part.chains)
        worst = next(filter(None, runs))
        finding = replace(
            group[0].finding,
            seconds=sum(loss.finding.seconds for loss in group),
            floor_seconds=sum(loss.finding.floor_seconds for loss in group),
            calls=len(runs),
            ops=tuple(call.name for call in worst.calls if call in calls),
            modules=tuple(dict.fromkeys(name for loss in group for name in loss.finding.modules)),
            kind=kind.__name__,
            is_layer=True,
        )
        yield _Loss(finding, any(loss.is_slow for loss in group), parts)


def _is_slow(chains: Sequence[Chain], floors: Floors) -> bool:
    """Whether some chains are far from their floor even in their best run, and weren't just disturbed."""
    calls = [call for chain in chains for call in chain.with_backward]
    timing = timing_of(calls)
    is_far = timing.best > _FAR_FROM_FLOOR * sum(map(floors.within_reach, calls))
    return is_far and timing.median <= _DISTURBED * timing.best


def _chain_loss(chains: Sequence[Chain], floors: Floors, is_slow: bool) -> _Loss:
    """Sum up a group of like chains as one finding, named after the call that loses the most time."""
    seconds = {chain: sum(call.seconds for call in chain.with_backward) for chain in chains}
    floor = {chain: _floor_of(chain, floors) for chain in chains}
    chains = sorted(chains, key=lambda chain: floor[chain] - seconds[chain])
    worst = chains[0]

    def lost_at(position: int) -> float:
        """Leave out the backward work, where a plain division's six operators would outweigh a slow call."""
        return sum(_lost(chain.working[position]) for chain in chains)

    # A copy that autograd makes for itself isn't in the user's code, so it doesn't name a finding.
    own = [at for at, call in enumerate(worst.working) if call in worst.needed]
    position = max(own or range(len(worst.working)), key=lost_at)
    lead = worst.working[position]
    module = lead.module_runs[-1].module if lead.module_runs else None
    is_layer = module is not None and is_torchs(module) and next(module.children(), None) is None
    kind = lead.kind
    if is_layer:
        kind = " + ".join(dict.fromkeys(call.kind for call in worst.working if call.kind))
    finding = Finding(
        op=lead.name,
        module=lead.place.module,
        seconds=sum(seconds.values()),
        floor_seconds=sum(floor.values()),
        advice="",
        bound=main_bound(worst.with_backward) or "memory",
        calls=len(chains),
        ops=tuple(call.name for call in worst.working),
        modules=tuple(dict.fromkeys(chain.working[position].place.module for chain in chains)),
        shapes=tuple(map(str, worst.inputs)),
        source=str(lead.source),
        code=lead.source.code,
        kind=kind,
        is_layer=is_layer,
    )
    return _Loss(finding, is_slow and _is_far(finding), [Repeats(chains, position)])


def _floor_of(chain: Chain, floors: Floors) -> float:
    calls = chain.with_backward
    floor = sum(call.floor_seconds or 0.0 for call in calls)
    if len(chain.working) == 1:
        return floor
    # One kernel would move only what goes in and what comes out. Its gradient needs at least as much.
    traffic = sum(info.bytes for info in (*chain.inputs, *chain.outputs))
    passes = 2 if len(calls) > len(chain.calls) else 1
    return min(floor, passes * _floor_as_one(chain.calls, traffic, chain.inputs, floors))


def _floor_as_one(
    calls: Sequence[OperatorCall], traffic: int, inputs: Sequence[TensorInfo], floors: Floors
) -> float:
    cost = replace(Cost.total(call.cost for call in calls if call.cost), bytes=traffic)
    return floors.floor(cost, inputs)[0]


def _phase_losses(
    calls: Sequence[OperatorCall], floors: Floors, checkpoint_line: SourceLine
) -> Iterator[_Loss]:
    """The losses of the optimizer, whose floor is one pass over its tensors, and of recomputation."""
    if stepping := [call for call in calls if call.place.phase == "optimizer"]:
        members = set(stepping)
        inputs = {t: None for call in stepping for t in call.inputs if t.producer not in members}
        written = {t for call in stepping for t in _written_by(call) if t in inputs}
        traffic = sum(info.bytes for info in (*inputs, *written))
        apart = sum(call.floor_seconds or 0.0 for call in stepping)
        floor = min(apart, _floor_as_one(stepping, traffic, list(inputs), floors))
        finding = _phase_finding(stepping, floor, max(stepping, key=_lost).source)
        yield _Loss(finding, _is_far(finding))
    if repeated := [call for call in calls if call.place.phase == "recompute"]:
        yield _Loss(_phase_finding(repeated, 0.0, checkpoint_line), is_slow=True)


def _phase_finding(calls: Sequence[OperatorCall], floor: float, source: SourceLine) -> Finding:
    """Sum up all the calls of one phase, such as the optimizer's, as one finding."""
    ops: Counter[str] = Counter()
    modules: Counter[str] = Counter()
    working = [call for call in calls if not call.is_free] or calls
    for call in working:
        ops.update({call.name: call.seconds})
        modules.update({call.place.module: call.seconds})
    names = tuple(name for name, _ in ops.most_common())
    places = tuple(name for name, _ in modules.most_common())
    return Finding(
        op=names[0],
        module=places[0],
        seconds=sum(call.seconds for call in calls),
        floor_seconds=floor,
        advice="",
        bound=main_bound(calls) or "memory",
        calls=len(working),
        ops=names,
        modules=places,
        source=str(source),
        code=source.code,
        phase=calls[0].place.phase,
    )


def _written_by(call: OperatorCall) -> list[TensorInfo]:
    return schema_of(call.op).written(call.args, call.kwargs)


def _is_far(finding: Finding) -> bool:
    return finding.seconds > _FAR_FROM_FLOOR * finding.floor_seconds


def _lost(call: OperatorCall) -> float:
    return call.seconds - (call.floor_seconds or 0.0)
