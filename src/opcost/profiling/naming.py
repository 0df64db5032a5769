"""Choosing a name that isn't taken, for a module in a report or a variable in a snippet."""

from __future__ import annotations

from collections.abc import Container


def unused_name(wanted: str, taken: Container[str], separator: str = "") -> str:
    """Return ``wanted``, with the lowest number from 2 up after it if that is needed to make it new."""
    name, number = wanted, 1
    while name in taken:
        number += 1
        name = f"{wanted}{separator}{number}"
    return name
