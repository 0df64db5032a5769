"""How the user wants a table laid out: its columns, the names of its rows, and its caption and label."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from opcost.errors import ReportError
from opcost.reports.comparison.columns import KINDS, parse_choice

_OWN_KEYS = ("name", "model", "uncounted", "convention", "error")


@dataclass(frozen=True)
class Layout:
    """The options of `table`, checked as far as they can be before there are reports."""

    columns: str | Sequence[str] = ()
    names: Sequence[str] | Mapping[str, str] = ()
    add: Mapping[str, Iterable[Any] | Mapping[str, Any]] = field(default_factory=dict)
    label: str = ""
    caption: str = ""

    def __post_init__(self) -> None:
        if isinstance(self.names, str) or not isinstance(self.add, Mapping):
            raise ReportError("names takes a name for each row, and add a mapping from a title to its values")
        for title in self.add:
            if not isinstance(title, str) or title in (*KINDS, *_OWN_KEYS):
                raise ReportError(f"an added column can't be called {title!r}; give it a title of its own")
        if not re.fullmatch(r"[\w:./+-]*", self.label, re.ASCII):
            raise ReportError(f"a LaTeX label takes letters, digits and : . / + - _, not {self.label!r}")
        self.choices()

    def choices(self) -> list[tuple[str, str]]:
        """Return each chosen column's name and unit. Added columns come last unless they have a place."""
        texts = self.columns.split(",") if isinstance(self.columns, str) else self.columns
        choices = [parse_choice(str(text), self.add) for text in texts if str(text).strip()]
        if not choices:
            return []
        return choices + [(title, "") for title in self.add if (title, "") not in choices]


def for_each(rows: Sequence[str], given: Iterable[Any] | Mapping[str, Any], what: str) -> dict[str, Any]:
    """Pair some rows' names with values that come in their order, or in a mapping from those names."""
    if isinstance(given, Mapping):
        if unknown := [name for name in given if name not in rows]:
            raise ReportError(f"{what} has {unknown[0]!r}, and the rows are {', '.join(rows)}")
        return dict(given)
    values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if len(values) != len(rows):
        raise ReportError(f"{what} needs a value for each of the {len(rows):,} rows, and has {len(values):,}")
    return dict(zip(rows, values, strict=True))
