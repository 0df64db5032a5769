"""Keeping packed weights side by side in huge pages.

Generating a token reads every weight once. In pages of 4 KB that misses the TLB on each page, and a layer's
weight is often too small for a huge page of its own.
"""

from __future__ import annotations

import math
import mmap
import sys
import weakref
from contextlib import suppress

import numpy as np
import torch

from opcost.compiler.layout import ceil_div
from opcost.compiler.locks import fork_safe_lock

SLAB_BYTES = 2**26  # Only the pages that are written take memory.
LEAST_BYTES = 2**16  # A smaller tensor isn't worth whole pages.
_IS_IN_SLAB = "_opcost_is_in_slab"


class _Slabs:
    """Hands out whole pages from large mappings. A mapping lives as long as a tensor in it."""

    def __init__(self) -> None:
        self._lock = fork_safe_lock()
        self._latest: weakref.ref[mmap.mmap] | None = None
        self._used = 0

    def take(self, size: int) -> torch.Tensor:
        """Return uninitialised bytes, whose pages go back to the system when they are freed."""
        length = ceil_div(size, mmap.PAGESIZE) * mmap.PAGESIZE
        with self._lock:
            slab = self._latest() if self._latest else None
            if slab is None or self._used + length > len(slab):
                slab = mmap.mmap(-1, max(length, SLAB_BYTES), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
                with suppress(OSError):  # This kernel has no huge pages.
                    slab.madvise(mmap.MADV_HUGEPAGE)
                self._latest, self._used = weakref.ref(slab), 0
            start, self._used = self._used, self._used + length
        array = np.frombuffer(slab, np.uint8, size, start)
        weakref.finalize(array, slab.madvise, mmap.MADV_DONTNEED, start, length).atexit = False
        return torch.from_numpy(array)


_SLABS = _Slabs()


def _gains(like: torch.Tensor, size: int) -> bool:
    return sys.platform == "linux" and like.is_cpu and size >= LEAST_BYTES


def empty_in_huge_pages(like: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Return `like.new_empty(shape)`, in huge pages where that gains."""
    if not _gains(like, size := math.prod(shape) * like.itemsize):
        return like.new_empty(shape)
    setattr(empty := _SLABS.take(size).view(like.dtype).view(shape), _IS_IN_SLAB, True)
    return empty


def in_huge_pages(packed: torch.Tensor) -> torch.Tensor:
    """Return a copy of a contiguous tensor in huge pages, or the tensor itself where that gains nothing."""
    if hasattr(packed, _IS_IN_SLAB) or not (_gains(packed, packed.nbytes) and packed.is_contiguous()):
        return packed
    return empty_in_huge_pages(packed, packed.shape).copy_(packed)
