"""A report as Markdown, for a pull request or a lab notebook."""

from __future__ import annotations

import re
from collections.abc import Iterator

from opcost.reports import summary, swaps
from opcost.reports.report import Report
from opcost.reports.tables import Table, View, tables

# An underscore inside a word starts no emphasis, and module names are full of them.
_SPECIAL = re.compile(r"[\\`*\[\]<>|~&$#!]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])")


def to_markdown(report: Report) -> str:
    """The headline, findings, modules and every operator."""
    lines = [f"# {_escape(summary.title(report))}", "", _escape(summary.setup_line(report)), ""]
    lines += [
        f"- **{label}**: {_escape(text)}" if label else f"  - {_escape(text)}"
        for label, text in summary.headline(report)
    ]
    if report.measurement:
        lines += ["", "## Findings", "", *(_findings(report) if report.findings else [summary.NO_FINDINGS])]
    for heading, by in (("Modules", "module"), ("Operators", "op")):
        lines += ["", f"## {heading}", "", *_table(*tables(report, View(by)))]
    if result := report.accelerated:
        lines += ["", "## Accelerated", "", swaps.headline(result)]
        lines += ["", *_table(swaps.table(result))] if result.swaps else []
        reasons = [f"- {_escape(reason)}" for reason in swaps.reasons(result)]
        lines += ["", "Left as they were:", "", *reasons] if reasons else []
    return "\n".join(lines) + "\n"


def _findings(report: Report) -> Iterator[str]:
    for rank, finding in enumerate(report.findings, 1):
        text = summary.describe(finding, report)
        number = f"{rank}. "
        indent = " " * len(number)
        yield f"{number}**{_escape(text.heading)}**"
        source = f"{text.source}: {text.code}" if text.code else text.source
        yield from (f"{indent}- {_escape(line)}" for line in (*text.details, source, text.advice) if line)
        if text.replacement:
            fence = "`" * max(3, *(line.count("`") + 1 for line in text.replacement))
            yield ""
            yield from (indent + line for line in (f"{fence}python", *text.replacement, fence))


def _table(table: Table) -> Iterator[str]:
    yield f"| {' | '.join(table.header)} |"
    yield "|:--|" + "--:|" * len(table.header[1:])
    for depth, cells in table.rows:
        yield f"| {'&emsp;' * depth}{' | '.join(map(_escape, cells))} |"
    if table.caption:
        yield from ("", table.caption)


def _escape(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", text)
