"""A report as CSV: a row for each module, operator, kind of collective and rank, with raw numbers."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from opcost.reports.memory import KINDS
from opcost.reports.render.tables import SORT_KEYS, TableOptions, shape_cells
from opcost.reports.render.tree import module_depth
from opcost.reports.report import PHASES, ReportData, Row, lineage

_COUNTS = ("calls", "params", "macs", "flops", "bytes")
_TIMES = ("seconds", "spread_seconds", "floor_seconds", "lost_seconds", "bound", "speedup")
_TOTALS = ("sent_bytes", "peak_bytes", "uncounted", "convention")
_DETAILS = ("trainable_params", "active_params", *(f"{kind}_bytes" for kind in KINDS), "inputs", "outputs")
# What a spreadsheet would read as a formula, a number ("1.10" is a module's name), a truth value or a date.
# A shape such as 4x8 is none of them.
_NOT_TEXT = re.compile(
    r"(?!\d+x\d)[\W\d]|(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[-./ ]?\d+$",
    re.IGNORECASE,
)


def to_csv(report: ReportData, view: TableOptions | None = None) -> str:
    """Render a report as CSV. A module's row includes its children, and the model's has an empty name."""
    figures = _COUNTS + _TIMES if report.measurement else _COUNTS
    phases = [f"{phase}_flops" for phase in PHASES]
    text = io.StringIO()
    writer = csv.DictWriter(text, ["kind", "name", "type", *figures, *phases, *_TOTALS, *_DETAILS])
    writer.writeheader()
    convention = as_text(str(report.convention))
    for kind, name, cells in _rows(report, figures, view or TableOptions()):
        writer.writerow({"kind": kind, "name": as_text(name), **cells, "convention": convention})
    return marked(text.getvalue())


def marked(text: str) -> str:
    """Put a byte-order mark before text beyond ASCII, which Excel otherwise reads in a legacy code page."""
    return text if text.isascii() else "\N{BYTE ORDER MARK}" + text


def _rows(
    report: ReportData, figures: tuple[str, ...], view: TableOptions
) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield each row of the spreadsheet as its kind, its name and its figures."""

    def cells(row: Row) -> dict[str, Any]:
        by_phase = {f"{phase}_flops": getattr(row, phase).flops for phase in PHASES}
        return {figure: getattr(row, figure) for figure in figures} | by_phase

    def chosen(by: str, rows: dict[str, Row]) -> list[tuple[str, Row]]:
        if view.by not in (None, by):
            return []
        kept = list(rows.items())
        if by == "module" and view.depth is not None:
            kept = [(name, row) for name, row in kept if module_depth(name) <= view.depth]
        if view.sort:
            key = SORT_KEYS[view.sort]
            kept.sort(key=lambda item: -key(item[1]))
        return kept

    sent: Counter[str] = Counter()
    for collective in report.collectives:
        sent.update(dict.fromkeys(lineage(collective.module), collective.sent_bytes))
    whole = {"peak_bytes": report.peak_bytes, "uncounted": sum(report.uncounted.values())}
    whole |= {"trainable_params": report.trainable_params, "active_params": report.active_params}
    whole |= {f"{kind}_bytes": size for kind, size in (report.memory or {}).items()}
    for name, row in chosen("module", report.by_module()):
        inputs, outputs = (as_text(shapes) for shapes in shape_cells(report.modules[name]))
        own = {"type": as_text(report.modules[name].type), "sent_bytes": sent[name]}
        own |= {"inputs": inputs, "outputs": outputs}
        yield "module", name, cells(row) | own | ({} if name else whole)
    for name, row in chosen("op", report.by_op()):
        yield "op", name, cells(row) | {"uncounted": report.uncounted.get(name, 0)}
    for name, traffic in report.by_collective().items():
        yield "collective", name, asdict(traffic)
    for rank in report.ranks:
        work = {"macs": rank.cost.macs, "flops": report.convention.flops(rank.cost), "bytes": rank.cost.bytes}
        work |= {"sent_bytes": rank.sent_bytes, "peak_bytes": rank.peak_bytes}
        yield "rank", f"rank {rank.rank}", work


def as_text(name: str) -> str:
    """Add apostrophes where a spreadsheet would read a name as something other than text."""
    # Where the list separator is a semicolon or a tab, one inside a name would start a new cell.
    name = re.sub(r"([;\t\r\n])(?=[=+\-@])", r"\1'", name)
    return f"'{name}" if _NOT_TEXT.match(name) else name
