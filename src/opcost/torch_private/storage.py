"""Whether anything still uses a storage."""

from __future__ import annotations

import sys
import weakref

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

followers: weakref.WeakSet[object] = weakref.WeakSet()
"""Those of our own observers that need each storage to die with its tensors."""


def watched() -> bool:
    """Whether anything may be following the lives of storages, as others' dispatch modes do too."""
    return bool(followers) or is_in_torch_dispatch_mode()


class KeptStorage:
    """A new storage that outlives its tensors, so that others can follow them in it."""

    __slots__ = ("_references", "address", "size", "storage")

    def __init__(self, size: int) -> None:
        self.storage = torch.UntypedStorage(size, device="cpu")
        self.size, self.address = size, self.storage.data_ptr()
        self._references = sys.getrefcount(self.storage)

    def vacant(self) -> bool:
        """No tensor and no variable refers to it, and it was neither resized nor shared with anything."""
        return (
            torch._C._storage_Use_Count(self.storage._cdata) == 1
            and sys.getrefcount(self.storage) == self._references
            and self.storage.resizable()
            and self.storage.data_ptr() == self.address
            and self.storage.nbytes() == self.size
        )
