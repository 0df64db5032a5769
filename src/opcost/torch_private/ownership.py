"""Whether anybody else can reach a tensor's memory."""

from __future__ import annotations

import sys
from typing import Any

import torch

from opcost.torch_private.kernels import transforms_active

_C: Any = torch._C


def _references(box: list[Any]) -> int:
    return sys.getrefcount(box[0])


_ONLY_THE_BOX = _references([object()])  # The count differs between versions of Python.


def holds_alone(box: list[Any]) -> bool:
    """Whether a list's one item is a CPU tensor that may be overwritten, as nothing else leads to its values.

    A GPU's allocator reuses memory at no cost, and another stream may still be reading it.
    """
    if _references(box) != _ONLY_THE_BOX:
        return False
    tensor, plain = box[0], type(box[0]) is torch.Tensor
    if not plain or tensor.requires_grad or not tensor.is_cpu or transforms_active():
        return False
    if tensor._use_count() != 1 or not _C._has_storage(tensor):
        return False
    storage = tensor.untyped_storage()
    # The tensor and `storage` make two users. Memory from NumPy or a file can't be resized.
    return bool(
        _C._storage_Use_Count(storage._cdata) == 2 and storage.resizable() and not storage.is_shared()
    )
