"""Decoding the enums and operator names in a .pt2 archive."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def decode_enum(kind: str, number: int) -> Any:
    """Return the dtype, layout or memory format that an archive stores as a number."""
    from torch._export.serde import serialize  # Takes a second, which only .pt2 files should pay.

    tables: dict[str, dict[Any, Any]] = {
        "as_scalar_type": serialize._SERIALIZE_TO_TORCH_DTYPE,
        "as_layout": serialize._SERIALIZE_TO_TORCH_LAYOUT,
        "as_memory_format": serialize._SERIALIZE_TO_TORCH_MEMORY_FORMAT,
    }
    return tables[kind][number]


def registered_operator(namespace: str, name: str, overload: str) -> Callable[..., Any] | None:
    """Look up a dispatcher operator. Anything else, such as TorchScript's ``aten.save``, gives None."""
    qualified = f"{namespace}::{name}" if overload == "default" else f"{namespace}::{name}.{overload}"
    if not torch._C._dispatch_has_kernel(qualified):
        return None
    operator: Callable[..., Any] = getattr(getattr(getattr(torch.ops, namespace), name), overload)
    return operator
