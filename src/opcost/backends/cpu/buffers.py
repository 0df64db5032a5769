"""Memory for outputs. For a large one, page faults can cost more than the arithmetic."""

from __future__ import annotations

import ctypes
import math
import mmap
import sys
from collections.abc import Callable, Sequence
from functools import partial

import torch

from opcost.torch_private.kernels import empty_cpu

Allocate = Callable[[], torch.Tensor]
CPU = torch.device("cpu")
HUGE_PAGE = 2**21
LARGE = 2 * HUGE_PAGE

_madvise = None
if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def allocator(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Allocate:
    """A function that makes uninitialised, dense tensors of this layout."""
    plain = partial(empty_cpu, tuple(shape), tuple(strides), dtype)
    size = math.prod(shape) * dtype.itemsize
    if size < LARGE or _madvise is None:
        return plain

    def with_huge_pages() -> torch.Tensor:
        tensor = plain()
        start = -(-tensor.data_ptr() // HUGE_PAGE) * HUGE_PAGE
        _madvise(start, (tensor.data_ptr() + size - start) // HUGE_PAGE * HUGE_PAGE, mmap.MADV_HUGEPAGE)
        return tensor

    return with_huge_pages
