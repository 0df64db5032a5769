"""A report as HTML: a self-contained page with plots, and a plain fragment for notebooks."""

from __future__ import annotations

import json
from collections.abc import Sequence
from html import escape
from string import Template

from opcost.reports import files, units
from opcost.reports.estimate import EstimateData
from opcost.reports.render import estimate_text, finding_text, plots, summary, swap_text
from opcost.reports.render.grid import Table
from opcost.reports.render.tables import (
    OURS,
    SHAPES,
    TableOptions,
    columns,
    has_shapes,
    largest_tensors,
    shape_cells,
    tables,
)
from opcost.reports.report import ModuleInfo, ReportData, Row

_COUNT_COLUMNS = ("Calls", "Params", "MACs", "FLOPs", "Bytes")
_TIME_COLUMNS = ("Time", "+-", "Floor", "Lost", "Bound", "GFLOP/s", "GB/s", "Ours")


def to_html(report: ReportData, estimates: Sequence[EstimateData] = ()) -> str:
    """Render a report as one page that needs no network, as the plotting library is inside it."""
    versions = ", ".join(f"{name} {version}" for name, version in report.setup.versions.items())
    data = {
        "map": plots.module_maps(report),
        "roofline": plots.roofline(report),
        "memory": plots.memory(report),
    }
    return Template(files.asset("page.html")).substitute(
        title=escape(summary.title(report)),
        setup=escape(summary.setup_line(report)),
        answers="".join(f'<section class="answer">{_answer(estimate)}</section>' for estimate in estimates),
        headline=_labelled(estimate_text.rest_of_headline(report, estimates)),
        largest=_largest(report),
        findings=_findings(report),
        accelerated=_accelerated(report),
        table=_full_table(report),
        caption=OURS if report.measurement else "",
        versions=escape(units.printable(versions)),
        style=files.asset("page.css"),
        data=script_json(data),
        plotly=plotly_script(),
        script=files.asset("page.js"),
    )


def notebook_html(report: ReportData) -> str:
    """What the terminal shows, with no script, so that a notebook stays small and shows it untrusted."""
    parts = [
        f"<h3>{escape(summary.title(report))}</h3><p>{escape(summary.setup_line(report))}</p>",
        _labelled(summary.headline(report)),
        _findings(report),
        *map(plain_table, tables(report, TableOptions())),
        _largest(report) if report.backward.calls else "",
        _accelerated(report),
    ]
    return in_notebook("".join(parts))


def notebook_estimate(estimate: EstimateData) -> str:
    """An estimate for a notebook, with its answer first."""
    return in_notebook(
        _answer(estimate) + plain_table(estimate_text.table(estimate)) + _largest(estimate.report)
    )


def in_notebook(html: str) -> str:
    """Wrap HTML so that a notebook doesn't read its dollar signs as mathematics."""
    return f'<div class="opcost tex2jax_ignore mathjax_ignore">{html}</div>'


def _answer(estimate: EstimateData) -> str:
    return f"<h2>{escape(estimate_text.title(estimate))}</h2>{_labelled(estimate_text.headline(estimate))}"


def _largest(report: ReportData) -> str:
    table = largest_tensors(report)
    return plain_table(table) if table else ""


def script_json(data: object) -> str:
    """Write JSON for a script element, which no name in it can then close."""
    return json.dumps(data).replace("<", "\\u003c")


def plotly_script() -> str:
    """Return the source of plotly.js."""
    from plotly.offline import get_plotlyjs  # Slow to import, and only a page needs it.

    return str(get_plotlyjs())


def _labelled(lines: Sequence[tuple[str, str]]) -> str:
    left = 'style="text-align:left"'
    rows = (
        f'<tr class="{label.lower()}"><th {left}>{label}</th><td {left}>{escape(text)}</td></tr>'
        for label, text in lines
    )
    return f'<table class="headline">{"".join(rows)}</table>'


