"""The shapes in a batch, which tell one kind of step from another."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

import numpy as np
from torch import Tensor, nn

from opcost.runtime.state_finder import ATOMS

_DEEPEST = 8  # An object may refer to itself.


def shapes_in(value: object, depth: int = 0) -> Hashable:
    """The shapes and dtypes of the arrays in containers and objects. Any other value is None."""
    if isinstance(value, Tensor):
        if value.is_nested:
            return tuple(part.shape for part in value.unbind()), value.dtype
        return value.shape, value.dtype, value.requires_grad
    if type(value) in ATOMS or depth > _DEEPEST or isinstance(value, nn.Module | type):
        return None
    if isinstance(value, list | tuple):
        return tuple([shapes_in(item, depth + 1) for item in value])
    if isinstance(value, Mapping):
        return tuple([(key, shapes_in(item, depth + 1)) for key, item in value.items()])
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype
    slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    return shapes_in({**slots, **getattr(value, "__dict__", {})}, depth + 1)
