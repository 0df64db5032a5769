"""Where time is lost, worst first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from opcost.costs import Cost
from opcost.profiling.advice import Case, advise
from opcost.profiling.chains import Chain
from opcost.profiling.floors import Floors
from opcost.profiling.gains import Racer
from opcost.profiling.records import OperatorCall, timing_of
from opcost.reports.measurement import Finding, main_bound

_LEAST_SHARE = 0.01  # Of the operators' time.
_LEAST_SHARE_ALONE = 0.001  # For a measured remedy, when there is nothing else to report.
_FAR_FROM_FLOOR = 2.0  # Nearer than this, a library's kernel is about as good as they come.
_DISTURBED = 5.0  # So far over the best run, the usual one is a wait for a thread that lost its core.
_MOST_FINDINGS = 12


def find(chains: Iterable[Chain], floors: Floors, racer: Racer, total_seconds: float) -> list[Finding]:
    """One finding for each line of code and run of operators, however many modules or shapes it serves."""
    groups: dict[Hashable, list[Case]] = defaultdict(list)
    for (line, _), alike in _by_line_and_shapes(chains).items():
        # Calls on the same shapes are judged together, so that noise doesn't pick some layers out of many.
        steps = [part for chain in alike for step in chain.steps for part in _with_effects(step)]
        # Even the best run has to be slow, as other work on the machine lands mostly in long operators.
        timing = timing_of(steps)
        far = timing.best > _FAR_FROM_FLOOR * sum(map(floors.within_reach, steps))
        is_disturbed = timing.median > _DISTURBED * timing.best
        if (far and not is_disturbed) or alike[0].fusable:
            groups[line] += [_case(chain, floors) for chain in alike]
    findings: list[Finding] = []
    for cases in sorted(groups.values(), key=_lost, reverse=True):
        least = _LEAST_SHARE if findings else _LEAST_SHARE_ALONE
        if _lost(cases) < least * total_seconds or len(findings) == _MOST_FINDINGS:
            break
        finding = _finding(sorted(cases, key=lambda case: -_lost([case])), racer)
        slow = finding.seconds > _FAR_FROM_FLOOR * finding.floor_seconds
        if finding.speedup or (slow and _lost(cases) >= _LEAST_SHARE * total_seconds):
            findings.append(finding)
    return findings


def _by_line_and_shapes(chains: Iterable[Chain]) -> dict[tuple[Hashable, Hashable], list[Chain]]:
    groups: dict[tuple[Hashable, Hashable], list[Chain]] = defaultdict(list)
    for chain in chains:
        if chain.working[0].cost is not None:
            line = (
                tuple(step.name for step in chain.working),
                chain.working[0].source,
                chain.accelerable,
            )
            groups[line, tuple(value.shape for value in chain.inputs)].append(chain)
    return groups


def _case(chain: Chain, floors: Floors) -> Case:
    steps = [part for step in chain.steps for part in _with_effects(step)]
    floor = sum(step.floor_seconds or 0.0 for step in steps)
    if len(chain.working) > 1:
        # One kernel would move only what goes in and what comes out. Its gradient needs at least as much.
        traffic = sum(value.bytes for value in (*chain.inputs, *chain.outputs))
        cost = replace(Cost.total(step.cost for step in chain.steps if step.cost), bytes=traffic)
        passes = 2 if len(steps) > len(chain.steps) else 1
        floor = min(floor, passes * floors.floor(cost, chain.inputs)[0])
    return Case(chain, sum(step.seconds for step in steps), floor, main_bound(steps) or "memory")


def _finding(cases: Sequence[Case], racer: Racer) -> Finding:
    worst = cases[0].chain

    def lost_at(position: int) -> float:
        """Without the backward work, where a plain division's six operators would outweigh a slow call."""
        steps = (case.chain.working[position] for case in cases)
        return sum(step.seconds - (step.floor_seconds or 0.0) for step in steps)

    position = max(range(len(worst.working)), key=lost_at)
    lead = worst.working[position]
    finding = Finding(
        op=lead.name,
        module=lead.place.module,
        seconds=sum(case.seconds for case in cases),
        floor_seconds=sum(case.floor_seconds for case in cases),
        advice="",
        bound=cases[0].bound,
        calls=len(cases),
        ops=tuple(step.name for step in worst.working),
        modules=tuple(dict.fromkeys(case.chain.working[position].place.module for case in cases)),
        shapes=tuple(map(str, worst.inputs)),
        source=str(lead.source),
        code=lead.source.code,
    )
    return advise(finding, cases, position, racer)


def _with_effects(step: OperatorCall) -> list[OperatorCall]:
    return [step, *step.effects]


def _lost(cases: Iterable[Case]) -> float:
    return sum(case.seconds - case.floor_seconds for case in cases)
