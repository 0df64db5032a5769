"""Reports, estimates, diffs and swaps as lines for a terminal."""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from textwrap import wrap
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size

from opcost.reports.estimate import EstimateData
from opcost.reports.measurement import Finding
from opcost.reports.render import estimate_text, finding_text, summary, swap_text
from opcost.reports.render.diff import Diff
from opcost.reports.render.grid import Table
from opcost.reports.render.tables import TableOptions, largest_tensors, tables
from opcost.reports.report import ReportData
from opcost.reports.swaps import Swaps
from opcost.reports.units import printable

_PIPE_WIDTH = 80
_WIDEST_PROSE = 100
_NARROWEST_NAME = 16
_LABEL_WIDTH = 10
_FEW_COLUMNS = 6
_FIRST_FINDINGS, _MEASURED_FINDINGS = 2, 8  # How far down the ranks a finding is shown in full.


class Line(NamedTuple):
    """One line of a terminal.

    Rich's own class for this draws from Python's random generator when it is imported, so only the command
    uses that one.
    """

    text: str = ""
    style: str = ""  # In Rich's words, such as "bold red".
    label_width: int = 0  # How many characters at the start are a label, which is bold.


def terminal_width() -> int:
    """The terminal's columns, or 80 in a pipe."""
    return max(shutil.get_terminal_size((_PIPE_WIDTH, 0)).columns, 40)


def plain_text(lines: Iterable[Line]) -> str:
    """Join some lines, without their colours."""
    return "\n".join(line.text for line in lines)


def report_lines(
    report: ReportData, width: int, view: TableOptions | None = None, estimates: Sequence[EstimateData] = ()
) -> Iterator[Line]:
    """A report's lines for a terminal: each device's answer, the headline, the findings and the tables."""
    view = view or TableOptions()
    shown = tables(report, view)
    yield from paragraph(summary.title(report), width, style="bold")
    yield from paragraph(summary.setup_line(report), width, style="dim")
    yield Line()
    for estimate in estimates:
        yield from _answer_lines(estimate, width)
    if estimates:
        yield Line("The count", "bold")
        yield Line()
    yield from labelled_lines(estimate_text.rest_of_headline(report, estimates), width)
    if report.measurement:
        yield from _finding_lines(report, width)
    if view.by is None and (report.backward.calls or estimates) and (largest := largest_tensors(report)):
        shown.append(largest)
    for table in shown:
        yield Line()
        yield from table_lines(table, width)
    for estimate in estimates:
        yield Line()
        yield Line(f"Least times on {printable(estimate.hardware.name)}", "bold")
        yield from table_lines(estimate_text.table(estimate), width)
    if report.accelerated:
        yield Line()
        yield from swap_lines(report.accelerated, width)


def estimate_lines(estimate: EstimateData, width: int) -> Iterator[Line]:
    """An estimate's lines for a terminal: the bound on the device, and its slowest operators."""
    yield from _answer_lines(estimate, width)
    yield from table_lines(estimate_text.table(estimate), width)


def _answer_lines(estimate: EstimateData, width: int) -> Iterator[Line]:
    yield from paragraph(estimate_text.title(estimate), width, style="bold")
    yield Line()
    yield from labelled_lines(estimate_text.headline(estimate), width)
    yield Line()


def swap_lines(result: Swaps, width: int) -> Iterator[Line]:
    """The gain of `accelerate`, its swaps by kind, and its reasons for the rest."""
    yield from paragraph(swap_text.headline(result), width, style="bold")
    for text in swap_text.accuracy(result):
        yield from paragraph(text, width, "- ")
    if result.swaps:
        yield Line()
        yield from table_lines(swap_text.table(result), width)
    if result.left:
        yield Line("\nLeft as they were", "bold")
        for text in swap_text.reasons(result):
            yield from paragraph(text, width, "- ")


def diff_lines(diff: Diff, title: str, depth: int | None, width: int) -> Iterator[Line]:
    """A diff's lines for a terminal: the change in the totals, and in each module."""
    yield from paragraph(printable(title), width, style="bold")
    yield Line()
    yield from labelled_lines(diff.headline(), width)
    yield Line()
    yield from table_lines(diff.table(depth), width)


def labelled_lines(lines: Iterable[tuple[str, str]], width: int) -> Iterator[Line]:
    """Lines of text, each beside its label."""
    for label, text in lines:
        style = "yellow" if label == "Uncounted" else ""
        for line in paragraph(text, width, label.ljust(_LABEL_WIDTH), style):
            yield line._replace(label_width=_LABEL_WIDTH)


def paragraph(text: str, width: int, lead: str = "", style: str = "") -> Iterator[Line]:
    """Wrap text into lines, the first after ``lead`` and the rest indented to match."""
    room = min(width, _WIDEST_PROSE)
    for line in wrap(
        text, room, initial_indent=lead, subsequent_indent=" " * len(lead), break_on_hyphens=False
    ):
        yield Line(line, style)


