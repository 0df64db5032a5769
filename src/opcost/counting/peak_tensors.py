"""Remembering the largest tensors that were alive at the peak of memory, without a snapshot at each peak."""

from __future__ import annotations

from bisect import insort
from collections.abc import Iterable
from heapq import nlargest
from typing import NamedTuple

import torch

from opcost.counting.timeline import MemoryKind
from opcost.lowering.values import dtype_name
from opcost.reports.memory import KINDS, LiveTensor

_KEPT = 8


class Origin(NamedTuple):
    """Where a storage comes from, and the first tensor that was seen in it."""

    module: str
    op: str  # Empty if the storage is older than the count.
    shape: tuple[int, ...]
    dtype: torch.dtype


class Lifetime(NamedTuple):
    """A storage from the moment that it got its size."""

    size: int
    since: int
    kind: MemoryKind
    origin: Origin


class PeakTensors:
    """The largest storages that were alive at the highest peak so far, and have been freed since."""

    def __init__(self) -> None:
        self.peak = self.time = 0
        self._freed: list[Lifetime] = []

    def note_total(self, total: int, time: int) -> None:
        if total > self.peak:
            self.peak, self.time, self._freed = total, time, []

    def note_freed(self, storage: Lifetime) -> None:
        insort(self._freed, storage, key=_rank)
        del self._freed[:-_KEPT]

    def largest(self, alive: Iterable[Lifetime]) -> tuple[LiveTensor, ...]:
        """Describe the largest tensors at the peak. ``alive`` are the storages that haven't been freed."""
        at_peak = [*self._freed, *(storage for storage in alive if storage.since <= self.time)]
        return tuple(_described(storage) for storage in nlargest(_KEPT, at_peak, _rank) if storage.size)


def _rank(storage: Lifetime) -> tuple[int, int]:
    return storage.size, storage.since


def _described(storage: Lifetime) -> LiveTensor:
    module, op, shape, dtype = storage.origin
    kind = KINDS[min(storage.kind, MemoryKind.OTHER)]
    return LiveTensor(storage.size, kind, module, op, "x".join(map(str, shape)), dtype_name(dtype))
