"""The columns of a table of several reports, and the user's choice among them, with their units."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from numbers import Integral
from operator import attrgetter
from typing import Any, NamedTuple

from opcost.errors import ReportError
from opcost.reports import units
from opcost.reports.interface import Report

_MOST_OF = 0.9  # Trainable and active parameters get a column if some row has fewer than this share.
_MOST_DECIMALS = 6
_COUNTS = {"1": 1.0, "k": 1e3, "M": 1e6, "G": 1e9, "B": 1e9, "T": 1e12, "P": 1e15, "E": 1e18}
_SIZES = {
    "B": 1.0,
    "kB": 1e3,
    "MB": 1e6,
    "GB": 1e9,
    "TB": 1e12,
    "KiB": 2.0**10,
    "MiB": 2.0**20,
    "GiB": 2.0**30,
}
_TIMES = {"us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0}


class Kind(NamedTuple):
    """What a column is called, how it prints a value by default, and the units that it can be fixed in."""

    title: str
    text: Callable[[Any], str]
    scales: Mapping[str, float] = {}


KINDS = {
    "input": Kind("Input", units.printable),
    "dtype": Kind("Dtype", units.printable),
    "params": Kind("Params", units.parameters, _COUNTS),
    "trainable": Kind("Trainable", units.parameters, _COUNTS),
    "active": Kind("Active", units.parameters, _COUNTS),
    "macs": Kind("MACs", units.quantity, _COUNTS),
    "flops": Kind("FLOPs", units.quantity, _COUNTS),
    "bytes": Kind("Bytes", units.size, _SIZES),
    "memory": Kind("Memory", units.size, _SIZES),
    "cache": Kind("Cache", units.size, _SIZES),
    "sent": Kind("Sent", units.size, _SIZES),
    "time": Kind("Time", units.duration, _TIMES),
    "spread": Kind("Spread", units.duration, _TIMES),
    "accelerated": Kind("Accelerated", units.duration, _TIMES),
    # The rest are for a device.
    "least-time": Kind("Least time", units.duration, _TIMES),
    "eager-time": Kind("This code", units.duration, _TIMES),
    "tokens/s": Kind("Most tokens/s", units.rate, _COUNTS),
    "samples/s": Kind("Most samples/s", units.rate, _COUNTS),
    "needs": Kind("Needs", units.size, _SIZES),
    "fits": Kind("Fits", lambda fits: "yes" if fits else "no"),
    "context": Kind("Longest context", "{:,}".format, _COUNTS),
    "days": Kind("Days", units.whole_or_digits, _COUNTS),
    "gpu-hours": Kind("GPU-hours", units.whole_or_digits, _COUNTS),
}
_SYNONYMS = {"latency": "time", "seconds": "time", "parameters": "params"}


@dataclass(frozen=True)
class Figure:
    """One column."""

    title: str
    key: str  # Its name in CSV and JSON.
    values: Mapping[str, Any]  # By the row's name.
    text: Callable[[Any], str]
    name: str = ""  # What the user chooses it by.
    is_default: bool = True  # Whether it is shown when the user chooses none.
    scale: float = 1.0  # The unit that its title names.
    typed: Mapping[str, str] = field(default_factory=dict)  # The cells that the user wrote as text.

    def cell(self, row: str) -> str:
        value = self.values.get(row)
        if value is None:
            return "-"
        return self.typed.get(row) or self.text(value)


def figure(name: str, key: str, values: Mapping[str, Any], is_default: bool = True) -> Figure:
    """Return a column of one of the `KINDS`."""
    return Figure(KINDS[name].title, key, values, KINDS[name].text, name, is_default)


def of_reports(reports: Mapping[str, Report]) -> list[Figure]:
    """Return the columns that these reports have. By default, only those that say something are shown."""

    def read(value_of: Callable[[Report], Any]) -> dict[str, Any]:
        return {name: value_of(report) for name, report in reports.items()}

    def counted(name: str, attribute: str, is_default: bool = True) -> Figure:
        return figure(name, attribute, read(attrgetter(attribute)), is_default)

    inputs = read(lambda report: " ".join(report.setup.inputs))
    dtypes = read(lambda report: report.setup.dtype or None)
    params = counted("params", "params")
    columns = [
        replace(figure("input", "input", inputs), text=_shapes),
        figure("dtype", "dtype", dtypes, is_default=len({*dtypes.values()} - {None}) > 1),
        params,
    ]
    for name in ("trainable", "active"):
        part = counted(name, f"{name}_params")
        differs = any(n and n < _MOST_OF * params.values[row] for row, n in part.values.items())
        columns.append(replace(part, is_default=differs))
    columns += [counted(name, name) for name in ("macs", "flops", "bytes")]
    caches = read(lambda report: report.cache.bytes if report.cache else None)
    accelerated = read(lambda report: report.accelerated.seconds_after if report.accelerated else None)
    optional = [
        counted("memory", "peak_bytes"),
        figure("cache", "cache_bytes", caches, is_default=False),
        counted("sent", "sent_bytes", is_default=any(report.sent_bytes for report in reports.values())),
        counted("time", "seconds"),
        figure("spread", "spread_seconds", read(_spread)),
        figure("accelerated", "accelerated_seconds", accelerated),
    ]
    return columns + [column for column in optional if {*column.values.values()} != {None}]


def _spread(report: Report) -> float | None:
    timed = report.measurement
    return timed.spread_seconds if timed and timed.repeats > 1 else None


def _shapes(inputs: str) -> str:
    """Return the distinct shapes among some inputs, without names and dtypes."""
    shapes = list(dict.fromkeys(text.rpartition("=")[2].partition(":")[0] for text in inputs.split()))
    if len(shapes) > 2:
        shapes[2:] = ["..."]
    return units.printable(", ".join(shapes))


def added(title: str, values: Mapping[str, Any]) -> Figure:
    """Return a column of the user's own. Typed cells stay as they are, and numbers share their decimals."""
    given = {row: value for row, value in values.items() if not _is_missing(value)}
    numbers = {row: number for row, value in given.items() if (number := _number(value)) is not None}
    if len(numbers) < len(given):
        texts = {row: str(value).strip() for row, value in given.items()}
        return Figure(units.printable(title), title, texts, units.printable, title)
    decimals = max(map(_decimals, numbers.values()), default=0)
    typed = {row: value.strip() for row, value in given.items() if isinstance(value, str)}
    return Figure(units.printable(title), title, numbers, f"{{:.{decimals}f}}".format, title, typed=typed)


