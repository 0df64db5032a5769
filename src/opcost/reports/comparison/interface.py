"""`table` and its result: a comparison's data, with methods that hand it to the renderers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

from opcost.errors import ReportError
from opcost.reports import files
from opcost.reports.comparison import formats
from opcost.reports.comparison.data import ComparisonData, distinct
from opcost.reports.comparison.layout import Layout
from opcost.reports.interface import Report
from opcost.reports.render import terminal


@dataclass(frozen=True, repr=False)
class Comparison(ComparisonData):
    """What `table` returns. Print it, show it in a notebook, or `save` it."""

    def save(self, path: str | PathLike[str]) -> None:
        """Write ``.md``, ``.csv``, ``.tex``, ``.html`` or ``.json``, by the suffix.

        CSV and JSON keep raw numbers, whatever the units, and `load` doesn't read such a file. LaTeX needs
        the booktabs package, and XeLaTeX or LuaLaTeX for scripts other than Latin and Greek. For a sweep, the
        HTML page has a curve of each figure that changes.
        """
        files.write(path, files.format_of(path, formats.FORMATS)(self))

    def __str__(self) -> str:
        return terminal.plain_text(formats.lines(self, terminal.terminal_width()))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return formats.html_table(self)


def table(
    reports: Mapping[str, Report] | Iterable[Report],
    *,
    columns: str | Sequence[str] = (),
    names: Sequence[str] | Mapping[str, str] = (),
    add: Mapping[str, Iterable[Any] | Mapping[str, Any]] | None = None,
    label: str = "",
    caption: str = "",
) -> Comparison:
    """A row for each report, named by its key, or in a list by its model.

    The result prints as a table, and its ``save`` writes Markdown, CSV, LaTeX or HTML.

    All rows are priced under the first one's convention. A star marks a row that has uncounted operators.
    These are the columns and their units:

    - ``params``, ``trainable``, ``active``, ``macs`` and ``flops``, in 1, k, M, G or B, T, P or E.
    - ``bytes``, ``memory``, ``cache`` and ``sent``, in B to TB, or KiB to GiB.
    - For profiles, ``time``, ``spread`` and ``accelerated``, in us, ms, s, min or h.
    - ``input`` and ``dtype``.
    - With the command's ``--on``: ``least-time``, ``eager-time``, ``tokens/s``, ``samples/s``, ``needs``,
      ``fits``, ``context``, ``days`` and ``gpu-hours``.

    Args:
        reports: Counts or profiles.
        columns: The columns to show, each with an optional unit, as in ``["params:M", "macs:G", "time:ms"]``.
        names: New names for the rows, in their order or by their old names.
        add: Columns of your own, as in ``{"Top-1": [76.1, 82.1]}``. Values may also be given by a row's name.
        label: The table's label in LaTeX.
        caption: A sentence to open the caption with, in place of ours.
    """
    layout = Layout(columns, names, add or {}, label, caption)
    if isinstance(reports, Report):
        reports = [reports]
    if isinstance(reports, str) or not isinstance(reports, Iterable):
        raise ReportError(f"table takes a mapping from names to reports, not {type(reports).__name__}")
    items = list(reports.values() if isinstance(reports, Mapping) else reports)
    for item in items:
        if not isinstance(item, Report):
            raise ReportError(f"table takes reports from count, profile or load, not {type(item).__name__}")
    if not items:
        raise ReportError("table needs at least one report")
    if isinstance(reports, Mapping):
        titles = [str(key) for key in reports]
    else:
        titles = [report.setup.model or "model" for report in items]
    return Comparison(dict(zip(distinct(titles), items, strict=True))).laid_out(layout)
