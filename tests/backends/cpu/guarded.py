"""This script runs kernels on tensors next to protected pages. It crashes if a kernel touches one."""

import ctypes
import itertools
import math
import mmap

import torch

import opcost
from opcost.backends.cpu import buffers, launch
from opcost.benchmark.cases import CASES
from tests.fusion.index_maps import EACH

NAMES = ["silu", "var_mean_first", "layer_norm", "softmax", "softmax_first", "group_norm"]
SHAPES = [(1, 2), (5, 3), (7, 67), (2, 6, 83)]


def guarded(shape, strides, dtype, at_end):
    """Return a tensor whose last element, or else whose first, lies against a page that faults."""
    size = math.prod(shape) * dtype.itemsize
    length = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, length + 2 * mmap.PAGESIZE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for page in (start, start + mmap.PAGESIZE + length):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    offset = mmap.PAGESIZE + (length - size) * at_end
    return torch.frombuffer(memory, dtype=dtype, count=math.prod(shape), offset=offset).as_strided(
        shape, strides
    )


def main():
    """Run each kernel with its tensors and scratch memory guarded at their ends, and then at their starts."""
    at_end = True
    launch.allocator = lambda *layout: lambda: guarded(*layout, at_end)

    def moved(x):
        return guarded(x.shape, x.stride(), x.dtype, at_end).copy_(x)

    for name, shape, dtype, at_end in itertools.product(  # noqa: B007
        NAMES, SHAPES, (torch.float32, torch.bfloat16), (True, False)
    ):
        operands = [moved(x).requires_grad_() for x in CASES[name].make(shape, dtype, buffers.CPU)]
        y = CASES[name].ours(*operands)
        y = y[0] if isinstance(y, tuple) else y
        assert not y.untyped_storage().resizable(), "the output isn't guarded"
        assert all(g.isfinite().all() for g in torch.autograd.grad(y, operands, moved(torch.randn_like(y))))

    for function, width, dtype, at_end in itertools.product(  # noqa: B007
        map(opcost.fuse, EACH.values()), (5, 83), (torch.float32, torch.bfloat16), (True, False)
    ):
        y = function(x := moved(torch.randn(4, width, dtype=dtype)).requires_grad_())
        assert torch.autograd.grad(y, x, moved(torch.randn_like(y)))[0].isfinite().all()


if __name__ == "__main__":
    main()
