"""A comparison for the terminal, and as Markdown, CSV, LaTeX, JSON and HTML."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Callable, Iterator
from html import escape
from string import Template

from opcost.reports import files, units
from opcost.reports.comparison.columns import Figure
from opcost.reports.comparison.data import ComparisonData
from opcost.reports.render import latex, markdown, page, plots, spreadsheet, terminal
from opcost.reports.render.terminal import Line

_WIDEST = 1_000  # A name is never cut short, as the rows are told apart by little else.


def lines(table: ComparisonData, width: int) -> Iterator[Line]:
    """The table, its caption and its notes."""
    yield from terminal.table_lines(table.grid(), max(width, _WIDEST))
    yield Line()
    yield from terminal.paragraph(table.caption, width, style="dim")
    for note in table.notes:
        yield from terminal.paragraph(note, width, "- ", "dim")


def to_markdown(table: ComparisonData) -> str:
    notes = [f"- {markdown.escape(note)}" for note in table.notes]
    parts = "\n".join(markdown.table_lines(table.grid())), markdown.escape(table.caption), "\n".join(notes)
    return "\n\n".join(filter(None, parts)) + "\n"


def to_latex(table: ComparisonData) -> str:
    return latex.to_latex(table.grid(), table.caption, _text_columns(table), table.notes, table.layout.label)


def _text_columns(table: ComparisonData) -> int:
    """Return how many columns at the start are aligned as text: the names, and the inputs if they follow."""
    return 2 if table.figures[0].name == "input" else 1


def to_json(table: ComparisonData) -> str:
    document = {"caption": table.caption, "rows": table.exact_rows(), "notes": table.notes}
    return json.dumps(document, indent=1) + "\n"


def to_csv(table: ComparisonData) -> str:
    records, text = table.exact_rows(), io.StringIO()
    writer = csv.writer(text)
    for cells in (list(records[0]), *(list(record.values()) for record in records)):
        writer.writerow(spreadsheet.as_text(cell) if isinstance(cell, str) else cell for cell in cells)
    return spreadsheet.marked(text.getvalue())


def html_table(table: ComparisonData) -> str:
    """The table with no script, as a notebook shows it."""
    notes = "".join(f"<li>{escape(note)}</li>" for note in table.notes)
    return page.in_notebook(f"{page.plain_table(table.grid())}<p>{escape(table.caption)}</p><ul>{notes}</ul>")


def to_html(table: ComparisonData) -> str:
    """Render a table as a page that needs no network. A sweep has a plot for each figure that changes."""
    charts = []
    for figure in table.figures:
        curves = _curves(table, figure)
        if any(len(set(curve["y"])) > 1 for curve in curves):
            axes = {"x": plots.literal(table.sweep_key), "y": plots.literal(figure.title)}
            charts.append({**axes, "traces": curves})
    return Template(files.asset("table.html")).substitute(
        title=escape(units.printable(table.title or "opcost table")),
        table=html_table(table),
        data=page.script_json(charts),
        plotly=page.plotly_script() if charts else "",
    )


def _curves(table: ComparisonData, figure: Figure) -> list[plots.PlotlyTrace]:
    """Return a curve of one figure for each model of a sweep."""
    curves: dict[str, plots.PlotlyTrace] = {}
    for name, (model, place) in (table.sweep or {}).items():
        value = figure.values.get(name)
        if isinstance(value, int | float) and not isinstance(value, bool):
            curve = curves.setdefault(model, {"name": plots.literal(model), "x": [], "y": [], "text": []})
            curve["x"].append(plots.literal(place) if isinstance(place, str) else place)
            curve["y"].append(value if figure.scale == 1 else value / figure.scale)
            curve["text"].append(figure.cell(name))
    return list(curves.values())


FORMATS: dict[str, Callable[[ComparisonData], str]] = {
    ".md": to_markdown,
    ".csv": to_csv,
    ".tex": to_latex,
    ".html": to_html,
    ".json": to_json,
}
