"""Numbers as text, with three significant digits, and users' names made safe to print. All in ASCII."""

from __future__ import annotations


def _scaled(value: float, units: tuple[str, ...], whole: bool = True) -> str:
    """Format a number in the largest of ``units`` that fits. With ``whole``, the first has no decimals."""
    size, step = abs(value), 0
    while size >= 999.5 and step < len(units) - 1:
        size, step = size / 1000, step + 1
    sign = "-" if value < 0 else ""
    number = f"{size:.0f}" if whole and step == 0 else digits(size)
    return f"{sign}{number} {units[step]}".rstrip()


def digits(value: float) -> str:
    """Format a number with three significant digits, and at most two decimals."""
    if abs(value) >= 99.95:
        return f"{value:.0f}"
    return f"{value:.1f}" if abs(value) >= 9.995 else f"{value:.2f}"


def quantity(value: float) -> str:
    """Format a count: 4089184256 as "4.09 G"."""
    return _scaled(value, ("", "k", "M", "G", "T", "P", "E"))


def parameters(value: float) -> str:
    """A number of parameters, as models are named: 8030261248 as "8.03 B"."""
    return _scaled(value, ("", "k", "M", "B", "T"))


def rate(value: float) -> str:
    """Format a rate a second, keeping the fraction of a small one."""
    return quantity(value) if value >= 100 else f"{value:.3g}"


def whole_or_digits(value: float) -> str:
    """Format a number in full if it is large, and otherwise with three significant digits."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def size(value: float) -> str:
    """Format a number of bytes, in powers of 1000."""
    return _scaled(value, ("B", "kB", "MB", "GB", "TB", "PB", "EB"))


def duration(seconds: float | None) -> str:
    """Format a time: 0.00123 as "1.23 ms"."""
    if seconds is None:
        return ""
    return _scaled(seconds * 1e6, ("us", "ms", "s"), whole=False) if abs(seconds) >= 5e-9 else "0"


def percent(part: float | None, whole: float | None) -> str:
    """Format a share as a percentage, with a decimal only if it is small."""
    if part is None or not whole:
        return ""
    share = 100 * part / whole
    if 0 < share < 0.05:
        return "<0.1%"
    return f"{share:.0f}%" if abs(share) >= 9.95 or not share else f"{share:.1f}%"


def giga_rate(amount: float, seconds: float | None) -> str:
    """Format a rate in billions a second, or as nothing if it is unknown."""
    return digits(amount / seconds / 1e9) if amount and seconds else ""


def ratio(value: float | None) -> str:
    """Format a speedup: 2.345 as "2.35x"."""
    return f"{digits(value)}x" if value else ""


def plural(number: int, noun: str) -> str:
    """A number with its noun, such as "3 calls"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """Text with its control characters spelt out, so that it can't steer a terminal or break a table."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def some(items: tuple[str, ...], limit: int) -> str:
    """A list in words, cut short after about ``limit`` items."""
    rest = len(items) - limit
    if rest <= 1:
        return ", ".join(items)
    return f"{', '.join(items[:limit])} and {rest} more"
