"""Reading a device's figures, which are plain numbers or text with units, such as "768 GB/s"."""

from __future__ import annotations

import re
import reprlib
from numbers import Real
from typing import NamedTuple

from opcost.errors import ReportError

_PREFIXES = " kmgtpe"
_AMOUNT = re.compile(
    r"((?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d*)?(?:[eE][+-]?\d+)?)\s*(?:([kKmMgGtTpPE])(i)?)?(.*)"
)
_MOST = 1e100


class Unit(NamedTuple):
    """What a figure measures."""

    words: str
    symbols: str  # A pattern for what may follow the prefix.
    example: str
    least: float = 1e6  # A lesser number with no units was meant in larger ones.


# A lower-case b is a bit, unless the whole text is in lower case.
BYTES = Unit("bytes", "B|[Bb]ytes", '48e9 or "48 GiB"')
# A program may work out a small memory. In a file, such a number is more likely to be in MiB.
COMPUTED_BYTES = BYTES._replace(least=1024)
BYTES_A_SECOND = Unit("bytes a second", "(B|[Bb]ytes)(/s|/sec|ps)", '768e9 or "768 GB/s"')
FLOPS = Unit("FLOP/s", "(?i:(fl)?ops?(/s)?)", '155e12 or "155 TFLOP/s"')


def amount(value: object, name: str, unit: Unit) -> float:
    """Return the figure called ``name`` as a plain number, or raise `ReportError`."""
    number, least = value, unit.least
    if isinstance(value, str):
        text = value.strip()
        number = _parse(re.sub(r"\s*/\s*", "/", text), unit)
        if not text[-1:].isdigit():  # With its units, even a small figure is meant.
            least = 1
    if isinstance(number, Real) and not isinstance(number, bool) and least <= number < _MOST:  # type: ignore[operator]
        return float(number)
    is_huge = isinstance(value, int) and abs(value) >= _MOST
    shown = "a number of that size" if is_huge else reprlib.repr(value)
    raise ReportError(f"{name} must be in {unit.words} or give its units, as in {unit.example}; not {shown}")


def _parse(text: str, unit: Unit) -> float | None:
    match = _AMOUNT.fullmatch(text)
    if match is None:
        return None
    digits, prefix, binary, symbol = match.groups()
    if symbol and not re.fullmatch(unit.symbols, symbol, re.IGNORECASE if text.islower() else 0):
        return None
    scale: int = (1024 if binary else 1000) ** _PREFIXES.index((prefix or " ").lower())
    return float(digits.replace(",", "")) * scale
