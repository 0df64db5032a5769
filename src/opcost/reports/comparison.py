"""Several reports side by side, a row for each: the table of a paper."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from os import PathLike
from typing import Any

from opcost.errors import ReportError
from opcost.reports import units
from opcost.reports.grid import Table
from opcost.reports.report import Report

_MOST_OF = 0.9  # Trainable and active parameters get a column if some row has fewer than this share.
_CONVENTIONS = {
    "standard": "two for each multiply-accumulate (MAC), and one for any other operation or function",
    "matmul": "two for each multiply-accumulate (MAC), and nothing else",
    "executed": "two for each multiply-accumulate (MAC), and special functions as opcost's kernels run them",
}


@dataclass(frozen=True)
class Figure:
    """One column of numbers."""

    title: str
    key: str  # Its name in CSV and JSON.
    values: Mapping[str, Any]  # By the row's name.
    text: Callable[[Any], str]


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `table` returns. Print it, show it in a notebook, or `save` it."""

    rows: Mapping[str, Report | str]  # A text says why that row has no report.
    heading: str = "Model"
    title: str = ""
    sweep: Mapping[str, tuple[str, float | str]] | None = None  # For each row, its curve and its place on it.
    sweep_key: str = ""
    extra: tuple[Figure, ...] = ()
    remarks: tuple[str, ...] = ()

    @cached_property
    def reports(self) -> dict[str, Report]:
        """The rows that have a report, all under the first one's convention."""
        found = {name: row for name, row in self.rows.items() if isinstance(row, Report)}
        first = next(iter(found.values()), Report()).convention
        return {name: row if row.convention == first else row.using(first) for name, row in found.items()}

    @property
    def failures(self) -> dict[str, str]:
        """The error message for each model that couldn't be counted, by its row's name."""
        return {name: row for name, row in self.rows.items() if isinstance(row, str)}

    @cached_property
    def figures(self) -> list[Figure]:
        """The columns that say something about these reports."""

        def figure(title: str, key: str, text: Callable[[Any], str]) -> Figure:
            return Figure(title, key, {name: getattr(row, key) for name, row in self.reports.items()}, text)

        params = figure("Params", "params", units.parameters)
        parts = (figure(part.title(), f"{part}_params", units.parameters) for part in ("trainable", "active"))
        dtypes = {name: row.setup.dtype or None for name, row in self.reports.items()}
        always = [
            *[Figure("Dtype", "dtype", dtypes, units.printable)] * (len({*dtypes.values()} - {None}) > 1),
            params,
            *(part for part in parts if self._differs(part, params)),
            figure("MACs", "macs", units.quantity),
            figure("FLOPs", "flops", units.quantity),
            figure("Bytes", "bytes", units.size),
        ]
        optional = [
            figure("Memory", "peak_bytes", units.size),
            figure("Sent", "sent_bytes", units.size),
            figure("Time", "seconds", units.duration),
        ]
        return [*always, *(column for column in optional if any(column.values.values())), *self.extra]

    @staticmethod
    def _differs(part: Figure, whole: Figure) -> bool:
        return any(value and value < _MOST_OF * whole.values[name] for name, value in part.values.items())

    def grid(self) -> Table:
        """The cells as text. A row whose totals are too low is marked with a star."""
        rows = []
        for name in self.rows:
            report = self.reports.get(name)
            values = [(figure, figure.values.get(name)) for figure in self.figures]
            cells = ["-" if value is None else figure.text(value) for figure, value in values]
            label = units.printable(name) + " *" * bool(report and report.uncounted)
            rows.append((0, (label, _inputs(report) if report else "failed", *cells)))
        return Table((self.heading, "Input", *(figure.title for figure in self.figures)), tuple(rows))

    @property
    def caption(self) -> str:
        """What was counted, and under which convention."""
        reports = list(self.reports.values())
        if not reports:
            return "No model could be counted."
        convention = str(reports[0].convention)
        meaning = _CONVENTIONS.get(convention, "the standard count, with these weights for special functions")
        passes = {_passes(report) for report in reports}
        what = passes.pop() if len(passes) == 1 else "each row's own passes"
        subject = f"{self.title}: cost" if self.title else "Cost"
        star = " A star marks totals that leave out operators with no cost rule."
        is_shared = any(report.sent_bytes and len(report.ranks) < 2 for report in reports)
        remarks = ("Where ranks share the work, the costs are one rank's.",) * is_shared + self.remarks
        return units.printable(
            f"{subject} of {what}. FLOPs follow the {convention} convention: {meaning}. Bytes are read and "
            f"written; memory is the peak.{star * any(report.uncounted for report in reports)}"
            + "".join(f" {remark}" for remark in remarks)
        )

    @property
    def notes(self) -> list[str]:
        """Each report's notes once, with the rows that they hold for, and why a row failed."""
        holders: dict[str, list[str]] = {}
        for name, report in self.reports.items():
            missing = [f"No cost rule for {', '.join(report.uncounted)}."] * bool(report.uncounted)
            for note in (*missing, *report.setup.notes):
                holders.setdefault(note, []).append(name)
        notes = [
            note if len(names) == len(self.rows) else f"{', '.join(names)}: {note}"
            for note, names in holders.items()
        ]
        notes += [f"{names} failed: {why}" for names, why in distinct_failures(self.failures)]
        return list(map(units.printable, notes))

    def save(self, path: str | PathLike[str]) -> None:
        """Write ``.md``, ``.csv``, ``.tex``, ``.html`` or ``.json``, by the suffix."""
        _formats().save(self, path)

    def __str__(self) -> str:
        return str(_formats().plain_text(self))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return str(_formats().html_table(self))


