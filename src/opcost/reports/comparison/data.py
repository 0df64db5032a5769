"""A comparison's data: its rows and columns, and its caption and notes in words."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from opcost.reports import units
from opcost.reports.comparison import columns
from opcost.reports.comparison.columns import Figure
from opcost.reports.comparison.layout import Layout, for_each
from opcost.reports.interface import Report
from opcost.reports.render import records
from opcost.reports.render.grid import Table

_ComparisonT = TypeVar("_ComparisonT", bound="ComparisonData")
_MEANINGS = {
    "bytes": "bytes are read and written",
    "memory": "memory is the peak",
    "needs": "a serving engine needs the weights, the cache and one layer's activations",
}
_CONVENTIONS = {
    "standard": "two for each multiply-accumulate (MAC), and one for any other operation or function",
    "matmul": "two for each multiply-accumulate (MAC), and nothing else",
    "executed": "two for each multiply-accumulate (MAC), and special functions as opcost's kernels run them",
}


@dataclass(frozen=True, repr=False)
class ComparisonData:
    """The contents of a `Comparison`, which are all that its formats read."""

    rows: Mapping[str, Report | str]  # A text says why that row has no report.
    heading: str = "Model"
    title: str = ""
    sweep: Mapping[str, tuple[str, float | str]] | None = None  # For each row, its curve and its place on it.
    sweep_key: str = ""
    extra: tuple[Figure, ...] = ()
    remarks: tuple[str, ...] = ()
    layout: Layout = field(default_factory=Layout)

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
        """The columns that the user has chosen, or else those that say something about these reports."""
        own = self.layout.add.items()
        added = [columns.added(title, for_each(list(self.rows), values, title)) for title, values in own]
        figures = [*columns.of_reports(self.reports), *self.extra, *added]
        if (choices := self.layout.choices()) and self.reports:
            return columns.chosen(figures, choices)
        return [figure for figure in figures if figure.is_default]

    def laid_out(self: _ComparisonT, layout: Layout) -> _ComparisonT:
        """The table with the user's names and columns. In a sweep, the names may be those of its models."""
        rows, sweep = list(self.rows), dict(self.sweep or {})
        models = list(dict.fromkeys(model for model, _ in sweep.values()))
        if sweep and not isinstance(layout.names, Mapping) and len(models) == len(layout.names) != len(rows):
            new = for_each(models, layout.names, "names")
            names = {row: row.replace(model, str(new[model]), 1) for row, (model, _) in sweep.items()}
            sweep = {row: (str(new[model]), place) for row, (model, place) in sweep.items()}
            title = str(new.get(self.title, self.title))
        else:
            names, title = for_each(rows, layout.names or {}, "names"), self.title
        renamed = dict(zip(rows, distinct(str(names.get(row, row)) for row in rows), strict=True))

        def moved(values: Mapping[str, Any]) -> dict[str, Any]:
            return {renamed[row]: value for row, value in values.items()}

        add = {name: for_each(list(renamed.values()), values, name) for name, values in layout.add.items()}
        return replace(
            self,
            rows=moved(self.rows),
            title=title,
            sweep=moved(sweep) or None,
            extra=tuple(replace(figure, values=moved(figure.values)) for figure in self.extra),
            layout=replace(layout, add=add),
        )

    def grid(self) -> Table:
        """The cells as text. A row whose totals are too low is marked with a star."""
        rows = []
        for name in self.rows:
            report = self.reports.get(name)
            cells = [figure.cell(name) for figure in self.figures]
            if report is None:
                cells[0] = "failed"
            star = " *" if report and report.uncounted else ""
            rows.append((0, (units.printable(name) + star, *cells)))
        return Table((self.heading, *(figure.title for figure in self.figures)), tuple(rows))

    def records(self) -> list[dict[str, Any]]:
        """Plain rows of raw numbers, which ``pandas.DataFrame`` and ``polars.DataFrame`` take as they are."""
        return records.uniform([row | {"error": row["error"] or ""} for row in self.exact_rows()])

    def exact_rows(self) -> list[dict[str, Any]]:
        """The rows as CSV and JSON have them, with exact integers of any size."""
        rows = []
        for name in self.rows:
            report = self.reports.get(name)
            row: dict[str, Any] = {"name": name}
            if self.sweep:
                row |= {"model": self.sweep[name][0], f"sweep_{self.sweep_key}": self.sweep[name][1]}
            row |= {figure.key: figure.values.get(name) for figure in self.figures}
            row["uncounted"] = sum(report.uncounted.values()) if report else None
            row["convention"] = str(report.convention) if report else None
            row["error"] = self.failures.get(name)
            rows.append(row)
        return rows

    @property
    def caption(self) -> str:
        """What was counted, under which convention, and how it was timed."""
        reports, shown = list(self.reports.values()), {figure.name for figure in self.figures}
        if not reports:
            return "No model could be counted."
        passes = {_passes(report) for report in reports}
        what = passes.pop() if len(passes) == 1 else "each row's own passes"
        subject = f"{self.title}: cost" if self.title else "Cost"
        sentences = [self.layout.caption or f"{subject} of {what}."]
        if "flops" in shown:
            convention = str(reports[0].convention)
            meaning = _CONVENTIONS.get(
                convention, "the standard count, with these weights for special functions"
            )
            sentences.append(f"FLOPs follow the {convention} convention: {meaning}.")
        if meanings := [text for name, text in _MEANINGS.items() if name in shown]:
            sentences.append(f"{'; '.join(meanings).capitalize()}.")
        if shown & {"time", "accelerated"}:
            sentences.append(_timing(reports))
        if any(report.uncounted for report in reports):
            sentences.append("A star marks totals that leave out operators with no cost rule.")
        if any(report.sent_bytes and len(report.ranks) < 2 for report in reports):
            sentences.append("Where ranks share the work, the costs are one rank's.")
        return units.printable(" ".join([*sentences, *self.remarks]))

    @property
    def notes(self) -> list[str]:
        """Each report's notes once, with the rows that they hold for, and why a row failed."""
        holders: dict[str, list[str]] = {}
        for name, report in self.reports.items():
            missing = [f"No cost rule for {', '.join(report.uncounted)}."] if report.uncounted else []
            for note in (*missing, *report.setup.notes):
                holders.setdefault(note, []).append(name)
        notes = [
            note if len(names) == len(self.rows) else f"{self._called(names)}: {note}"
            for note, names in holders.items()
        ]
        notes += [f"{names} failed: {why}" for names, why in distinct_failures(self.failures)]
        return list(map(units.printable, notes))

    def _called(self, rows: Sequence[str]) -> str:
        """List some rows. In a sweep, a model's name stands for all of its rows."""
        models = {row: model for row, (model, _) in (self.sweep or {}).items()}
        incomplete = {models[row] for row in models.keys() - set(rows)}
        whole = {row: model for row, model in models.items() if model not in incomplete}
        return ", ".join(dict.fromkeys(whole.get(row, row) for row in rows))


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


