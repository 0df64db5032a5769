"""Parsing and checking ``--set key=value``, which changes a config or passes a constructor's argument."""

from __future__ import annotations

import ast
import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from opcost.errors import OpcostError
from opcost.loaders.failures import suggest

_MOST_NAMES = 12
_WORDS = {"true": True, "false": False, "none": None, "null": None}


class UnknownSetting(OpcostError):
    """``--set`` names a key that the model doesn't have."""


def parse_settings(given: Mapping[str, Any] | Iterable[str] | str) -> dict[str, Any]:
    """Parse texts such as ``text_config.num_hidden_layers=2`` into values by key."""
    if isinstance(given, Mapping):
        return dict(given)
    texts = [given] if isinstance(given, str) else given
    settings = {}
    for text in texts:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not (key and equals and value):
            raise OpcostError(f"can't read --set {text!r}; write key=value, such as num_hidden_layers=2")
        settings[key] = _value(value)
    return settings


def _value(text: str) -> Any:
    """Parse a value as JSON or a Python literal, or else return the text itself."""
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return read(text)
    return _WORDS.get(text.lower(), text)


def unknown_key(key: str, owner: str, known: Iterable[str]) -> UnknownSetting:
    """Return the error for a setting that ``owner`` doesn't have, with suggestions from ``known``."""
    names = sorted(name for name in known if not name.startswith("_"))
    listed = f"it has {', '.join(names[:_MOST_NAMES]) or 'none'}"
    if len(names) > _MOST_NAMES:
        listed += " and more"
    return UnknownSetting(f"--set: {owner} has no setting {key!r}; {suggest(key, names, listed)}")


def check_type(key: str, old: object, new: object) -> None:
    """Reject text given for a number or a flag, which a model would take as true or fail on much later."""
    if isinstance(old, int | float) and isinstance(new, str):
        raise OpcostError(f"--set {key} takes a value like {json.dumps(old)}, not {new!r}")


def keywords_of(*functions: Callable[..., Any]) -> set[str]:
    """Return the named parameters of some functions or classes, including those of base classes."""
    names: set[str] = set()
    for function in functions:
        parts = function.__mro__[:-1] if isinstance(function, type) else [function]
        for part in parts:
            with suppress(ValueError):
                parameters = inspect.signature(part).parameters.values()
                names.update(
                    p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
                )
    return names