def table(reports: Mapping[str, Report] | Iterable[Report]) -> Comparison:
    """A row for each report, named by its key, or in a list by its model.

    The result prints as a table, and its ``save`` writes Markdown, CSV, LaTeX or HTML.
    """
    if isinstance(reports, Report):
        reports = [reports]
    if isinstance(reports, str) or not isinstance(reports, Iterable):
        raise ReportError(f"table takes a mapping from names to reports, not {type(reports).__name__}")
    items = list(reports.values() if isinstance(reports, Mapping) else reports)
    for item in items:
        if not isinstance(item, Report):
            raise ReportError(f"table takes reports from count, profile or load, not {type(item).__name__}")
    if not items:
        raise ReportError("table needs at least one report")
    names = map(str, reports) if isinstance(reports, Mapping) else (r.setup.model or "model" for r in items)
    return Comparison(dict(zip(distinct(names), items, strict=True)))


def distinct(names: Iterable[str]) -> list[str]:
    """The names, with a number after each one that has come before."""
    taken: dict[str, None] = {}
    for name in names:
        label, number = name, 1
        while label in taken:
            number += 1
            label = f"{name} ({number})"
        taken[label] = None
    return list(taken)


def _formats() -> Any:
    return import_module("opcost.reports.comparison_formats")


def _inputs(report: Report) -> str:
    """The distinct shapes, without names and dtypes."""
    shapes = dict.fromkeys(text.rpartition("=")[2].partition(":")[0] for text in report.setup.inputs)
    return units.printable(", ".join(list(shapes)[:2]) + ", ..." * (len(shapes) > 2))


def _passes(report: Report) -> str:
    calls = report.modules[""].calls if "" in report.modules else 1
    if calls > 1:
        passes = f"{calls:,} forward {'and backward ' * bool(report.backward.calls)}passes"
        return passes + ", with the optimizer" * bool(report.optimizer.calls)
    if report.optimizer.calls:
        return "one training step, with the optimizer"
    return "one forward and backward pass" if report.backward.calls else "one forward pass"


def distinct_failures(failures: Mapping[str, str]) -> list[tuple[str, str]]:
    """Each distinct error message, after the names of the rows that failed with it."""
    rows: dict[str, list[str]] = {}
    for name, why in failures.items():
        rows.setdefault(why, []).append(name)
    return [(", ".join(names), why) for why, names in rows.items()]
