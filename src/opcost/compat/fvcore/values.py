"""Imitations of TorchScript's values, which fvcore's handles expect."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_LIBRARIES = ("torch", "opcost", "contextlib")


@dataclass(frozen=True)
class TracedValue:
    """An operator's argument or result, with the methods of a TorchScript value, its type and its node."""

    value: Any
    position: int

    def isCompleteTensor(self) -> bool:
        return isinstance(self.value, Tensor)

    def type(self) -> TracedValue:
        return self

    def sizes(self) -> list[int]:
        return list(self.value.shape)

    def dim(self) -> int:
        return len(self.value.shape)

    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.value.dtype
        return dtype

    def toIValue(self) -> Any:
        return None if isinstance(self.value, Tensor) else self.value

    def node(self) -> TracedValue:
        return self

    def inputs(self) -> list[TracedValue]:
        """Return the items of a list, such as einsum's operands."""
        return traced_values(self.value if isinstance(self.value, list | tuple) else ())

    def debugName(self) -> str:
        """Return the name of the model's nearest variable that holds the tensor, or else its position."""
        frame = inspect.currentframe() if isinstance(self.value, Tensor) else None
        while frame is not None and not _in_library(frame.f_globals, "opcost.counting", "opcost.runtime"):
            frame = frame.f_back  # Skip the handle's own frames.
        while frame is not None:
            if not _in_library(frame.f_globals, *_LIBRARIES):
                for name, held in frame.f_locals.items():
                    if held is self.value:
                        return name
            frame = frame.f_back
        return str(self.position)


def traced_values(items: Iterable[Any]) -> list[TracedValue]:
    """Wrap an operator's arguments or results for a handle."""
    return [TracedValue(item, position) for position, item in enumerate(items)]


def _in_library(module: dict[str, Any], *packages: str) -> bool:
    return f"{module.get('__name__')}.".startswith(tuple(f"{package}." for package in packages))