def _finding_lines(report: ReportData, width: int) -> Iterator[Line]:
    """Yield the terminal's section of findings: what can be gained in all, and then each finding."""
    yield Line()
    yield Line("Findings", "bold")
    gains = finding_text.describe_gains(report)
    yield from paragraph(gains.total, width)
    for remedy in gains.remedies:
        yield from paragraph(remedy, width, "- ", "green")
    yield from paragraph(gains.dismissed, width, style="dim")
    if gains.total:
        yield Line()
    if not report.findings:
        yield from paragraph(finding_text.NO_FINDINGS, width)
    in_full = _ranks_in_full(report.findings)
    for rank, finding in enumerate(report.findings, 1):
        text = finding_text.describe(finding, report)
        if rank > 1 and in_full & {rank - 1, rank}:
            yield Line()
        if rank in in_full:
            yield from _whole_finding(text, rank, width)
        else:
            yield Line(_cut(f"{rank}. {text.brief}", width))
    if len(in_full) < len(report.findings):
        yield from paragraph(
            "A finding is one line if it is small or repeats a remedy. HTML and Markdown give each in full.",
            width,
            style="dim",
        )


def _ranks_in_full(findings: Sequence[Finding]) -> set[int]:
    """Return the ranks of the findings to spell out: the top ones, and the first that each remedy mends."""
    ranks, seen = set(), set()
    for rank, finding in enumerate(findings[:_MEASURED_FINDINGS], 1):
        if rank <= _FIRST_FINDINGS:
            ranks.add(rank)
        remedy = finding.op, finding.advice.partition(":")[0], finding.replacement
        if finding.speedup and remedy not in seen:
            seen.add(remedy)
            ranks.add(rank)
    return ranks


def _whole_finding(text: finding_text.FindingText, rank: int, width: int) -> Iterator[Line]:
    """Yield one finding's lines: its heading, details, source line, advice and snippet."""
    indent = " " * 3
    yield from paragraph(text.heading, width, f"{rank}. ", "bold red" if rank == 1 else "bold")
    for line in text.details:
        yield from paragraph(line, width, indent)
    if text.source:
        room = width - len(indent)
        fits = len(text.source) <= room  # If not, the end has the file's name and the line.
        yield Line(indent + (text.source if fits else f"...{text.source[3 - room :]}"), "cyan")
    if text.code:
        yield Line(_cut(f"{indent}  {text.code}", width), "dim")
    yield from paragraph(text.advice, width, indent, "green")
    for line in text.replacement:
        yield Line(f"{indent}  {line}")  # Not wrapped, so that it can be pasted.


def _cut(text: str, width: int) -> str:
    return text if cell_len(text) <= width else f"{set_cell_size(text, width - 3)}..."


def table_lines(table: Table, width: int) -> Iterator[Line]:
    """A table's lines for a terminal. Its names are shortened if it is too wide."""
    rows = [table.header, *(("  " * depth + cells[0], *cells[1:]) for depth, cells in table.rows)]
    widths = [max(cell_len(row[index]) for row in rows) for index in range(len(table.header))]
    captions = table.caption.splitlines()
    required = len(table.header) - table.optional
    while len(widths) > required and _total_width(widths, gap=2) > width:
        # Of the optional columns, the last stays longest.
        rows = [(*row[:required], *row[required + 1 :]) for row in rows]
        del widths[required]
    if table.optional and len(widths) == required:
        captions.append("A wider terminal, or a saved file, shows each module's shapes.")
    gap = 2 if _total_width(widths, gap=2) <= width or len(widths) <= _FEW_COLUMNS else 1
    if (excess := _total_width(widths, gap) - width) > 0 and widths[0] > _NARROWEST_NAME:
        widths[0] = max(widths[0] - excess, _NARROWEST_NAME)
    if table.rows:
        yield Line(_line(rows[0], widths, gap), "bold")
        yield from (Line(_line(row, widths, gap)) for row in rows[1:])
    for caption in captions:
        yield from paragraph(caption, width, style="dim")


def _total_width(widths: Sequence[int], gap: int) -> int:
    return sum(widths) + gap * (len(widths) - 1)


def _line(row: Sequence[str], widths: Sequence[int], gap: int) -> str:
    figures = (cell.rjust(width + gap) for cell, width in zip(row[1:], widths[1:], strict=True))
    return (set_cell_size(_shortened(row[0], widths[0]), widths[0]) + "".join(figures)).rstrip()


def _shortened(name: str, width: int) -> str:
    """Shorten a row's label: its type first, and then the middle of its name."""
    if cell_len(name) <= width:
        return name
    end = name[-(width // 3) :]
    if typed := re.fullmatch(r"( *\S+ )\S+?( x\d+)?", name):
        start, repeats = typed.groups(default="")
        if cell_len(start + repeats) + 2 <= width:
            end = repeats
    return f"{set_cell_size(name, max(width - cell_len(end) - 2, 0))}..{end}"
