"""A report as HTML: a self-contained page with plots, and a plain fragment for notebooks."""

from __future__ import annotations

import json
from collections.abc import Sequence
from html import escape
from importlib import import_module
from importlib.resources import files
from string import Template

from opcost.reports import finding_text, plots, summary, swaps, units
from opcost.reports.estimate import Estimate
from opcost.reports.estimate_text import rest_of_headline
from opcost.reports.report import Report, Row
from opcost.reports.tables import (
    OURS,
    SHAPES,
    Table,
    TableOptions,
    columns,
    has_shapes,
    largest_tensors,
    shape_cells,
    tables,
)

_COUNT_COLUMNS = ("Calls", "Params", "MACs", "FLOPs", "Bytes")
_TIME_COLUMNS = ("Time", "+-", "Floor", "Lost", "Bound", "GFLOP/s", "GB/s", "Ours")


def to_html(report: Report, estimates: Sequence[Estimate] = ()) -> str:
    """Render a report as one page that needs no network, as the plotting library is inside it."""
    versions = ", ".join(f"{name} {version}" for name, version in report.setup.versions.items())
    data = {
        "map": plots.module_maps(report),
        "roofline": plots.roofline(report),
        "memory": plots.memory(report),
    }
    return Template(_asset("page.html")).substitute(
        title=escape(summary.title(report)),
        setup=escape(summary.setup_line(report)),
        answers="".join(f'<section class="answer">{_answer(estimate)}</section>' for estimate in estimates),
        headline=_labelled(rest_of_headline(report, estimates)),
        largest=_largest(report),
        findings=_findings(report),
        accelerated=_accelerated(report),
        table=_full_table(report),
        caption=OURS if report.measurement else "",
        versions=escape(units.printable(versions)),
        style=_asset("page.css"),
        data=json.dumps(data).replace("<", "\\u003c"),  # A name can't close the script element.
        plotly=import_module("plotly.offline").get_plotlyjs(),
        script=_asset("page.js"),
    )


def notebook_html(report: Report) -> str:
    """What the terminal shows, with no script, so that a notebook stays small and shows it untrusted."""
    parts = [
        f"<h3>{escape(summary.title(report))}</h3><p>{escape(summary.setup_line(report))}</p>",
        _labelled(summary.headline(report)),
        _findings(report),
        *map(_plain_table, tables(report, TableOptions())),
        _largest(report) if report.backward.calls else "",
        _accelerated(report),
    ]
    return _in_notebook("".join(parts))


def notebook_estimate(estimate: Estimate) -> str:
    """An estimate for a notebook, with its answer first."""
    return _in_notebook(_answer(estimate) + _plain_table(estimate.table()) + _largest(estimate.report))


def _in_notebook(html: str) -> str:
    return f'<div class="opcost tex2jax_ignore mathjax_ignore">{html}</div>'


def _answer(estimate: Estimate) -> str:
    return f"<h2>{escape(estimate.title())}</h2>{_labelled(estimate.headline())}"


def _largest(report: Report) -> str:
    table = largest_tensors(report)
    return _plain_table(table) if table else ""


def _asset(name: str) -> str:
    return (files("opcost.reports") / "assets" / name).read_text(encoding="utf-8")


def _labelled(lines: Sequence[tuple[str, str]]) -> str:
    left = 'style="text-align:left"'
    rows = (
        f'<tr class="{label.lower()}"><th {left}>{label}</th><td {left}>{escape(text)}</td></tr>'
        for label, text in lines
    )
    return f'<table class="headline">{"".join(rows)}</table>'


def _findings(report: Report) -> str:
    """Render the findings as a section of the page, or as nothing for a report with no times."""
    if report.measurement is None:
        return ""
    items = []
    for finding in report.findings:
        text = finding_text.describe(finding, report)
        code = "\n".join(text.replacement)
        items.append(
            f"<li><b>{escape(text.heading)}</b>"
            + "".join(f'<div class="detail">{escape(line)}</div>' for line in text.details)
            + f'<div class="detail">{escape(text.source)}<br><code>{escape(text.code)}</code></div>'
            + f'<div class="advice">{escape(text.advice)}</div>'
            + (f"<pre>{escape(code)}</pre></li>" if code else "</li>")
        )
    body = f"<ol>{''.join(items)}</ol>" if items else f"<p>{finding_text.NO_FINDINGS}</p>"
    return f'<section id="findings"><h2>Findings ({len(items)})</h2>{_gains(report)}{body}</section>'


def _gains(report: Report) -> str:
    gains = finding_text.describe_gains(report)
    remedies = "".join(f'<div class="advice">{escape(remedy)}</div>' for remedy in gains.remedies)
    dismissed = f'<div class="detail">{escape(gains.dismissed)}</div>'
    return f'<div class="gains"><b>{escape(gains.total)}</b>{remedies}{dismissed}</div>' * bool(gains.total)


def _accelerated(report: Report) -> str:
    if report.accelerated is None:
        return ""
    result = report.accelerated
    table = _plain_table(swaps.table(result)) if result.swaps else ""
    reasons = "".join(f"<li>{escape(reason)}</li>" for reason in swaps.reasons(result))
    left = f'<div class="detail">Left as they were:<ul>{reasons}</ul></div>' if reasons else ""
    facts = "".join(f"<p>{escape(fact)}</p>" for fact in swaps.accuracy(result))
    body = f'<p class="advice">{swaps.headline(result)}</p>{facts}<div class="columns">{table}{left}</div>'
    return f'<section id="accelerated"><h2>Accelerated</h2>{body}</section>'


def _plain_table(table: Table) -> str:
    head = "".join(f"<th>{escape(title)}</th>" for title in table.header)
    rows = (
        f'<tr><td style="text-align:left;padding-left:{depth + 0.5}em">{escape(cells[0])}</td>'
        + "".join(f"<td>{escape(cell)}</td>" for cell in cells[1:])
        + "</tr>"
        for depth, cells in table.rows
    )
    return f"<table><thead><tr>{head}</tr></thead><tbody>{''.join(rows)}</tbody></table>"


def _full_table(report: Report) -> str:
    """Every module and operator. Each cell holds its raw value, for the script to sort by."""
    shown = columns(report, *_COUNT_COLUMNS, *(_TIME_COLUMNS if report.measurement else ("Share",)))

    shapes = SHAPES if has_shapes(report) else ()

    def line(kind: str, key: str, type_name: str, row: Row) -> str:
        texts = "".join(f"<td>{escape(units.printable(text))}</td>" for text in (key or "(model)", type_name))
        figures = (f'<td data-value="{column.value(row) or 0}">{column.text(row)}</td>' for column in shown)
        sides = shape_cells(report.modules[key] if kind == "module" else None)[: len(shapes)]
        cells = (*figures, *(f"<td>{escape(side)}</td>" for side in sides))
        return f'<tr data-kind="{kind}">{texts}{"".join(cells)}</tr>'

    modules = report.by_module().items()
    rows = [line("module", name, report.modules[name].type, row) for name, row in modules]
    rows += [
        line("op", op, "uncounted" * (op in report.uncounted), row) for op, row in report.by_op().items()
    ]
    titles = ("Name", "Type", *(column.title for column in shown), *shapes)
    head = "".join(f'<th><button type="button">{title}</button></th>' for title in titles)
    return f'<table id="rows"><thead><tr>{head}</tr></thead><tbody>{"".join(rows)}</tbody></table>'
