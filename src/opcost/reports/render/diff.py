"""The difference between two reports, by module."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

from opcost.reports import units
from opcost.reports.render import summary
from opcost.reports.render.grid import Table
from opcost.reports.render.tree import module_depth
from opcost.reports.report import ReportData, Row

_SCREEN_ROWS = 32


@dataclass(frozen=True)
class Diff:
    """Two reports. The second is priced by the first one's convention, so that their FLOPs compare."""

    before: ReportData
    after: ReportData

    @property
    def _repriced(self) -> ReportData:
        return self.after.using(self.before.convention)

    def flops_rose_by_more_than(self, percent: float) -> bool:
        """Return whether FLOPs rose by more than ``percent``. A rise of exactly that much passes."""
        return 100 * (self._repriced.flops - self.before.flops) > Fraction(str(percent)) * self.before.flops

    @property
    def flops_change(self) -> str:
        """The change in FLOPs as a percentage, such as "+5.21%"."""
        return _change(self.before.flops, self._repriced.flops)

    def headline(self) -> list[tuple[str, str]]:
        """The totals, and whatever makes the two hard to compare."""
        before, after = self.before, self._repriced
        figures = [
            ("MACs", before.macs, after.macs, units.quantity),
            ("FLOPs", before.flops, after.flops, units.quantity),
            ("Bytes", before.bytes, after.bytes, units.size),
            ("Params", before.params, after.params, units.parameters),
            ("Memory", before.peak_bytes, after.peak_bytes, units.size),
            ("Time", before.seconds, after.seconds, units.duration),
        ]
        lines = [
            (label, f"{text(old)} -> {text(new)} ({_change(old, new)})")
            for label, old, new, text in figures
            if old is not None and new is not None
        ]
        lines.append(("Note", f"FLOPs follow the first report's convention, {before.convention}."))
        if (old := summary.setup_line(before)) != (new := summary.setup_line(after)):
            lines.append(("Note", f"The setups differ. First: {old}. Second: {new}."))
        for which, report in (("first", before), ("second", after)):
            if report.uncounted:
                lines.append(("Uncounted", f"The {which} report leaves out {', '.join(report.uncounted)}."))
        return [(label, units.printable(text)) for label, text in lines]

    def table(self, depth: int | None = None) -> Table:
        """The modules whose counts changed; with two profiles, their times too. Like changes share a row."""
        before, after = self.before.by_module(), self._repriced.by_module()
        timed = self.before.measurement is not None and self.after.measurement is not None
        groups: dict[object, list[str]] = defaultdict(list)
        for name in before | after:
            old, new = _counts(before.get(name)), _counts(after.get(name))
            if old != new or (timed and before[name].bytes):
                groups[_family(name), old, new].append(name)
        if depth is None:
            depth = _depth_for_a_screen(module_depth(names[0]) for names in groups.values())
        nothing = Row((), self.before.convention, 0)
        family_sizes = Counter(map(_family, before | after))
        rows = []
        for names in groups.values():
            first = names[0]
            if module_depth(first) > depth:
                continue
            olds = [before.get(name, nothing) for name in names]
            news = [after.get(name, nothing) for name in names]
            state = ""
            if first not in before:
                state = "added"
            elif first not in after:
                state = "removed"
            label = _label(names, is_whole_family=len(names) == family_sizes[_family(first)])
            rows.append((0, _cells(label, olds, news, state, timed)))
        hidden = len(groups) - len(rows)
        caption = f"{units.plural(hidden, 'deeper row')} left out; see --depth." if hidden else ""
        header = ("Module", "FLOPs", "Now", "Change", "Bytes", "Time" if timed else "Params")
        return Table(header, tuple(rows), caption if groups else "No module's counts changed.")


def _depth_for_a_screen(depths: Iterable[int]) -> int:
    """Return the greatest depth at which rows of these depths fit a screen."""
    levels = sorted(depths)
    if len(levels) > _SCREEN_ROWS:
        return max(levels[_SCREEN_ROWS] - 1, 1)
    return max(levels, default=0)


def _cells(label: str, olds: list[Row], news: list[Row], state: str, timed: bool) -> tuple[str, ...]:
    def totals(figure: str) -> list[float]:
        return [sum(getattr(row, figure) or 0 for row in rows) for rows in (olds, news)]

    changes = (
        state or _change(*totals(figure)) for figure in ("flops", "bytes", "seconds" if timed else "params")
    )
    return (units.printable(label), *map(units.quantity, totals("flops")), *changes)


def _family(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def _label(names: list[str], is_whole_family: bool) -> str:
    """["h.0.mlp", "h.1.mlp"] as "h.*.mlp x2", or as "h.0-1.mlp x2" if there are others like them."""
    if len(names) == 1:
        return names[0] or "(model)"

    def part(texts: tuple[str, ...]) -> str:
        if len(set(texts)) == 1:
            return texts[0]
        return "*" if is_whole_family else _ranges(sorted(set(map(int, texts))))

    pieces = zip(*(re.split(r"(\d+)", name) for name in names), strict=True)
    return f"{''.join(map(part, pieces))} x{len(names)}"


def _ranges(numbers: list[int]) -> str:
    """Write numbers as ranges: [1, 2, 3, 7] as "1-3,7"."""
    firsts = [n for n in numbers if n - 1 not in numbers]
    lasts = [n for n in numbers if n + 1 not in numbers]
    return ",".join(f"{a}" if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))


def _counts(row: Row | None) -> tuple[int, ...] | None:
    return None if row is None else (row.macs, row.flops, row.bytes, row.params)


def _change(old: float, new: float) -> str:
    if old == new:
        return "same"
    if not old:
        return "from 0"
    change = 100 * (new - old) / old
    if abs(change) < 0.01:
        return f"{change:+.1g}%"
    sign = "+" if change > 0 else ""
    return f"{sign}{units.digits(change)}%"
