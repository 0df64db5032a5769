"""Printing a report, and saving it to the files asked for."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from opcost.cli.options import By, Sort
from opcost.errors import OpcostError

if TYPE_CHECKING:
    from rich.text import Text

    from opcost.reports import Report
    from opcost.reports.diff import Diff

_STANDARD_OUTPUT = Path("-")


@dataclass(frozen=True)
class Output:
    """The options on output. Making one checks the files, so that a slip shows before the long work."""

    by: By | None
    depth: int | None
    sort: Sort | None
    json: Path | None
    html: Path | None
    csv: Path | None
    markdown: Path | None

    def __post_init__(self) -> None:
        from opcost.reports.files import check_writable

        paths = list(self._files.values())
        if len({path.resolve() for path in paths}) < len(paths):
            raise OpcostError("two formats can't go to one file; give each its own")
        for path in paths:
            if path != _STANDARD_OUTPUT:
                check_writable(path)

    @property
    def _files(self) -> dict[str, Path]:
        files = {".json": self.json, ".html": self.html, ".csv": self.csv, ".md": self.markdown}
        return {suffix: path.expanduser() for suffix, path in files.items() if path}

    def write(self, report: Report) -> None:
        """Save the files, and print the report unless one of them takes standard output."""
        from opcost.reports import files, terminal
        from opcost.reports.tables import View

        # The files come first, as the reader of a pipe may stop listening.
        piped = None
        for suffix, path in self._files.items():
            if path == _STANDARD_OUTPUT:
                piped = files.RENDERERS[suffix](report)
            else:
                files.save(report, path, suffix)
        if piped is not None:
            sys.stdout.buffer.write(piped.encode("utf-8", "backslashreplace"))
        else:
            view = View(self.by and self.by.value, self.depth, self.sort and self.sort.value)
            _print(terminal.report_lines(report, view, terminal.terminal_width()))


def print_diff(diff: Diff, title: str, depth: int | None) -> None:
    """Print the comparison of two reports."""
    from opcost.reports import terminal

    _print(terminal.diff_lines(diff, title, depth, terminal.terminal_width()))


def _print(lines: Iterable[Text]) -> None:
    from rich.console import Console

    console = Console(highlight=False, soft_wrap=True)
    for line in lines:
        if console.is_terminal:
            console.print(line)
        else:
            print(line.plain)
