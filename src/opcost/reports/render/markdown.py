"""A report as Markdown, for a pull request or a lab notebook."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from opcost.reports.estimate import EstimateData
from opcost.reports.render import estimate_text, finding_text, summary, swap_text
from opcost.reports.render.grid import Table
from opcost.reports.render.tables import TableOptions, largest_tensors, tables
from opcost.reports.report import ReportData
from opcost.reports.swaps import Swaps

# An underscore inside a word starts no emphasis, and module names are full of them.
_SPECIAL = re.compile(r"[\\`*\[\]<>|~&$#!]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])")


def to_markdown(
    report: ReportData, view: TableOptions | None = None, estimates: Sequence[EstimateData] = ()
) -> str:
    """The headline, findings, modules and every operator, or the tables that ``view`` asks for."""
    view = view or TableOptions()
    lines = [f"# {escape(summary.title(report))}", "", escape(summary.setup_line(report)), ""]
    for estimate in estimates:
        lines += [
            f"## {escape(estimate_text.title(estimate))}",
            "",
            *_labelled(estimate_text.headline(estimate)),
            "",
        ]
    if estimates:
        lines += ["## The count", ""]
    lines += _labelled(estimate_text.rest_of_headline(report, estimates))
    if report.measurement:
        lines += ["", "## Findings", "", *_gains(report), *_findings(report)]
    for heading, by in (("Modules", "module"), ("Operators", "op")):
        if view.by in (None, by):
            [table] = tables(report, TableOptions(by, view.depth, view.sort))
            lines += ["", f"## {heading}", "", *table_lines(table)]
    if view.by is None and (largest := largest_tensors(report)):
        lines += ["", "## Memory", "", *table_lines(largest)]
    if report.accelerated:
        lines += _accelerated(report.accelerated)
    return "\n".join(lines) + "\n"


def _accelerated(result: Swaps) -> list[str]:
    lines = ["", "## Accelerated", "", swap_text.headline(result)]
    if facts := [f"- {escape(fact)}" for fact in swap_text.accuracy(result)]:
        lines += ["", *facts]
    if result.swaps:
        lines += ["", *table_lines(swap_text.table(result))]
    if reasons := [f"- {escape(reason)}" for reason in swap_text.reasons(result)]:
        lines += ["", "Left as they were:", "", *reasons]
    return lines


def _labelled(lines: Sequence[tuple[str, str]]) -> list[str]:
    return [f"- **{label}**: {escape(text)}" if label else f"  - {escape(text)}" for label, text in lines]


def _gains(report: ReportData) -> Iterator[str]:
    gains = finding_text.describe_gains(report)
    remedies = "\n".join(f"- {escape(remedy)}" for remedy in gains.remedies)
    for block in filter(None, (escape(gains.total), remedies, escape(gains.dismissed))):
        yield from (block, "")


def _findings(report: ReportData) -> Iterator[str]:
    """Yield the findings as the lines of a numbered Markdown list."""
    if not report.findings:
        yield finding_text.NO_FINDINGS
    for rank, finding in enumerate(report.findings, 1):
        text = finding_text.describe(finding, report)
        number = f"{rank}. "
        indent = " " * len(number)
        yield f"{number}**{escape(text.heading)}**"
        source = f"{text.source}: {text.code}" if text.code else text.source
        yield from (f"{indent}- {escape(line)}" for line in (*text.details, source, text.advice) if line)
        if text.replacement:
            fence = "`" * max(3, *(line.count("`") + 1 for line in text.replacement))
            yield ""
            yield from (indent + line for line in (f"{fence}python", *text.replacement, fence))


def table_lines(table: Table) -> Iterator[str]:
    yield f"| {' | '.join(map(escape, table.header))} |"
    yield "|:--|" + "--:|" * len(table.header[1:])
    for depth, cells in table.rows:
        yield f"| {'&emsp;' * depth}{' | '.join(map(escape, cells))} |"
    if table.caption:
        yield from ("", table.caption)


def escape(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", text)
