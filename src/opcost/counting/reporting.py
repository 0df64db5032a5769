"""Turning what a recorder has seen into a report."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from opcost.costs import Convention, ConventionLike
from opcost.counting.recorder import CostRecorder
from opcost.reports.report import Entry, Report, Setup

_NO_OPTIMIZER = "No optimizer ran, so optimizer state is left out of the memory figures."
_WRITTEN_OUT = "Attention is written out as products here, so pairs that a mask hides aren't told apart."
_NOT_OPERATORS = ("prim.PythonOp.", "triton.", "module.")
_SOFTMAX = frozenset({"aten._softmax", "aten._safe_softmax"})
_MASKING = frozenset(
    {"aten.masked_fill", "aten.masked_fill_", "aten.where", "aten.add", "aten.add_", "aten.baddbmm"}
)


def report_of(recorder: CostRecorder, convention: ConventionLike, setup: Setup) -> Report:
    """Build a report of the count so far. The recorder must still be recording."""
    entries = recorder.tally.entries(setup.dtype)
    recorder.model.label_gradients()
    modules, model_notes = recorder.model.describe(entries)
    notes = [
        *recorder.values.notes,
        *model_notes,
        *_notes_on(entries, any(m.trainable_params for m in modules.values())),
    ]
    samples = recorder.memory.timeline.samples()
    return Report(
        entries=entries,
        modules=modules,
        uncounted=dict(recorder.uncounted),
        convention=Convention.of(convention, (name for entry in entries for name in entry.cost.special)),
        peak_bytes=max(sample.use.total for sample in samples),
        saved_bytes=recorder.memory.peak_saved,
        setup=replace(setup, notes=tuple(dict.fromkeys(notes))),
        collectives=recorder.tally.collectives(),
        memory_samples=samples,
    )


def with_timed_entries(counted: Report, timed: Sequence[Entry]) -> Report:
    """Replace a count's entries with a profile's timed ones, keeping its MACs by dtype where they match."""
    own = {(entry.phase, entry.module, entry.op): entry for entry in counted.entries}
    entries = []
    for entry in timed:
        twin = own.get((entry.phase, entry.module, entry.op))
        is_alike = twin is not None and twin.cost.macs == entry.cost.macs
        entries.append(replace(entry, macs_by_dtype=twin.macs_by_dtype) if twin and is_alike else entry)
    notes = counted.setup.notes
    if ruled := sorted({op for _, _, op in own if op.startswith(_NOT_OPERATORS)}):
        notes += (f"A profile has only operators, so it leaves out your rules for {', '.join(ruled)}.",)
    return replace(counted, entries=tuple(entries), setup=replace(counted.setup, notes=notes))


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
