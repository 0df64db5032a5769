"""A table as cells of text, which each renderer lays out in its own way."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    """Rows of text. The first column is a name, indented by its depth; the rest are figures."""

    header: tuple[str, ...]
    rows: tuple[tuple[int, tuple[str, ...]], ...]
    caption: str = ""
    optional: int = 0  # How many of the last columns may be dropped where there is no room.
