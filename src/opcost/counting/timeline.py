"""A timeline of live bytes by kind, kept in a bounded number of samples.

A tensor's kind often shows only after it is made: a product turns out to be a gradient, or a cached key. So
samples can be corrected, back to the moment when the tensor appeared.
"""

from __future__ import annotations

from enum import IntEnum

import numpy as np

from opcost.reports.memory import MemorySample, MemoryUse
from opcost.reports.report import PHASES, Phase

_INTERVALS = 96
_UNUSED = -1
_PHASE_INDEX = {phase: index for index, phase in enumerate(PHASES)}


class MemoryKind(IntEnum):
    """What a storage holds. A report adds the last two kinds together."""

    WEIGHTS = 0
    GRADIENTS = 1
    OPTIMIZER = 2
    CACHE = 3
    ACTIVATIONS = 4
    OTHER = 5
    WEIGHT_SIZED = 6  # Casts of weights and the optimizer's temporaries, which don't grow with the batch.


class Timeline:
    """Memory samples over a run: the peak of each phase in each of a fixed number of time intervals.

    Time is counted in allocations. When the intervals run out, neighbours are merged.
    """

    def __init__(self) -> None:
        self.now = 0
        self._width = 1  # The length of an interval. It doubles whenever they are all used.
        self._times = np.full((_INTERVALS, len(PHASES)), _UNUSED, dtype=np.int64)
        self._totals = self._times.copy()
        self._sizes = np.zeros((_INTERVALS, len(PHASES), len(MemoryKind)), dtype=np.int64)

    def is_new_peak(self, phase: Phase, total: int) -> bool:
        """Return whether ``total`` bytes would be a new peak for this phase in the present interval."""
        while self.now >= _INTERVALS * self._width:
            self._merge_neighbours()
        return bool(total > self._totals.item(self.now // self._width, _PHASE_INDEX[phase]))

    def keep(self, phase: Phase, sizes: list[int]) -> None:
        """Take a sample that `is_new_peak` has just accepted."""
        at = self.now // self._width, _PHASE_INDEX[phase]
        self._times[at], self._totals[at], self._sizes[at] = self.now, sum(sizes), sizes

    def relabel(self, since: int, size: int, old: MemoryKind, new: MemoryKind) -> None:
        """Move ``size`` bytes from the kind ``old`` to ``new``, in every sample from ``since`` on."""
        moved = (self._times >= since) * size
        self._sizes[..., old] -= moved
        self._sizes[..., new] += moved

    def backdate(self, until: int, size: int, kind: MemoryKind) -> None:
        """Add bytes to every sample before ``until``, for memory that was always alive but found late."""
        used = slice(min(until // self._width + 1, _INTERVALS))
        added = ((self._times[used] != _UNUSED) & (self._times[used] < until)) * size
        self._sizes[used, :, kind] += added
        self._totals[used] += added

    def samples(self) -> tuple[MemorySample, ...]:
        """Return the samples in order of time."""
        samples = []
        for interval, phase in np.argwhere(self._times != _UNUSED):
            sizes = self._sizes[interval, phase].tolist()
            weights, gradients, optimizer, cache, activations, other, fixed = sizes
            use = MemoryUse(weights, gradients, optimizer, cache, activations, other + fixed)
            time = int(self._times[interval, phase])
            samples.append(MemorySample(time, PHASES[phase], use, cache + activations + other))
        return tuple(sorted(samples, key=lambda sample: sample.allocation))

    def _merge_neighbours(self) -> None:
        """Double the intervals' length, keeping the higher peak of each pair."""
        self._width *= 2
        half = _INTERVALS // 2
        later_is_fuller = self._totals[1::2] > self._totals[::2]
        self._sizes[:half] = np.where(later_is_fuller[..., None], self._sizes[1::2], self._sizes[::2])
        for table in (self._times, self._totals):
            table[:half] = np.where(later_is_fuller, table[1::2], table[::2])
            table[half:] = _UNUSED
