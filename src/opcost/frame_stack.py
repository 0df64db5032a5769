"""Room on Python's stack of frames, for code that calls deeply and often.

CPython keeps frames in chunks of 16 kB. It maps a chunk when a call crosses the end of the last one, and
unmaps it on the return. A trace crosses such an end many thousand times, and each costs a page fault.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

_SLOTS = 2**16  # A chunk's size is a power of two, so a frame just over 512 kB leaves as much again free.

T = TypeVar("T")


def with_room(function: Callable[..., T], *args: Any) -> T:
    """Call a function from a frame so large that its chunk has room for all the callees too."""
    return function(*args)


with_room.__code__ = with_room.__code__.replace(co_stacksize=_SLOTS)
