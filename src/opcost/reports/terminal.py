"""A report for the terminal. Users' names only ever go in as Text, which Rich doesn't read as markup."""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from textwrap import wrap

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from opcost.reports import finding_text, summary, swaps
from opcost.reports.diff import Diff
from opcost.reports.estimate import Estimate
from opcost.reports.estimate_text import rest_of_headline
from opcost.reports.report import Report
from opcost.reports.tables import Table, TableOptions, largest_tensors, tables
from opcost.reports.units import printable

_PIPE_WIDTH = 80
_WIDEST_PROSE = 100
_NARROWEST_NAME = 16
_LABEL_WIDTH = 10
_FEW_COLUMNS = 6
_FIRST_FINDINGS, _MEASURED_FINDINGS = 2, 8  # How far down the ranks a finding is shown in full.


def terminal_width() -> int:
    """The terminal's columns, or 80 in a pipe."""
    return max(shutil.get_terminal_size((_PIPE_WIDTH, 0)).columns, 40)


def plain_text(report: Report) -> str:
    """The report without colour."""
    return "\n".join(line.plain for line in report_lines(report, TableOptions(), terminal_width()))


def report_lines(
    report: Report, view: TableOptions, width: int, estimates: Sequence[Estimate] = ()
) -> Iterator[Text]:
    """A report's lines for a terminal: each device's answer, the headline, the findings and the tables."""
    shown = list(tables(report, view))
    yield from paragraph(summary.title(report), width, style="bold")
    yield from paragraph(summary.setup_line(report), width, style="dim")
    yield Text()
    for estimate in estimates:
        yield from _answer_lines(estimate, width)
    if estimates:
        yield Text("The count", "bold")
        yield Text()
    yield from labelled_lines(rest_of_headline(report, estimates), width)
    if report.measurement:
        yield from _finding_lines(report, width)
    if view.by is None and (report.backward.calls or estimates) and (largest := largest_tensors(report)):
        shown.append(largest)
    for table in shown:
        yield Text()
        yield from table_lines(table, width)
    for estimate in estimates:
        yield Text()
        yield Text(f"Least times on {printable(estimate.hardware.name)}", "bold")
        yield from table_lines(estimate.table(), width)
    if report.accelerated:
        yield Text()
        yield from swap_lines(report.accelerated, width)


def estimate_lines(estimate: Estimate, width: int) -> Iterator[Text]:
    """An estimate's lines for a terminal: the bound on the device, and its slowest operators."""
    yield from _answer_lines(estimate, width)
    yield from table_lines(estimate.table(), width)


def _answer_lines(estimate: Estimate, width: int) -> Iterator[Text]:
    yield from paragraph(estimate.title(), width, style="bold")
    yield Text()
    yield from labelled_lines(estimate.headline(), width)
    yield Text()


def swap_lines(result: swaps.Swaps, width: int) -> Iterator[Text]:
    """The gain of `accelerate`, its swaps by kind, and its reasons for the rest."""
    yield from paragraph(swaps.headline(result), width, style="bold")
    for text in swaps.accuracy(result):
        yield from paragraph(text, width, "- ")
    if result.swaps:
        yield Text()
        yield from table_lines(swaps.table(result), width)
    if result.left:
        yield Text("\nLeft as they were", "bold")
        for text in swaps.reasons(result):
            yield from paragraph(text, width, "- ")


def diff_lines(diff: Diff, title: str, depth: int | None, width: int) -> Iterator[Text]:
    """A diff's lines for a terminal: the change in the totals, and in each module."""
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
    """Wrap text into lines, the first after ``lead`` and the rest indented to match."""
    room = min(width, _WIDEST_PROSE)
    for line in wrap(
        text, room, initial_indent=lead, subsequent_indent=" " * len(lead), break_on_hyphens=False
    ):
        yield Text(line, style)


