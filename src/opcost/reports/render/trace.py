"""A profile's timeline in Chrome's trace format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from opcost.costs import Cost
from opcost.errors import ReportError
from opcost.reports.measurement import TimedCall
from opcost.reports.render import summary
from opcost.reports.report import ReportData, lineage

# Times are multiples of 1/8 us. Those are exact both as floats and in nanoseconds, so a viewer never finds a
# slice that ends a rounding error after its parent.
_TICKS_PER_MICROSECOND = 8
_TRACK = {"pid": 1, "tid": 1}

_Level = tuple[str, str]  # A slice's category and name.


@dataclass
class _OpenSlice:
    """A slice whose event takes in each operator call until the slice ends."""

    level: _Level
    event: dict[str, Any]


def to_trace(report: ReportData) -> str:
    """The operator calls end to end, each at its median time, inside slices for its phase and its modules."""
    if report.measurement is None:
        raise ReportError("a count has no timeline; make the report with opcost.profile or `opcost profile`")
    if report.timeline is None:
        raise ReportError("an earlier opcost saved this profile, so it has no timeline; profile again")
    names = {"process_name": summary.title(report), "thread_name": report.setup.device or "operators"}
    events = [{"name": key, "ph": "M", **_TRACK, "args": {"name": name}} for key, name in names.items()]
    about = {"setup": summary.setup_line(report), "convention": str(report.convention)}
    document = {
        "traceEvents": [*events, *_slices(report, report.timeline)],
        "displayTimeUnit": "ms",
        "otherData": {**about, **report.setup.versions},
    }
    return json.dumps(document, allow_nan=False) + "\n"


def _slices(report: ReportData, timeline: tuple[TimedCall, ...]) -> list[dict[str, Any]]:
    """The events in order of their start, each parent before its children."""
    events: list[dict[str, Any]] = []
    stack: list[_OpenSlice] = []
    seconds, end = 0.0, 0
    for call in timeline:
        seconds += call.seconds
        start = end
        end = max(round(seconds * 1e6 * _TICKS_PER_MICROSECOND), start + 1)
        cost = call.cost or Cost()
        figures = {
            "flops": report.convention.flops(cost),
            "macs": cost.macs,
            "bytes": cost.bytes or 0,
            "floor_us": 1e6 * (call.floor_seconds or 0.0),
        }
        for depth, level in enumerate(_levels(call, report)):
            is_new = level[0] == "operator" or level == ("module", call.begins)
            if is_new or depth >= len(stack) or stack[depth].level != level:
                events.append(_event(level, start, call, report) | _TRACK)
                stack[depth:] = [_OpenSlice(level, events[-1])]
            event = stack[depth].event
            event["dur"] = end / _TICKS_PER_MICROSECOND - event["ts"]
            for key, amount in figures.items():
                event["args"][key] = event["args"].get(key, 0) + amount
    return events


def _levels(call: TimedCall, report: ReportData) -> Iterator[_Level]:
    """The slices that hold a call, from the outermost to its own."""
    yield "model", summary.title(report)
    if call.phase == "recompute":
        yield "phase", "backward"
    yield "phase", call.phase
    modules = [name for name in lineage(call.module) if name and name in report.modules]
    yield from (("module", name) for name in reversed(modules))
    yield "operator", call.op


def _event(level: _Level, start: int, call: TimedCall, report: ReportData) -> dict[str, Any]:
    category, name = level
    details: dict[str, Any] = {}
    if category == "module":
        details = {"type": report.modules[name].type}
    elif category == "operator":
        details = {"inputs": ", ".join(call.shapes), "bound": call.bound or "unknown: it has no cost rule"}
    return {"name": name, "cat": category, "ph": "X", "ts": start / _TICKS_PER_MICROSECOND, "args": details}
