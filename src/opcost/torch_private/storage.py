"""Telling whether a storage is still in use, so that a buffer pool can reuse it."""

from __future__ import annotations

import sys
import weakref

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

trackers: weakref.WeakSet[object] = weakref.WeakSet()
"""Our own memory trackers. While one exists, a storage must be freed with its tensors and not pooled."""


def is_tracked() -> bool:
    """Return whether anything may be tracking when storages are freed: one of `trackers`, or a mode."""
    return bool(trackers) or is_in_torch_dispatch_mode()


class PooledStorage:
    """A CPU storage that a pool keeps after its tensors are gone, to hold later tensors."""

    __slots__ = ("_references", "address", "size", "storage")

    def __init__(self, size: int) -> None:
        self.storage = torch.UntypedStorage(size, device="cpu")
        self.size, self.address = size, self.storage.data_ptr()
        self._references = sys.getrefcount(self.storage)

    def is_free(self) -> bool:
        """Return whether the storage can be reused: nothing refers to it, and it wasn't resized or shared."""
        return (
            torch._C._storage_Use_Count(self.storage._cdata) == 1
            and sys.getrefcount(self.storage) == self._references
            and self.storage.resizable()
            and self.storage.data_ptr() == self.address
            and self.storage.nbytes() == self.size
        )