def _finding_lines(report: Report, width: int) -> Iterator[Text]:
    """Yield the terminal's section of findings: what can be gained in all, and then each finding."""
    yield Text()
    yield Text("Findings", "bold")
    gains = finding_text.describe_gains(report)
    yield from paragraph(gains.total, width)
    for remedy in gains.remedies:
        yield from paragraph(remedy, width, "- ", "green")
    yield from paragraph(gains.dismissed, width, style="dim")
    if gains.total:
        yield Text()
    if not report.findings:
        yield from paragraph(finding_text.NO_FINDINGS, width)
    ranked = list(enumerate(report.findings, 1))
    # One change can mend several findings, and is spelt out for the first of them.
    remedies = {
        (f.op, f.advice.partition(":")[0], f.replacement): rank for rank, f in ranked[::-1] if f.speedup
    }
    in_full = {rank for rank, _ in ranked[:_FIRST_FINDINGS]}
    in_full |= {rank for rank in remedies.values() if rank <= _MEASURED_FINDINGS}
    for rank, finding in ranked:
        text = finding_text.describe(finding, report)
        if rank > 1 and in_full & {rank - 1, rank}:
            yield Text()
        if rank in in_full:
            yield from _whole_finding(text, rank, width)
        else:
            yield Text(_cut(f"{rank}. {text.brief}", width))
    if len(in_full) < len(report.findings):
        yield from paragraph(
            "A finding is one line if it is small or repeats a remedy. HTML and Markdown give each in full.",
            width,
            style="dim",
        )


def _whole_finding(text: finding_text.FindingText, rank: int, width: int) -> Iterator[Text]:
    """Yield one finding's lines: its heading, details, source line, advice and snippet."""
    indent = " " * 3
    yield from paragraph(text.heading, width, f"{rank}. ", "bold red" if rank == 1 else "bold")
    for line in text.details:
        yield from paragraph(line, width, indent)
    if text.source:
        room = width - len(indent)
        fits = len(text.source) <= room  # If not, the end has the file's name and the line.
        yield Text(indent + (text.source if fits else f"...{text.source[3 - room :]}"), "cyan")
    if text.code:
        yield Text(_cut(f"{indent}  {text.code}", width), "dim")
    yield from paragraph(text.advice, width, indent, "green")
    for line in text.replacement:
        yield Text(f"{indent}  {line}")  # Not wrapped, so that it can be pasted.


def _cut(text: str, width: int) -> str:
    return text if cell_len(text) <= width else f"{set_cell_size(text, width - 3)}..."


def table_lines(table: Table, width: int) -> Iterator[Text]:
    """A table's lines for a terminal. Its names are shortened if it is too wide."""
    rows = [table.header, *(("  " * depth + cells[0], *cells[1:]) for depth, cells in table.rows)]
    widths = [max(cell_len(row[index]) for row in rows) for index in range(len(table.header))]
    captions = table.caption.splitlines()
    for _ in range(table.optional):
        if sum(widths) + 2 * len(widths[1:]) > width:  # Of the optional ones, the last stays longest.
            at = len(table.header) - table.optional
            rows, widths = [(*row[:at], *row[at + 1 :]) for row in rows], [*widths[:at], *widths[at + 1 :]]
    if len(widths) == len(table.header) - table.optional < len(table.header):
        captions.append("A wider terminal, or a saved file, shows each module's shapes.")
    gap = 2 if sum(widths) + 2 * len(widths[1:]) <= width or len(widths) <= _FEW_COLUMNS else 1
    widths[0] = min(widths[0], max(width - sum(widths[1:]) - gap * len(widths[1:]), _NARROWEST_NAME))
    for index, row in enumerate(rows if table.rows else ()):
        yield Text(_line(row, widths, gap), "" if index else "bold")
    for caption in captions:
        yield from paragraph(caption, width, style="dim")


def _line(row: Sequence[str], widths: Sequence[int], gap: int) -> str:
    figures = (cell.rjust(width + gap) for cell, width in zip(row[1:], widths[1:], strict=True))
    return (set_cell_size(_shortened(row[0], widths[0]), widths[0]) + "".join(figures)).rstrip()


def _shortened(name: str, width: int) -> str:
    """Shorten a row's label: its type first, and then the middle of its name."""
    if cell_len(name) <= width:
        return name
    typed = re.fullmatch(r"( *\S+ )\S+?( x\d+)?", name)
    fits = typed and cell_len(typed[1] + (typed[2] or "")) + 2 <= width
    end = (typed[2] or "") if typed and fits else name[-(width // 3) :]
    return f"{set_cell_size(name, max(width - cell_len(end) - 2, 0))}..{end}"
