"""Printing a report or a table, and saving it to the files asked for."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from opcost.cli.messages import closable, say
from opcost.cli.options import By, Sort
from opcost.errors import OpcostError

if TYPE_CHECKING:
    from rich.text import Text

    from opcost.reports import Report
    from opcost.reports.comparison import Comparison
    from opcost.reports.diff import Diff

_STANDARD_OUTPUT = Path("-")


@dataclass(frozen=True)
class OutputOptions:
    """A command's options on output. Making them checks the files, before the long work starts."""

    by: By | None
    depth: int | None
    sort: Sort | None
    json: Path | None
    html: Path | None
    csv: Path | None
    markdown: Path | None
    latex: Path | None = None
    trace: Path | None = None
    on: Sequence[str] | None = None  # Devices to bound the time on.

    def __post_init__(self) -> None:
        from opcost.reports.files import check_writable

        paths = list(self._files.values())
        if len({path.resolve() for path in paths}) < len(paths):
            raise OpcostError("two formats can't go to one file; give each its own")
        for path in paths:
            if path != _STANDARD_OUTPUT:
                check_writable(path)
        if self.html and find_spec("plotly") is None:
            raise OpcostError("--html needs the plotly package; run: pip install plotly")
        if self.on:
            from opcost.cli import bounds

            bounds.check(self.on)

    @property
    def _files(self) -> dict[str, Path]:
        from opcost.reports.files import expanded

        files = {".json": self.json, ".html": self.html, ".csv": self.csv, ".md": self.markdown}
        files |= {".tex": self.latex, "trace": self.trace}
        return {suffix: expanded(path) for suffix, path in files.items() if path}

    @property
    def _is_steered(self) -> bool:
        return (self.by, self.depth, self.sort) != (None, None, None)

    def write(self, report: Report) -> None:
        """Save the files, and print the report unless one of them takes standard output."""
        from rich.text import Text

        from opcost.cli import bounds
        from opcost.reports import comparison_formats, files, markdown, spreadsheet, terminal, trace
        from opcost.reports.comparison import table
        from opcost.reports.tables import TableOptions

        view = TableOptions(self.by and self.by.value, self.depth, self.sort and self.sort.value)
        estimates = [report.on(device) for device in self.on or ()]
        saved = bounds.with_notes(report, estimates)

        def render(suffix: str) -> str:
            is_piped = self._files[suffix] == _STANDARD_OUTPUT
            if suffix == ".md":
                return markdown.to_markdown(saved, view)
            if suffix == ".csv" and is_piped:
                return spreadsheet.to_csv(report, view)
            if is_piped and self._is_steered:
                warnings.warn(f"--by, --depth and --sort don't change {suffix} output", stacklevel=1)
            if suffix == "trace":
                return trace.to_trace(report)
            if suffix == ".tex":
                return comparison_formats.to_latex(self._bounded(table([report])))
            return files.RENDERERS[suffix](saved)

        def lines(width: int) -> Iterator[Text]:
            yield from terminal.report_lines(report, view, width)
            for estimate in estimates:
                yield from (Text(), *terminal.estimate_lines(estimate, width))

        self._emit(render, lines)

    def check_table(self) -> None:
        if self._is_steered:
            raise OpcostError("--by, --depth and --sort steer one model's tables; leave them out")

    def write_table(self, table: Comparison) -> None:
        """Save and print a table with a row for each model, as `write` does a report."""
        from opcost.reports import comparison_formats as formats

        table = self._bounded(table)
        self._emit(lambda suffix: formats.RENDERERS[suffix](table), lambda width: formats.lines(table, width))

    def _bounded(self, table: Comparison) -> Comparison:
        from opcost.cli import bounds

        return bounds.with_columns(table, self.on) if self.on else table

    def _emit(self, render: Callable[[str], str], lines: Callable[[int], Iterable[Text]]) -> None:
        """Write each file that was asked for, and print either the terminal's lines or the piped format."""
        from opcost.reports import files, terminal

        # A format that can't be made leaves every file as it was.
        texts = {path: render(suffix) for suffix, path in self._files.items()}
        piped = texts.pop(_STANDARD_OUTPUT, None)
        # The files come first, as the reader of a pipe may stop listening.
        for path, text in texts.items():
            files.write(path, text)
        if piped is None:
            _print(lines(terminal.terminal_width()))
        else:
            with closable(sys.stdout):
                sys.stdout.buffer.write(piped.encode("utf-8", "backslashreplace"))
        if texts and sys.stderr.isatty():
            say(f"saved {', '.join(map(str, texts))}")


def print_diff(diff: Diff, title: str, depth: int | None) -> None:
    """Print the comparison of two reports."""
    from opcost.reports import terminal

    _print(terminal.diff_lines(diff, title, depth, terminal.terminal_width()))


def _print(lines: Iterable[Text]) -> None:
    """Print lines. A closed pipe doesn't stop the command, whose exit status may still matter."""
    from rich.console import Console

    console = Console(highlight=False, soft_wrap=True)
    with closable(sys.stdout):
        for line in lines:
            if console.is_terminal:
                console.print(line)
            else:
                print(line.plain)
