"""Summarising other libraries' errors in one line for the user."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

_LONGEST_CAUSE = 240
LESS_MEMORY = "use a smaller input, or `opcost count --device meta`, which allocates nothing"


def lacks_memory(error: Exception) -> bool:
    """Return whether an error is a failed allocation. On a CPU, torch raises a plain RuntimeError."""
    return isinstance(error, MemoryError) or bool(re.search("allocate memory|out of memory", str(error)))


def cause(error: Exception) -> str:
    """Summarise an exception as its type and the start of its message, on one line."""
    text = " ".join(str(error).strip().split("\n\n")[0].split()).rstrip(".")
    if len(text) > _LONGEST_CAUSE:
        text = f"{text[:_LONGEST_CAUSE]}..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def suggest(name: str, known: Iterable[str], otherwise: str) -> str:
    """Suggest the ``known`` names that are close to a mistyped one, or return ``otherwise``."""
    close = get_close_matches(name, list(known), n=3)
    return f"did you mean {' or '.join(close)}?" if close else otherwise