def _findings(report: ReportData) -> str:
    """Render the findings as a section of the page, or as nothing for a report with no times."""
    if report.measurement is None:
        return ""
    items = [_finding(finding_text.describe(finding, report)) for finding in report.findings]
    body = f"<ol>{''.join(items)}</ol>" if items else f"<p>{finding_text.NO_FINDINGS}</p>"
    return f'<section id="findings"><h2>Findings ({len(items)})</h2>{_gains(report)}{body}</section>'


def _finding(text: finding_text.FindingText) -> str:
    parts = [f"<b>{escape(text.heading)}</b>"]
    parts += [f'<div class="detail">{escape(line)}</div>' for line in text.details]
    parts.append(f'<div class="detail">{escape(text.source)}<br><code>{escape(text.code)}</code></div>')
    parts.append(f'<div class="advice">{escape(text.advice)}</div>')
    if code := "\n".join(text.replacement):
        parts.append(f"<pre>{escape(code)}</pre>")
    return f"<li>{''.join(parts)}</li>"


def _gains(report: ReportData) -> str:
    gains = finding_text.describe_gains(report)
    if not gains.total:
        return ""
    remedies = "".join(f'<div class="advice">{escape(remedy)}</div>' for remedy in gains.remedies)
    dismissed = f'<div class="detail">{escape(gains.dismissed)}</div>'
    return f'<div class="gains"><b>{escape(gains.total)}</b>{remedies}{dismissed}</div>'


def _accelerated(report: ReportData) -> str:
    if report.accelerated is None:
        return ""
    result = report.accelerated
    table = plain_table(swap_text.table(result)) if result.swaps else ""
    reasons = "".join(f"<li>{escape(reason)}</li>" for reason in swap_text.reasons(result))
    left = f'<div class="detail">Left as they were:<ul>{reasons}</ul></div>' if reasons else ""
    facts = "".join(f"<p>{escape(fact)}</p>" for fact in swap_text.accuracy(result))
    body = (
        f'<p class="advice">{swap_text.headline(result)}</p>{facts}<div class="columns">{table}{left}</div>'
    )
    return f'<section id="accelerated"><h2>Accelerated</h2>{body}</section>'


def plain_table(table: Table) -> str:
    """Render a table that needs no script or style sheet."""
    head = "".join(f"<th>{escape(title)}</th>" for title in table.header)
    rows = (
        f'<tr><td style="text-align:left;padding-left:{depth + 0.5}em">{escape(cells[0])}</td>'
        + "".join(f"<td>{escape(cell)}</td>" for cell in cells[1:])
        + "</tr>"
        for depth, cells in table.rows
    )
    return f"<table><thead><tr>{head}</tr></thead><tbody>{''.join(rows)}</tbody></table>"


def _full_table(report: ReportData) -> str:
    """Every module and operator. Each cell holds its raw value, for the script to sort by."""
    last_columns = _TIME_COLUMNS if report.measurement else ("Share",)
    shown = columns(report, *_COUNT_COLUMNS, *last_columns)
    shapes = SHAPES if has_shapes(report) else ()

    def line(kind: str, name: str, type_name: str, row: Row, module: ModuleInfo | None = None) -> str:
        cells = [f"<td>{escape(units.printable(text))}</td>" for text in (name or "(model)", type_name)]
        cells += [f'<td data-value="{column.value(row) or 0}">{column.text(row)}</td>' for column in shown]
        if shapes:
            cells += [f"<td>{escape(side)}</td>" for side in shape_cells(module)]
        return f'<tr data-kind="{kind}">{"".join(cells)}</tr>'

    rows = []
    for name, row in report.by_module().items():
        rows.append(line("module", name, report.modules[name].type, row, report.modules[name]))
    for op, row in report.by_op().items():
        rows.append(line("op", op, "uncounted" if op in report.uncounted else "", row))
    titles = ("Name", "Type", *(column.title for column in shown), *shapes)
    head = "".join(f'<th><button type="button">{title}</button></th>' for title in titles)
    return f'<table id="rows"><thead><tr>{head}</tr></thead><tbody>{"".join(rows)}</tbody></table>'
