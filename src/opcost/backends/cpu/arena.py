"""This module keeps memory for a graph's intermediate tensors between calls, to avoid page faults."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from opcost.backends.cpu.buffers import HUGE_PAGE, IDLE_ARENAS, fresh_storage, pool_limit
from opcost.compiler.layout import ceil_div
from opcost.torch_private.dispatch import unobserved
from opcost.torch_private.kernels import empty_cpu


class Arena:
    """An arena is one block of scratch memory. One call holds it at a time, so no two calls share any."""

    __slots__ = ("_typed", "limit", "memory", "size")

    def __init__(self, size: int, limit: int) -> None:
        """`limit` is the pool's, which is too slow to read from the environment in every call."""
        with unobserved(), torch.inference_mode(False):
            self.memory = empty_cpu((0,), (1,), torch.uint8).set_(fresh_storage(size).storage)
        self.size, self.limit = size, limit
        self._typed: dict[torch.dtype, torch.Tensor] = {}

    def tensor(
        self, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], offset: int
    ) -> torch.Tensor:
        """Return a tensor that views the arena's memory, starting `offset` bytes in."""
        if dtype not in self._typed:
            with torch.inference_mode(False):
                self._typed[dtype] = self.memory.view(dtype)
        return self._typed[dtype].as_strided(shape, strides, offset // dtype.itemsize)


def acquire(size: int) -> Arena:
    """Return the arena that was released last if it has `size` bytes, or else drop it and make a new one."""
    try:
        arena = IDLE_ARENAS.pop()
    except IndexError:
        pass
    else:
        if arena.size >= size:
            return arena  # type: ignore[no-any-return]
        del arena
    # With room to spare, lengths that keep rising need a new arena only now and then.
    limit = pool_limit()
    roomy = max(size, min(size + size // 4, limit), 1)
    unit = HUGE_PAGE if roomy >= HUGE_PAGE else 2**16
    return Arena(ceil_div(roomy, unit) * unit, limit)


def release(arena: Arena) -> None:
    """Keep an arena for a later call, if the idle arenas then stay within the pool's limit."""
    size = arena.size
    for idle in IDLE_ARENAS:
        size += idle.size
    if arena.limit and size <= arena.limit + HUGE_PAGE:
        IDLE_ARENAS.append(arena)
