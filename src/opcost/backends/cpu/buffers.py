"""This module allocates kernels' outputs.

For a large output, page faults can cost more than the arithmetic. So a pool keeps the latest large buffers,
and a new output reuses one that no tensor refers to any more.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from opcost.compiler.layout import ceil_div
from opcost.errors import OpcostError
from opcost.torch_private.kernels import empty_cpu
from opcost.torch_private.storage import PooledStorage, is_tracked

Allocate = Callable[[], torch.Tensor]
CPU = torch.device("cpu")
HUGE_PAGE = 2**21
MOST_BUFFERS = 16
DEFAULT_POOL_MB = 256

_madvise = None
if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def pool_limit() -> int:
    """Return how many bytes the pool may keep, which `OPCOST_POOL_MB` sets."""
    text = os.environ.get("OPCOST_POOL_MB") or str(DEFAULT_POOL_MB)
    if not text.strip().isdecimal():
        raise OpcostError(f"OPCOST_POOL_MB is {text!r}: give a whole number of megabytes, or 0 for no pool")
    return int(text) * 2**20


def fresh_storage(size: int) -> PooledStorage:
    """Allocate a new buffer of `size` bytes, on huge pages if the system gives them."""
    buffer = PooledStorage(size)
    _ask_for_huge_pages(buffer.address, size)
    return buffer


def _ask_for_huge_pages(address: int, size: int) -> None:
    start = ceil_div(address, HUGE_PAGE) * HUGE_PAGE
    if _madvise and (length := (address + size - start) // HUGE_PAGE * HUGE_PAGE) > 0:
        _madvise(start, length, mmap.MADV_HUGEPAGE)


class BufferPool:
    """The pool holds the buffers of the latest large outputs, in use or not, the newest first."""

    def __init__(self) -> None:
        self.buffers: list[PooledStorage] = []
        self._lock = threading.Lock()

    def storage(self, size: int) -> torch.UntypedStorage:
        """Return an unused buffer of exactly `size` bytes. A new one evicts the oldest, if it needs room."""
        # Never wait: a forked process may have inherited the lock from a thread that it lacks.
        if is_tracked() or not self._lock.acquire(blocking=False):
            return fresh_storage(size).storage
        try:
            buffers = self.buffers
            for index, buffer in enumerate(buffers):
                if buffer.size == size and buffer.is_free():
                    buffers.insert(0, buffers.pop(index))
                    return buffer.storage
            if (room := pool_limit() - size) < 0:
                return fresh_storage(size).storage
            while len(buffers) >= MOST_BUFFERS or sum(buffer.size for buffer in buffers) > room:
                buffers.pop()
            buffers.insert(0, fresh_storage(size))
            return buffers[0].storage
        finally:
            self._lock.release()


POOL = BufferPool()
IDLE_ARENAS: list[Any] = []
"""This list holds the arenas (see arena.py) that no call is using."""
IDLE_WORKSPACE = [b""]
"""The one item is the memory that the threads of the latest call worked in, unless a call has taken it."""


def release_memory() -> None:
    """Give back the memory that is kept for CPU kernels and graphs. Tensors in use are unaffected."""
    POOL.buffers = []
    IDLE_ARENAS.clear()
    IDLE_WORKSPACE[0] = b""


def return_free_memory() -> None:
    """Make glibc return the free pages in the middle of its heap to the system. Elsewhere, do nothing."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def allocator(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Allocate:
    """Return a function that allocates uninitialised, dense tensors of this layout, pooling large ones."""
    shape, strides, size = tuple(shape), tuple(strides), math.prod(shape) * dtype.itemsize
    if size < HUGE_PAGE:
        return partial(empty_cpu, shape, strides, dtype)
    return lambda: empty_cpu((0,), (1,), dtype).set_(POOL.storage(size), 0, shape, strides)


def unpooled_allocator(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Allocate:
    """Return an `allocator` whose tensors alone hold their memory, so autograd can add to them in place."""
    shape, strides, size = tuple(shape), tuple(strides), math.prod(shape) * dtype.itemsize

    def allocate() -> torch.Tensor:
        tensor = empty_cpu(shape, strides, dtype)
        _ask_for_huge_pages(tensor.data_ptr(), size)
        return tensor

    return allocate
