"""Printing a report or a table, and saving it to the files asked for."""

from __future__ import annotations

import csv
import sys
import warnings
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from pathlib import Path

from opcost.cli import bounds
from opcost.cli.messages import closable, say
from opcost.cli.options import FileFlags, LayoutFlags, TargetFlags, ViewFlags
from opcost.errors import OpcostError
from opcost.reports import files, saved
from opcost.reports.comparison import Comparison, formats, table
from opcost.reports.comparison.layout import Layout
from opcost.reports.interface import Report
from opcost.reports.render import markdown, page, spreadsheet, terminal
from opcost.reports.render.diff import Diff
from opcost.reports.render.tables import TableOptions
from opcost.reports.render.terminal import Line
from opcost.reports.render.trace import to_trace

_STANDARD_OUTPUT = Path("-")


class Output:
    """Where a command's result goes. Making one checks the options, before the long work starts."""

    def __init__(
        self, view: ViewFlags, saves: FileFlags, trace: Path | None, targets: TargetFlags, layout: LayoutFlags
    ) -> None:
        self._files = _checked_files(saves, trace)
        self._targets = bounds.Targets.of(targets.on or (), targets.mfu, targets.tokens)
        self._layout = _parse_layout(layout)
        by = view.by.value if view.by else None
        sort = view.sort.value if view.sort else None
        self._view = TableOptions(by, view.depth, sort)
        self._is_steered = view != ViewFlags()
        self.asks_for_table = bool(layout.columns or layout.names or layout.add_column)  # Even of one row.

    def write(self, report: Report) -> None:
        """Save the files, and print the report unless one of them takes standard output."""
        if self.asks_for_table:
            self.write_table(table([report]))
            return
        estimates = [self._targets.estimate(report, device) for device in self._targets.devices]

        def render(suffix: str) -> str:
            is_piped = self._files[suffix] == _STANDARD_OUTPUT
            if suffix == ".md":
                return markdown.to_markdown(report, self._view, estimates)
            if suffix == ".csv":
                return spreadsheet.to_csv(report, self._view if is_piped else None)
            if is_piped and self._is_steered:
                warnings.warn(f"--by, --depth and --sort don't change {suffix} output", stacklevel=1)
            if suffix == "trace":
                return to_trace(report)
            if suffix == ".tex":
                return formats.to_latex(self._finished(table([report])))
            if suffix == ".html":
                return page.to_html(report, estimates)
            return saved.to_json(bounds.with_notes(report, estimates))

        self._emit(render, terminal.report_lines(report, terminal.terminal_width(), self._view, estimates))

    def check_table(self, comparison: Comparison) -> None:
        """Raise if the options don't suit a table with these rows, which needn't have their reports yet."""
        if self._is_steered or "trace" in self._files:
            raise OpcostError("--by, --depth, --sort and --trace are for one model's tables; leave them out")
        comparison.laid_out(self._layout)

    def write_table(self, comparison: Comparison) -> None:
        """Save and print a table with a row for each model, as `write` does a report."""
        self.check_table(comparison)
        finished = self._finished(comparison)
        lines = formats.lines(finished, terminal.terminal_width())
        self._emit(lambda suffix: formats.FORMATS[suffix](finished), lines)

    def _finished(self, comparison: Comparison) -> Comparison:
        return bounds.with_columns(comparison, self._targets).laid_out(self._layout)

    def _emit(self, render: Callable[[str], str], lines: Iterable[Line]) -> None:
        """Write each file that was asked for, and print either the terminal's lines or the piped format."""
        # A format that can't be made leaves every file as it was.
        texts = {path: render(suffix) for suffix, path in self._files.items()}
        piped = texts.pop(_STANDARD_OUTPUT, None)
        # The files come first, as the reader of a pipe may stop listening.
        for path, text in texts.items():
            files.write(path, text)
        if piped is None:
            _print(lines)
        else:
            with closable(sys.stdout):
                sys.stdout.buffer.write(piped.encode("utf-8", "backslashreplace"))
        if texts and sys.stderr.isatty():
            say(f"saved {', '.join(map(str, texts))}")


def _checked_files(saves: FileFlags, trace: Path | None) -> dict[str, Path]:
    """Return the file for each format that was asked for, or raise if one can't be written."""
    given = {".json": saves.json, ".html": saves.html, ".csv": saves.csv, ".md": saves.markdown}
    given |= {".tex": saves.latex, "trace": trace}
    paths = {suffix: files.expanded(path) for suffix, path in given.items() if path}
    if len({path.resolve() for path in paths.values()}) < len(paths):
        raise OpcostError("two formats can't go to one file; give each its own")
    for path in paths.values():
        if path != _STANDARD_OUTPUT:
            files.check_writable(path)
    if saves.html and find_spec("plotly") is None:
        raise OpcostError("--html needs the plotly package; run: pip install plotly")
    return paths


def _parse_layout(flags: LayoutFlags) -> Layout:
    added = {}
    for text in flags.add_column or ():
        title, _, values = text.rpartition("=")
        if not title.strip():
            raise OpcostError(f"can't read --add-column {text!r}; write it like Top-1=76.1,82.1")
        added[title.strip()] = _listed(values)
    return Layout(_listed(flags.columns), _listed(flags.names), added, flags.label or "", flags.caption or "")


def _listed(text: str | None) -> list[str]:
    """Split a list at its commas. As in CSV, an item that has one goes in double quotes."""
    rows = csv.reader((text or "").splitlines(), skipinitialspace=True)
    return [item.strip() for row in rows for item in row]


def print_diff(diff: Diff, title: str, depth: int | None) -> None:
    """Print the comparison of two reports."""
    _print(terminal.diff_lines(diff, title, depth, terminal.terminal_width()))


def _print(lines: Iterable[Line]) -> None:
    """Print lines. A closed pipe doesn't stop the command, whose exit status may still matter."""
    from rich.console import Console
    from rich.text import Text

    console = Console(highlight=False, soft_wrap=True)
    with closable(sys.stdout):
        for line in lines:
            if console.is_terminal:
                text = Text(line.text, line.style)  # Rich would read a plain string as markup.
                text.stylize("bold", 0, line.label_width)
                console.print(text)
            else:
                print(line.text)
