"""DeepSpeed's functions for formatting numbers."""

from __future__ import annotations

_PREFIXES = {"T": 1e12, "G": 1e9, "M": 1e6, "K": 1e3, "": 1, "m": 1e-3, "u": 1e-6}


def number_to_string(num: float, units: str | None = None, precision: int = 2) -> str:
    """Format a number with a metric prefix, as in "4.09 G".

    Args:
        num: The number.
        units: The prefix to use, such as "G". With None, the largest that fits is chosen.
        precision: The most decimals to show.

    Returns:
        The number, a space and the prefix.
    """
    if units is None:
        units = next((prefix for prefix, size in _PREFIXES.items() if (num or 1) >= size), "u")
    return f"{round(num / _PREFIXES.get(units, 1), precision):g} {units}"


def macs_to_string(macs: float, units: str | None = None, precision: int = 2) -> str:
    """Format ``macs`` as in "4.09 GMACs". ``units`` and ``precision`` are as in `number_to_string`."""
    return f"{number_to_string(macs, units, precision)}MACs"


def flops_to_string(flops: float, units: str | None = None, precision: int = 2) -> str:
    """Format ``flops`` as in "4.09 GFLOPS". ``units`` and ``precision`` are as in `number_to_string`."""
    return f"{number_to_string(flops, units, precision)}FLOPS"


def bytes_to_string(b: float, units: str | None = None, precision: int = 2) -> str:
    """Format ``b`` bytes as in "4.09 GB". ``units`` and ``precision`` are as in `number_to_string`."""
    return f"{number_to_string(b, units, precision)}B"


def duration_to_string(duration: float, units: str | None = None, precision: int = 2) -> str:
    """Format ``duration`` seconds as in "4 ms". ``units`` and ``precision`` are as in `number_to_string`."""
    return f"{number_to_string(duration, units, precision)}s"


def params_to_string(params_num: float, units: str | None = None, precision: int = 2) -> str:
    """Format ``params_num`` parameters as in "4.09 B", where B is billions.

    ``units`` and ``precision`` are as in `number_to_string`, and ``units`` may also be "B".
    """
    text = number_to_string(params_num, "G" if units == "B" else units, precision)
    return text.replace("G", "B").strip()
