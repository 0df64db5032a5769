"""Replacing an attribute of another library's class or module for the length of a ``with`` block."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

_INHERITED = object()


@contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    """Set ``owner.name`` to ``value`` inside the block, for every thread, and restore it afterwards.

    Raises AttributeError if there is no such attribute, so that a rename in the library doesn't go unnoticed.
    """
    getattr(owner, name)
    original = vars(owner).get(name, _INHERITED)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if original is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
