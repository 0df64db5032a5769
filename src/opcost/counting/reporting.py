"""Turning what a recorder has seen into a report."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch.distributed as dist

from opcost.costs import Convention, ConventionLike
from opcost.counting.cache_layout import in_dtype, with_cache_held
from opcost.counting.plan import Plan
from opcost.counting.recorder import CostRecorder
from opcost.reports.interface import Report
from opcost.reports.least_work import KVCache
from opcost.reports.ranks import Collective
from opcost.reports.report import Entry, Setup

_NO_OPTIMIZER = "No optimizer ran, so optimizer state is left out of the memory figures."
_WRITTEN_OUT = "Attention is written out as products here, so pairs that a mask hides aren't told apart."
_SOFTMAX = frozenset({"aten._softmax", "aten._safe_softmax"})
_MASKING = frozenset(
    {"aten.masked_fill", "aten.masked_fill_", "aten.where", "aten.add", "aten.add_", "aten.baddbmm"}
)


def report_of(recorder: CostRecorder, convention: ConventionLike, setup: Setup) -> Report:
    """Build a report of the count so far. The recorder must still be recording."""
    entries = recorder.tally.entries(setup.dtype)
    recorder.model.label_gradients()
    modules, model_notes, experts = recorder.model.describe(entries, recorder.least.steps)
    notes = [
        *recorder.plan.size_notes,
        *recorder.values.notes,
        *model_notes,
        *_notes_on(entries, any(m.trainable_params for m in modules.values())),
    ]
    samples = recorder.memory.timeline.samples()
    cache = None if any(entry.phase == "backward" for entry in entries) else recorder.model.cache
    if cache is not None:
        served = _as_served(cache, recorder)
        samples = with_cache_held(samples, cache, served)
        cache = served
    collectives = recorder.tally.collectives()
    ranks, data_ranks = _cluster(recorder.plan, collectives)
    setup = replace(setup, notes=tuple(dict.fromkeys(notes)), size_notes=recorder.plan.size_notes)
    return Report(
        entries=entries,
        modules=modules,
        uncounted=dict(recorder.uncounted),
        convention=Convention.of(convention, (name for entry in entries for name in entry.cost.special)),
        peak_bytes=max(sample.use.total for sample in samples),
        saved_bytes=recorder.memory.peak_saved,
        setup=replace(setup, ranks=ranks, data_ranks=data_ranks),
        collectives=collectives,
        memory_samples=samples,
        largest_tensors=recorder.memory.largest_at_peak(),
        least_work=recorder.least.work(entries, setup.dtype, experts),
        cache=cache,
    )


def _as_served(cache: KVCache, recorder: CostRecorder) -> KVCache:
    """Return the model's cache in the plan's dtype, with what else an engine needs to know."""
    config = getattr(recorder.scopes.named_modules().get(""), "config", None)
    positions = getattr(getattr(config, "text_config", None) or config, "max_position_embeddings", None)
    return replace(
        in_dtype(cache, recorder.plan.cache_dtype),
        working_bytes=recorder.least.flow.working_bytes,
        chunk_bytes=recorder.least.flow.chunk_bytes,
        positions=positions if isinstance(positions, int) and positions > 0 else None,
    )


def _cluster(plan: Plan, collectives: Sequence[Collective]) -> tuple[int | None, int | None]:
    """Return the number of ranks and of their batches. Ranks that add up a layer's output share a batch."""
    if plan.ranks or not (collectives and dist.is_initialized()):
        return plan.ranks, plan.data_ranks
    sums = [c for c in collectives if c.phase == "forward" and c.module and "reduce" in c.kind]
    ranks = dist.get_world_size()
    return ranks, ranks // max((c.group_size for c in sums), default=1)


def _notes_on(entries: Sequence[Entry], trains: bool) -> Iterator[str]:
    """Yield notes on attention that is written as plain products, and on training with no optimizer."""
    forward: dict[str, dict[str, int]] = defaultdict(dict)
    for entry in entries:
        if entry.phase == "forward":
            forward[entry.module][entry.op] = entry.calls
    for calls in forward.values():
        products = calls.get("aten.bmm", 0) + calls.get("aten.baddbmm", 0)
        if products > 1 and not _SOFTMAX.isdisjoint(calls) and not _MASKING.isdisjoint(calls):
            yield _WRITTEN_OUT
    phases = {entry.phase for entry in entries}
    if trains and "backward" in phases and "optimizer" not in phases:
        yield _NO_OPTIMIZER
