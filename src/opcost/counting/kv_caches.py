"""Recognising a key-value cache, by the names that libraries give to its class, argument or buffers."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from opcost.torch_private.module_state import own_buffers

_ARGUMENT = re.compile(r"past|past_key_values?|presents?|cache_params|(\w+_)?caches?", re.IGNORECASE)
_ATTRIBUTE = re.compile(r"_?((k|v|kv|key|value)s?_?cache|cached?_?(k|v|kv|key|value)s?)", re.IGNORECASE)
_MAX_DEPTH = 10


def cached_tensors(value: object, is_inside: bool = False, depth: int = _MAX_DEPTH) -> Iterator[Tensor]:
    """Yield the tensors of the key-value caches in ``value``, which ``is_inside`` one or may hold some."""
    if isinstance(value, Tensor):
        if is_inside:
            yield value
    elif depth and isinstance(value, Mapping):
        for key, item in value.items():
            yield from cached_tensors(item, is_inside or bool(_ARGUMENT.fullmatch(str(key))), depth - 1)
    elif depth and isinstance(value, list | tuple):
        for item in value:
            yield from cached_tensors(item, is_inside, depth - 1)
    elif depth and (is_inside or "Cache" in type(value).__name__) and not isinstance(value, nn.Module | type):
        yield from cached_tensors(getattr(value, "__dict__", None), True, depth - 1)


def cache_buffers(module: nn.Module) -> Iterator[Tensor]:
    """Yield the tensors of the key-value caches that a module holds as buffers or plain attributes."""
    for name, value in (*vars(module).items(), *own_buffers(module)):
        if "ache" in name and _ATTRIBUTE.fullmatch(name):
            yield from cached_tensors(value, True)