def _timing(reports: Sequence[Report]) -> str:
    """Return the sentences on where the profiles among some reports ran, and how much their runs varied."""
    timed = [report.measurement for report in reports if report.measurement]

    def either(values: Iterable[object]) -> str:
        return " or ".join(dict.fromkeys(map(str, values)))

    repeats = [m.repeats for m in timed]
    fewest, most = min(repeats), max(repeats)
    runs = units.plural(most, "run") if fewest == most else f"{fewest} to {most} runs"
    threads = either(units.plural(m.ceilings.threads, "thread") for m in timed)
    dtypes = either(report.setup.dtype or "float32" for report in reports if report.measurement)
    devices = either(m.ceilings.device for m in timed)
    text = f"Time is the median of {runs} on {devices}, with {threads}, in {dtypes}."
    if most == 1:
        return f"{text} One run shows no spread."
    widest = max(timed, key=lambda m: m.spread_seconds / (m.seconds or 1))
    spread = units.percent(widest.spread_seconds, widest.seconds) or "0%"
    return (
        f"{text} The spread, half the interquartile range, is at most {spread.removeprefix('<')} of the time."
    )


def _passes(report: Report) -> str:
    """Say which passes a report counts, such as "one forward pass"."""
    calls = report.modules[""].calls if "" in report.modules else 1
    kind = "forward and backward" if report.backward.calls else "forward"
    if calls > 1:
        optimizer = ", with the optimizer" if report.optimizer.calls else ""
        return f"{calls:,} {kind} passes{optimizer}"
    if report.optimizer.calls:
        return "one training step, with the optimizer"
    return f"one {kind} pass"


def distinct_failures(failures: Mapping[str, str]) -> list[tuple[str, str]]:
    """Each distinct error message, after the names of the rows that failed with it."""
    rows: dict[str, list[str]] = {}
    for name, why in failures.items():
        rows.setdefault(why, []).append(name)
    return [(", ".join(names), why) for why, names in rows.items()]
