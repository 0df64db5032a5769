"""A profile's findings and remedies in words, which every readable output shares."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath

from opcost.reports import units
from opcost.reports.measurement import Finding, Remedy
from opcost.reports.render.summary import short_op
from opcost.reports.report import ReportData
from opcost.reports.units import some

NO_FINDINGS = "None: no operator loses 1% of the time while far from its floor."
_MOST_INPUTS, _MOST_OPERATORS = 4, 8
_PHASE_NAMES = {"optimizer": "The optimizer", "recompute": "Recomputation"}


@dataclass(frozen=True)
class GainsText:
    """What can be gained in all, in words. Each part may be empty."""

    total: str = ""
    remedies: tuple[str, ...] = ()
    dismissed: str = ""


@dataclass(frozen=True)
class FindingText:
    """A finding in words."""

    heading: str
    brief: str  # The whole finding in a line.
    details: tuple[str, ...]
    source: str
    code: str
    advice: str
    replacement: tuple[str, ...]


def describe_gains(report: ReportData) -> GainsText:
    """Say how much the measured remedies save, and which changes to the whole call do it."""
    measurement = report.measurement
    if measurement is None or measurement.saved_seconds is None:
        return GainsText()
    saved, seconds = measurement.saved_seconds, measurement.seconds
    amount = f"about {units.duration(saved)} of {units.duration(seconds)} ({units.percent(saved, seconds)})"
    prices = []
    if any(remedy.changes_numbers for remedy in measurement.remedies):
        prices.append("changing the numbers")
    if any(remedy.costs_memory for remedy in measurement.remedies):
        prices.append("giving up checkpoints")
    if saved:
        without = f", without {' or '.join(prices)}" if prices else ""
        total = f"In all, the measured remedies save {amount}{without}."
    elif prices:
        total = f"Time is saved only by {' or '.join(prices)}."
    else:
        total = "No remedy that was tried saves time."
    dismissed = f"Not advised: {'; '.join(measurement.dismissed)}." if measurement.dismissed else ""
    remedies = (units.printable(describe_remedy(remedy)) for remedy in measurement.remedies)
    return GainsText(total, tuple(remedies), units.printable(dismissed))


def describe_remedy(remedy: Remedy) -> str:
    """Say what to do, what it gained, and at what price."""
    gain = f"measured {units.ratio(remedy.speedup)} faster, saving {units.duration(remedy.saved_seconds)}"
    return f"{remedy.change}: {remedy.timed} {gain}. {remedy.caveat}".rstrip()


def describe(finding: Finding, report: ReportData) -> FindingText:
    """Say what the finding is, where, and what to do."""
    share = units.percent(finding.lost_seconds, report.operator_seconds)
    ops, phase = tuple(map(short_op, finding.ops)), _PHASE_NAMES.get(finding.phase)
    loss = f"{phase or _subject(finding)} loses {units.duration(finding.lost_seconds)}"
    calls = units.plural(finding.calls, "operator call" if phase else "call")
    floor = units.duration(finding.floor_seconds)
    timing = f"{units.duration(finding.seconds)} in {calls}, floor {floor}, {finding.bound}-bound"
    place = "" if finding.phase == "optimizer" else _place(finding)
    if phase:
        details = [place] if place else []
        details += [timing, f"longest first: {some(ops, _MOST_OPERATORS)}"]
    else:
        # The model's own dtype goes without saying.
        shapes = tuple(f"[{shape.removesuffix(f':{report.setup.dtype}')}]" for shape in finding.shapes)
        details = [f"{place}, on {some(shapes, _MOST_INPUTS) or 'no tensor'}", timing]
        if finding.is_layer:
            details.append(f"runs {some(ops, _MOST_OPERATORS)}")
        elif len(ops) > 1:
            details.append(f"chain: {some(ops, _MOST_OPERATORS)}")
    return FindingText(
        heading=units.printable(f"{loss} ({share} of the time)"),
        brief=units.printable(f"{loss} ({share}) {place}".rstrip()),
        details=tuple(map(units.printable, details)),
        source=units.printable(_short_source(finding.source)),
        code=units.printable(finding.code),
        advice=units.printable(finding.advice),
        replacement=tuple(map(units.printable, finding.replacement.splitlines())),
    )


def _subject(finding: Finding) -> str:
    """Name what loses the time: a class, an operator in one, or else the operator and its chain."""
    op = short_op(finding.op)
    if finding.kind:
        return finding.kind if finding.is_layer else f"{finding.kind}'s {op}"
    return f"{op} in a chain of {len(finding.ops)}" if len(finding.ops) > 1 else op


def _place(finding: Finding) -> str:
    name = finding.module or "the model itself"
    if name[0].isdigit():
        name = f"module {name}"
    others = len(finding.modules) - 1
    return f"in {name} and {others} more" if others > 0 else f"in {name}"


def _short_source(source: str) -> str:
    """A path from its package's folder on, or from the working folder, so that an editor can open it."""
    inside = re.split(r"(?:site|dist)-packages[\\/]", source)
    if len(inside) > 1:
        return inside[-1]
    with suppress(ValueError, OSError):
        return str(PurePath(source).relative_to(Path.cwd()))
    return source
