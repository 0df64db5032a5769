"""What `accelerate` did, and how that prints."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rich.text import Text

from opcost.reports import terminal, units
from opcost.reports.tables import Table


@dataclass(frozen=True)
class Swap:
    """One kernel that is now in the model. Its times are for all its calls on the example, measured alone."""

    modules: tuple[str, ...]
    """The name of the module that it stands in for, or those of neighbours in a Sequential."""
    kind: str
    calls: int
    seconds_before: float
    seconds_after: float
    trains: bool
    """Whether it also acts when a gradient is needed."""

    @property
    def module(self) -> str:
        """The first of its modules."""
        return self.modules[0]

    @property
    def speedup(self) -> float:
        return self.seconds_before / self.seconds_after


@dataclass(frozen=True)
class Left:
    """A module that stays as it was."""

    module: str
    kind: str
    reason: str


@dataclass(frozen=True, eq=False, repr=False)
class Acceleration:
    """The swaps that `accelerate` made in a model."""

    swaps: tuple[Swap, ...]
    left: tuple[Left, ...]
    seconds_before: float | None
    """The whole model's time. None if nothing was swapped, or if it takes over a second and so wasn't raced."""
    seconds_after: float | None
    backward: bool
    _undo: Callable[[], None]

    @property
    def speedup(self) -> float | None:
        """The whole model's gain, where it was measured."""
        return (
            self.seconds_before / self.seconds_after if self.seconds_before and self.seconds_after else None
        )

    def undo(self) -> None:
        """Take the swaps out of the model. Copies that were made of it keep theirs."""
        self._undo()

    def __repr__(self) -> str:
        return "\n".join(line.plain for line in lines(self, terminal.terminal_width()))


def lines(result: Acceleration, width: int) -> Iterator[Text]:
    """The gain, the swaps by kind, and the reasons for the rest."""
    yield from terminal.paragraph(_headline(result), width, style="bold")
    if result.swaps:
        yield Text()
        yield from terminal.table_lines(_swap_table(result), width)
    if result.left:
        yield Text("\nLeft as they were", "bold")
        for text in _reasons(result):
            yield from terminal.paragraph(units.printable(text), width, "- ")


def _headline(result: Acceleration) -> str:
    if not result.swaps:
        return "Swapped nothing"
    swapped = f"Swapped in {units.plural(len(result.swaps), 'kernel')}"
    passes = ", forward and backward" * result.backward
    if result.speedup is None:
        saved = sum(swap.seconds_before - swap.seconds_after for swap in result.swaps)
        return f"{swapped}: timed alone, they save {units.duration(saved)}{passes}"
    before, after = units.duration(result.seconds_before), units.duration(result.seconds_after)
    return f"{swapped}: the model went from {before} to {after} ({units.ratio(result.speedup)}){passes}"


def _swap_table(result: Acceleration) -> Table:
    groups: dict[str, list[Swap]] = defaultdict(list)
    for swap in result.swaps:
        groups[units.printable(swap.kind) + " *" * (not swap.trains)].append(swap)
    rows = []
    for kind, swaps in groups.items():
        before, after = sum(s.seconds_before for s in swaps), sum(s.seconds_after for s in swaps)
        cells = (
            kind,
            str(len(swaps)),
            units.duration(before),
            units.duration(after),
            units.ratio(before / after),
        )
        rows.append((before - after, cells))
    caption = "Each was timed alone, on the example's activations."
    if not all(swap.trains for swap in result.swaps):
        caption += " * Acts only when no gradient is needed."
    header = ("Module", "Swaps", "Before", "After", "Gain")
    return Table(header, tuple((0, cells) for _, cells in sorted(rows, reverse=True)), caption)


def _reasons(result: Acceleration) -> Iterator[str]:
    kinds: dict[str, Counter[str]] = defaultdict(Counter)
    for left in result.left:
        kinds[left.reason][left.kind] += 1
    # Modules that were never candidates come last.
    for reason in sorted(kinds, key=lambda reason: reason.startswith("it runs ")):
        names = (f"{kind} x{count}" if count > 1 else kind for kind, count in kinds[reason].items())
        yield f"{', '.join(names)}: {reason}"
