"""What `accelerate` returns. A report can hold the same record, so that and its wording live with reports."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from opcost.reports import terminal
from opcost.reports.swaps import Swaps


@dataclass(frozen=True, eq=False, repr=False)
class Acceleration(Swaps):
    """The swaps that `accelerate` made in a model."""

    _undo: Callable[[], None] = field(kw_only=True)

    def undo(self) -> None:
        """Take the swaps out of the model. Copies that were made of it keep theirs."""
        self._undo()

    def __repr__(self) -> str:
        return "\n".join(line.plain for line in terminal.swap_lines(self, terminal.terminal_width()))