def _is_missing(value: object) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "-")
    return value is None or (isinstance(value, float) and math.isnan(value))


def _number(value: Any) -> float | None:
    with suppress(ValueError, TypeError, OverflowError):
        if math.isfinite(number := float(value)):
            is_whole = isinstance(value, Integral) or (isinstance(value, str) and value.strip().isdecimal())
            return int(value) if is_whole else number
    return None


def _decimals(number: float) -> int:
    """Return how many decimals a number has, when it is rounded to six digits."""
    return max(-int(Decimal(f"{number:.6g}").as_tuple().exponent), 0)


def parse_choice(text: str, own_titles: Iterable[str]) -> tuple[str, str]:
    """Parse ``macs:G`` into a column's name and its unit, which is empty if none is given."""
    titles = {title.casefold(): title for title in own_titles}
    if text.strip().casefold() in titles:
        return titles[text.strip().casefold()], ""
    name, _, unit = (part.strip() for part in text.partition(":"))
    name = name.lower().replace("_", "-").replace(" ", "-")
    name = _SYNONYMS.get(name, name)
    if name not in KINDS:
        raise ReportError(f"there is no column {text!r}; use {', '.join([*KINDS, *titles.values()])}")
    scales = {known.lower(): known for known in KINDS[name].scales}
    if unit and unit.lower() not in scales:
        fix = f"use {', '.join(scales.values())}" if scales else "it has no units"
        raise ReportError(f"the column {name} can't be in {unit!r}; {fix}")
    return name, scales.get(unit.lower(), "")


def chosen(figures: Sequence[Figure], choices: Sequence[tuple[str, str]]) -> list[Figure]:
    """Return the columns that ``choices`` name, in their order and units."""
    columns = []
    for name, unit in choices:
        found = [column for column in figures if column.name == name]
        if not found:
            there = ", ".join(dict.fromkeys(column.name for column in figures))
            raise ReportError(
                f"these reports have no {name}, which takes a profile or --on; they have {there}"
            )
        columns += [_in_unit(column, unit) if unit else column for column in found]
    return columns


def _in_unit(column: Figure, unit: str) -> Figure:
    """Put a unit in a column's title. All its cells get the decimals that give the least one three digits."""
    scale = KINDS[column.name].scales[unit]
    least = min((value / scale for value in column.values.values() if value), default=1.0)
    decimals = min(max(2 - math.floor(math.log10(least)), 0), _MOST_DECIMALS)
    if scale == 1 and all(isinstance(value, int | None) for value in column.values.values()):
        decimals = 0
    title = column.title if unit == "1" else f"{column.title} ({unit})"
    return replace(column, title=title, scale=scale, text=lambda value: f"{value / scale:,.{decimals}f}")
