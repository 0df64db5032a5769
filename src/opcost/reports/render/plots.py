"""The traces of the HTML page's plots, as the JSON that plotly.js takes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from html import escape
from typing import Any

from opcost.reports import units
from opcost.reports.memory import KINDS
from opcost.reports.render.summary import short_op
from opcost.reports.render.tables import SORT_KEYS
from opcost.reports.render.tree import ModuleNode, module_tree
from opcost.reports.report import Entry, ReportData

PlotlyTrace = dict[str, Any]

_NAMED_OPERATORS = 8  # Beyond this many, colours can't be told apart.


def module_maps(report: ReportData) -> dict[str, PlotlyTrace]:
    """A flame graph of the folded modules, for each measure that the report has."""
    root = module_tree(report)
    measures: dict[str, Callable[[float], str]] = {
        "Time": units.duration,
        "FLOPs": units.quantity,
        "Bytes": units.size,
    }
    return {
        name: _flame(root, name.lower(), text)
        for name, text in measures.items()
        if SORT_KEYS[name.lower()](root.row)
    }


def _flame(root: ModuleNode, measure: str, text: Callable[[float], str]) -> PlotlyTrace:
    """Return the module tree as a plot's data, with each module sized by `measure`."""
    value = SORT_KEYS[measure]
    trace: dict[str, list[Any]] = defaultdict(list)

    def add(node: ModuleNode, parent: str) -> None:
        identity, row = str(len(trace["ids"])), node.row
        trace["ids"].append(identity)
        trace["parents"].append(parent)
        trace["labels"].append(literal(node.label))
        # plotly adds the children on. Given totals, it draws nothing if rounding puts them over a parent.
        trace["values"].append(float(max(value(row) - sum(value(child.row) for child in node.children), 0)))
        trace["text"].append(text(value(row)))
        over = row.seconds / row.floor_seconds if row.seconds and row.floor_seconds else None
        share = f"{text(value(row))}, {units.percent(value(row), value(root.row))}"
        trace["hovertext"].append(literal(f"{share}, {units.ratio(over)} its floor" if over else share))
        trace["shade"].append(over)
        for child in node.children:
            if value(child.row):
                add(child, identity)

    add(root, "")
    return dict(trace)


def memory(report: ReportData) -> list[PlotlyTrace] | None:
    """A stacked area for each kind of memory, over the allocations of the run."""
    samples = report.memory_samples
    traces = [
        {
            "name": kind,
            "x": [sample.allocation for sample in samples],
            "y": [float(sample.use[kind]) for sample in samples],
            "text": [f"{units.size(sample.use[kind])} ({sample.phase})" for sample in samples],
        }
        for kind in KINDS
        if any(sample.use[kind] for sample in samples)
    ]
    return traces if traces and len(samples) > 1 else None


def roofline(report: ReportData) -> dict[str, list[PlotlyTrace]] | None:
    """A point for each operator in each module, under the machine's ceilings. A count has none."""
    timed = [
        entry
        for entry in report.entries
        if entry.seconds and entry.cost.bytes and report.convention.flops(entry.cost)
    ]
    if report.measurement is None or not timed:
        return None
    rows = report.by_op()
    named = sorted({entry.op for entry in timed}, key=lambda op: -(rows[op].seconds or 0))[:_NAMED_OPERATORS]
    groups = {short_op(op): [entry for entry in timed if entry.op == op] for op in named}
    groups["others"] = [entry for entry in timed if entry.op not in named]
    longest = max(entry.seconds or 0 for entry in timed)
    points = [_points(name, entries, report, longest) for name, entries in groups.items() if entries]

    ceilings = report.measurement.ceilings
    top = max(ceilings.compute_flops.values())
    intensities = [x for trace in points for x in trace["x"]]
    ridges = [top / level.bytes_per_second for level in ceilings.levels]
    left, right = min(*intensities, *ridges) / 2, max(*intensities, *ridges) * 2
    roofs = []
    for level, ridge in zip(ceilings.levels, ridges, strict=True):
        name = f"{level.name} {units.giga_rate(level.bytes_per_second, 1)} GB/s"
        roofs.append(_roof(name, left, ridge, left * level.bytes_per_second, top))
    fastest = max(level.bytes_per_second for level in ceilings.levels)
    for name, rate in ceilings.compute_flops.items():
        roofs.append(_roof(f"{name} {units.giga_rate(rate, 1)} GFLOP/s", rate / fastest, right, rate, rate))
    return {"points": points, "roofs": roofs}


def _points(name: str, entries: list[Entry], report: ReportData, longest: float) -> PlotlyTrace:
    """Return some entries as points of the roofline plot, sized by their time."""
    trace: PlotlyTrace = {"name": literal(name), "x": [], "y": [], "size": [], "text": []}
    for entry in entries:
        flops, seconds = report.convention.flops(entry.cost), entry.seconds or 0.0
        trace["x"].append(flops / (entry.cost.bytes or 1))
        trace["y"].append(flops / seconds / 1e9)
        trace["size"].append(5 + 15 * (seconds / longest) ** 0.5)
        where = f"{short_op(entry.op)} in {entry.module or 'the model'}, {entry.phase}"
        trace["text"].append(
            f"{literal(where)}<br>{units.duration(seconds)}, floor {units.duration(entry.floor_seconds)}"
        )
    return trace


def _roof(name: str, left: float, right: float, low: float, high: float) -> PlotlyTrace:
    return {"name": literal(name), "x": [left, right], "y": [low / 1e9, high / 1e9]}


def literal(text: str) -> str:
    """Escape a name for a plot, since plotly reads tags and links in its labels."""
    return escape(units.printable(text), quote=False)
