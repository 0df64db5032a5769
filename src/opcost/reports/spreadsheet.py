"""A report as CSV: a row for each module and each operator, with raw numbers."""

from __future__ import annotations

import csv
import io
import re

from opcost.reports.report import PHASES, Report

_COUNTS = ("calls", "params", "macs", "flops", "bytes")
_TIMES = ("seconds", "spread_seconds", "floor_seconds", "lost_seconds", "bound", "speedup")
# What a spreadsheet would read as a formula, a number ("1.10" is a module's name), a truth value or a date.
_NOT_TEXT = re.compile(
    r"[\W\d]|(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[-./ ]?\d+$", re.IGNORECASE
)


def to_csv(report: Report) -> str:
    """A module's row includes its children. The model's own has an empty name."""
    figures = (*_COUNTS, *(_TIMES if report.measurement else ()))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(
        ["kind", "name", "type", *figures, *(f"{phase}_flops" for phase in PHASES), "uncounted", "convention"]
    )
    for kind, rows in (("module", report.by_module()), ("op", report.by_op())):
        for name, row in rows.items():
            writer.writerow(
                [
                    kind,
                    _text(name),
                    _text(report.modules[name].type) if kind == "module" else "",
                    *(getattr(row, figure) for figure in figures),
                    *(getattr(row, phase).flops for phase in PHASES),
                    report.uncounted.get(name, 0)
                    if kind == "op"
                    else ""
                    if name
                    else sum(report.uncounted.values()),
                    _text(str(report.convention)),
                ]
            )
    # Without a byte-order mark, Excel reads anything beyond ASCII in a legacy code page.
    return ("" if text.getvalue().isascii() else "\N{BYTE ORDER MARK}") + text.getvalue()


def _text(name: str) -> str:
    # Where the list separator is a semicolon or a tab, one inside a name would start a new cell.
    name = re.sub(r"([;\t\r\n])(?=[=+\-@])", r"\1'", name)
    return f"'{name}" if _NOT_TEXT.match(name) else name
