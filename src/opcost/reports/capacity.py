"""What fits in a device's memory: the counted run, a larger batch, a longer context."""

from __future__ import annotations

from typing import NamedTuple

from opcost.reports.report import ReportData


class Capacity(NamedTuple):
    """The memory that a run needs, and how far it could grow. A figure that can't be told is None."""

    peak_bytes: int | None
    largest_batch: int | None = None
    longest_context: int | None = None


def capacity_of(report: ReportData, memory: float | None, batch: int | None) -> Capacity:
    """Size a run with a cache as an engine serves it, and any other as it was counted."""
    cache, samples = report.cache, report.memory_samples
    if cache is None or not samples:
        largest = _largest_batch(report, int(memory), batch) if memory and batch else None
        return Capacity(report.peak_bytes, largest)
    weights = max(sample.use.weights for sample in samples)
    growing = cache.bytes + cache.working_bytes
    if memory is None:
        return Capacity(weights + growing)
    room = int(memory) - weights
    longest = cache.longest_within(room - cache.working_bytes)
    batch = batch or cache.batch
    # Activations grow with the batch only until they fill a chunk.
    largest = max(room * batch // growing, (room - cache.chunk_bytes) * batch // cache.bytes, 0)
    return Capacity(weights + growing, largest, cache.positions if longest is None else longest)


def _largest_batch(report: ReportData, memory: int, batch: int) -> int | None:
    """Scale each moment of the run, as the peak of a larger batch may come at another."""
    if not any(sample.batch_bytes for sample in report.memory_samples):
        return None
    batches = []
    for sample in report.memory_samples:
        room = memory - (sample.use.total - sample.batch_bytes)
        if room < 0:
            return 0
        if sample.batch_bytes:
            batches.append(room * batch // sample.batch_bytes)
    return min(batches)
