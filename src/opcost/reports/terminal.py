"""A report for the terminal. Users' names only ever go in as Text, which Rich doesn't read as markup."""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Iterator, Sequence
from textwrap import wrap

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from opcost.reports import summary, swaps
from opcost.reports.diff import Diff
from opcost.reports.report import Report
from opcost.reports.tables import Table, View, tables
from opcost.reports.units import printable

_PIPE_WIDTH = 80
_WIDEST_PROSE = 100
_NARROWEST_NAME = 16
_LABEL_WIDTH = 10
_FINDINGS_SHOWN = 5


def terminal_width() -> int:
    """The terminal's columns, or 80 in a pipe."""
    return max(shutil.get_terminal_size((_PIPE_WIDTH, 0)).columns, 40)


def plain_text(report: Report) -> str:
    """The report without colour."""
    return "\n".join(line.plain for line in report_lines(report, View(), terminal_width()))


def report_lines(report: Report, view: View, width: int) -> Iterator[Text]:
    """The headline, then the findings, then the tables."""
    shown = tables(report, view)
    yield from paragraph(summary.title(report), width, style="bold")
    yield from paragraph(summary.setup_line(report), width, style="dim")
    yield Text()
    yield from labelled_lines(summary.headline(report), width)
    if report.measurement:
        yield from _finding_lines(report, width)
    for table in shown:
        yield Text()
        yield from table_lines(table, width)
    if report.accelerated:
        yield Text()
        yield from swap_lines(report.accelerated, width)


def swap_lines(result: swaps.Swaps, width: int) -> Iterator[Text]:
    """The gain of `accelerate`, its swaps by kind, and its reasons for the rest."""
    yield from paragraph(swaps.headline(result), width, style="bold")
    if result.swaps:
        yield Text()
        yield from table_lines(swaps.table(result), width)
    if result.left:
        yield Text("\nLeft as they were", "bold")
        for text in swaps.reasons(result):
            yield from paragraph(text, width, "- ")


def diff_lines(diff: Diff, title: str, depth: int | None, width: int) -> Iterator[Text]:
    """The change in the totals, then in each module."""
    yield from paragraph(printable(title), width, style="bold")
    yield Text()
    yield from labelled_lines(diff.headline(), width)
    yield Text()
    yield from table_lines(diff.table(depth), width)


def labelled_lines(lines: Iterable[tuple[str, str]], width: int) -> Iterator[Text]:
    """Lines of text, each beside its label."""
    for label, text in lines:
        for line in paragraph(text, width, label.ljust(_LABEL_WIDTH), "yellow" * (label == "Uncounted")):
            line.stylize("bold", 0, _LABEL_WIDTH)
            yield line


def paragraph(text: str, width: int, lead: str = "", style: str = "") -> Iterator[Text]:
    """Wrapped text, hanging from ``lead``."""
    room = min(width, _WIDEST_PROSE)
    for line in wrap(
        text, room, initial_indent=lead, subsequent_indent=" " * len(lead), break_on_hyphens=False
    ):
        yield Text(line, style)


def _finding_lines(report: Report, width: int) -> Iterator[Text]:
    yield Text()
    yield Text("Findings", "bold")
    if not report.findings:
        yield from paragraph(summary.NO_FINDINGS, width)
    indent = " " * 3
    for rank, finding in enumerate(report.findings[:_FINDINGS_SHOWN], 1):
        text = summary.describe(finding, report)
        if rank > 1:
            yield Text()
        yield from paragraph(text.heading, width, f"{rank}. ", "bold red" if rank == 1 else "bold")
        for line in text.details:
            yield from paragraph(line, width, indent)
        yield from paragraph(text.source, width, indent, "cyan")
        yield from paragraph(text.code, width, indent + "  ", "dim")
        yield from paragraph(text.advice, width, indent, "green")
        for line in text.replacement:
            yield Text(f"{indent}  {line}")  # Not wrapped, so that it can be pasted.
    if (rest := len(report.findings) - _FINDINGS_SHOWN) > 0:
        yield Text(f"\n{rest} more in a saved report.", "dim")


def table_lines(table: Table, width: int) -> Iterator[Text]:
    """A table whose names give way when it is too wide."""
    rows = [table.header, *(("  " * depth + cells[0], *cells[1:]) for depth, cells in table.rows)]
    widths = [max(cell_len(row[index]) for row in rows) for index in range(len(table.header))]
    gap = 2 if sum(widths) + 2 * len(widths[1:]) <= width or len(widths) <= 6 else 1
    widths[0] = min(widths[0], max(width - sum(widths[1:]) - gap * len(widths[1:]), _NARROWEST_NAME))
    for index, row in enumerate(rows if table.rows else ()):
        yield Text(_line(row, widths, gap), "" if index else "bold")
    yield from paragraph(table.caption, width, style="dim")


def _line(row: Sequence[str], widths: Sequence[int], gap: int) -> str:
    name = row[0]
    if cell_len(name) > widths[0]:
        # The end of a name tells it from its neighbours, and holds the count of repeats.
        end = name[-(widths[0] // 3) :]
        name = f"{set_cell_size(name, max(widths[0] - cell_len(end) - 2, 0))}..{end}"
    figures = (cell.rjust(width + gap) for cell, width in zip(row[1:], widths[1:], strict=True))
    return (set_cell_size(name, widths[0]) + "".join(figures)).rstrip()
