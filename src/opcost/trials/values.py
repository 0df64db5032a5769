"""Taking a call's result apart into named values, and copying those so that they can be compared."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from opcost.lowering.values import dtype_name
from opcost.runtime.object_state import attributes_of
from opcost.runtime.state_finder import is_foreign
from opcost.runtime.tensors import has_values

Value = Tensor | str
"""A dense copy of a tensor, an array or some numbers, or else a description such as "None"."""

_NUMBERS = frozenset({bool, int, float, complex})
# `parts_of` leaves a list whole only if it holds numbers.
_DATA = (Tensor, np.ndarray, list, tuple, deque)
_LONGEST = 1000  # A longer container in an object is data, such as a vocabulary.
_DEEPEST = 4  # Objects within objects, such as a cache and its layers.


def parts_of(
    value: object, path: str, longest: float = math.inf, outer: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Yield what nested containers of up to ``longest`` items hold, with paths such as ``output['logits']``.

    A list of numbers stays whole. Any other list also yields its length.
    """
    if id(value) in outer or (isinstance(value, dict | list | tuple | deque) and len(value) > longest):
        return
    parts: Iterable[tuple[str, Any]]
    if isinstance(value, Mapping):
        parts = ((f"[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple | deque) and not (value and _NUMBERS.issuperset(map(type, value))):
        yield path, f"{len(value)} items"
        parts = ((f"[{index}]", item) for index, item in enumerate(value))
    elif is_dataclass(value) and not isinstance(value, type | nn.Module):
        parts = ((f".{field.name}", getattr(value, field.name, None)) for field in fields(value))
    else:
        yield path, value
        return
    for step, item in parts:
        yield from parts_of(item, path + step, longest, (*outer, id(value)))


def held_data(value: object, path: str, depth: int = _DEEPEST) -> Iterator[tuple[str, Any]]:
    """Yield the tensors, arrays and lists of numbers in nested containers and in objects' attributes."""
    for name, part in parts_of(value, path, _LONGEST):
        if isinstance(part, _DATA):
            yield name, part
        elif depth and not (is_foreign(part) or isinstance(part, nn.Module | type)):
            for attribute, item in attributes_of(part).items():
                yield from held_data(item, f"{name}.{attribute}", depth - 1)


def held_tensors(value: object, path: str, depth: int = _DEEPEST) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors in nested containers, and in the attributes of objects such as a key-value cache."""
    return ((name, part) for name, part in held_data(value, path, depth) if isinstance(part, Tensor))


def is_object(part: object) -> bool:
    """Return whether `copy_of` gives only the class of one of `parts_of`'s parts."""
    is_plain = part is None or isinstance(part, (*_DATA, np.generic, set, frozenset, str, bytes, Enum))
    return not (is_plain or type(part) in _NUMBERS)


def copy_of(part: object) -> Value:
    """Return a `Value` that later runs can't change."""
    if isinstance(part, Tensor):
        return _copy_of_tensor(part)
    if isinstance(part, np.ndarray | np.generic | list | tuple | deque) or type(part) in _NUMBERS:
        array = np.array(part, order="C")
        with suppress(TypeError, ValueError):  # torch has no dtype for it.
            return torch.from_numpy(array)
        return repr(array.tolist())
    if isinstance(part, set | frozenset):
        return repr(sorted(map(repr, part)))
    return str(part) if isinstance(part, str | bytes | Enum | None) else f"a {type(part).__name__}"


def form_of(value: Value) -> str:
    """Describe all that two values must have in common before their elements can be compared."""
    if isinstance(value, str):
        return value
    form = f"{dtype_name(value.dtype)}{list(value.shape)}"
    return f"{form} with a gradient" if value.requires_grad else form


def _copy_of_tensor(tensor: Tensor) -> Value:
    if not has_values(tensor):
        return form_of(tensor)
    data = tensor.detach()
    if data.is_nested:
        data = torch.cat([part.flatten() for part in data.unbind()])
    data = data.dequantize() if data.is_quantized else data.to_dense()
    return data.as_subclass(Tensor).clone().requires_grad_(tensor.requires_grad)
