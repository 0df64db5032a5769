"""Adding a profile's times, findings and remedies to the report of its count."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from opcost.costs import Cost
from opcost.profiling.model_remedies import ModelRemedies
from opcost.profiling.records import OperatorCall, timing_of
from opcost.profiling.runs import TimedRun
from opcost.reports.ceilings import Ceilings
from opcost.reports.interface import Report
from opcost.reports.measurement import Finding, Measurement, TimedCall, main_bound, overall_speedup
from opcost.reports.report import Entry, Phase
from opcost.torch_private.compiled import is_compiled
from opcost.trials.discovery import Participants

_MOST_SHAPES = 4  # Of one call in the timeline. An optimizer's call may have thousands of inputs.
_NOT_OPERATORS = ("prim.PythonOp.", "triton.", "module.")


def measurement_of(
    run: TimedRun,
    ceilings: Ceilings,
    findings: Sequence[Finding],
    remedies: ModelRemedies | None,
    saved_by_edits: float,
) -> Measurement:
    """Return the figures of the whole call. ``remedies`` is None if none were tried."""
    whole = run.whole
    measurement = Measurement(whole.median, whole.spread, len(whole.samples), ceilings, tuple(findings))
    if remedies is None:
        return measurement
    saved = min(remedies.saved_in_all(saved_by_edits), whole.median)
    return replace(
        measurement, remedies=remedies.ranked(), dismissed=tuple(remedies.dismissed), saved_seconds=saved
    )


def report_of(counted: Report, participants: Participants, run: TimedRun, measurement: Measurement) -> Report:
    """Return a count's report with the timed calls in place of its entries."""
    uncounted = Counter(call.name for call in run.calls if call.cost is None)
    notes = (*counted.setup.notes, *_notes(counted, participants, run))
    return replace(
        counted,
        entries=tuple(_entries(counted, run.calls)),
        uncounted={**counted.uncounted, **uncounted},
        setup=replace(counted.setup, notes=notes),
        measurement=measurement,
        timeline=tuple(map(_timed_call, run.calls)),
    )


def _entries(counted: Report, calls: Sequence[OperatorCall]) -> Iterator[Entry]:
    """Yield one entry for each phase, module and operator, with the count's MACs by dtype if they match."""
    groups: dict[tuple[Phase, str, str], list[OperatorCall]] = defaultdict(list)
    for call in calls:
        groups[call.place.phase, call.place.module, call.name].append(call)
    twins = {(entry.phase, entry.module, entry.op): entry for entry in counted.entries}
    for key, group in groups.items():
        cost = Cost.total([Cost(bytes=0), *(call.cost for call in group if call.cost)])
        floors = [call.floor_seconds for call in group if call.floor_seconds is not None]
        twin = twins.get(key)
        yield Entry(
            *key,
            calls=len(group),
            cost=cost,
            macs_by_dtype=twin.macs_by_dtype if twin and twin.cost.macs == cost.macs else None,
            seconds=sum(call.seconds for call in group),
            spread_seconds=timing_of(group).spread,
            floor_seconds=sum(floors) if floors else None,
            bound=main_bound(group),
            speedup=overall_speedup(group),
        )


def _timed_call(call: OperatorCall) -> TimedCall:
    phase, module, _ = call.place
    shapes = tuple(map(str, call.inputs[:_MOST_SHAPES]))
    return TimedCall(
        phase, module, call.name, call.seconds, shapes, call.cost, call.floor_seconds, call.bound, call.begins
    )


def _notes(counted: Report, participants: Participants, run: TimedRun) -> Iterator[str]:
    if ruled := sorted({entry.op for entry in counted.entries if entry.op.startswith(_NOT_OPERATORS)}):
        yield f"A profile has only operators, so it leaves out your rules for {', '.join(ruled)}."
    if not run.is_steady:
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
