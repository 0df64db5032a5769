"""A report's data: raw counts by phase, module and operator, and the ways to total them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

from opcost.costs import Convention, ConventionLike, Cost
from opcost.reports.least_work import KVCache, LeastWork
from opcost.reports.measurement import (
    Bound,
    Finding,
    Measurement,
    Remedy,
    TimedCall,
    main_bound,
    overall_speedup,
)
from opcost.reports.memory import LiveTensor, MemorySample, MemoryUse
from opcost.reports.ranks import Collective, Rank, Traffic
from opcost.reports.ranks import Phase as Phase
from opcost.reports.swaps import Swaps

_ReportT = TypeVar("_ReportT", bound="ReportData")

PHASES: tuple[Phase, ...] = ("forward", "backward", "recompute", "optimizer")


@dataclass(frozen=True)
class Entry:
    """Calls of one operator, made in one phase by one module itself and not by its children."""

    phase: Phase  # "forward", "backward", "recompute" or "optimizer".
    module: str  # As in named_modules(). "" is the model, and holds work done outside it too.
    op: str  # Such as "aten.addmm".
    calls: int  # How many calls the entry adds up.
    cost: Cost  # Of all the calls together.
    seconds: float | None = None  # This and the rest come from a profile.
    spread_seconds: float | None = None  # Half the range between the quartiles of the repeats.
    floor_seconds: float | None = None  # The least time that the machine's ceilings allow.
    bound: Bound | None = None  # What limits most of the time: "compute", "memory" or "overhead".
    speedup: float | None = None  # Of opcost's kernel for this operator, measured on the same shapes.
    macs_by_dtype: Mapping[str, int] | None = field(default=None, hash=False)  # None: all in the setup's.


@dataclass(frozen=True)
class ModuleInfo:
    """One module of the model."""

    type: str  # The name of its class.
    params: int = 0  # Its own, without its children's. A tied parameter belongs to its first owner.
    calls: int = 0  # Forward calls, recomputation left out.
    trainable_params: int | None = None  # The ``params`` that need a gradient.
    active_params: int | None = None  # The part one token uses. None: all, if ``trainable_params`` is known.
    inputs: tuple[str, ...] | None = None  # The shapes in its first call, such as "1x128x768".
    outputs: tuple[str, ...] | None = None  # The shapes that its first call returned.


@dataclass(frozen=True)
class Setup:
    """What was counted, and with what."""

    model: str = ""  # The model's name, for the report's title.
    mode: str = ""  # "train" or "eval"; empty when there is no module.
    inputs: tuple[str, ...] = ()  # One for each tensor, such as "1x3x224x224:float32" or "ids=1x128:int64".
    dtype: str = ""  # That of the first floating-point parameter, or else of the inputs.
    device: str = ""  # That tensor's device, such as "cpu" or "meta".
    versions: Mapping[str, str] = field(default_factory=dict)  # Of opcost, torch and Python, by name.
    notes: tuple[str, ...] = ()  # Anything else that a reader needs, in sentences.
    batch: int | None = None  # The number of samples, where that differs from the inputs' first axis.
    size_notes: tuple[str, ...] = ()  # The notes on which the weights' size depends.
    ranks: int | None = None  # The size of the cluster, if this is one rank of several.
    data_ranks: int | None = None  # How many groups of those ranks each have a batch of their own.


class _Totals:
    """The sums of some entries under a convention."""

    entries: tuple[Entry, ...]
    convention: Convention

    @cached_property
    def cost(self) -> Cost:
        """The raw counts."""
        return Cost.total(entry.cost for entry in self.entries)

    @property
    def macs(self) -> int:
        """Multiply-accumulates of matrix products, convolutions and attention."""
        return self.cost.macs

    @property
    def unmasked_macs(self) -> int:
        """``macs`` without the pairs that attention's masks hide."""
        return self.cost.macs - self.cost.masked_macs

    @property
    def causal_macs(self) -> int:
        """Another name for `unmasked_macs`."""
        return self.unmasked_macs

    @property
    def flops(self) -> int:
        """FLOPs under the convention."""
        return self.convention.flops(self.cost)

    @property
    def bytes(self) -> int:
        """Bytes read and written."""
        return self.cost.bytes or 0

    @property
    def forward(self) -> Row:
        """The forward pass alone."""
        return self._phase("forward")

    @property
    def backward(self) -> Row:
        """The backward pass alone, without recomputation."""
        return self._phase("backward")

    @property
    def recompute(self) -> Row:
        """Forward work that checkpointing repeats during the backward pass."""
        return self._phase("recompute")

    @property
    def optimizer(self) -> Row:
        """The optimizer's steps alone."""
        return self._phase("optimizer")

    @property
    def floor_seconds(self) -> float | None:
        """The least time that this machine's ceilings allow for the operators, or None in a plain count."""
        return _sum(entry.floor_seconds for entry in self.entries)

    @property
    def lost_seconds(self) -> float | None:
        """The operators' time above their floors."""
        floored = (entry for entry in self.entries if entry.floor_seconds is not None)
        return _sum(max((entry.seconds or 0.0) - (entry.floor_seconds or 0.0), 0.0) for entry in floored)

    @property
    def bound(self) -> Bound | None:
        """What limits most of the time: "compute", "memory" or call "overhead"."""
        return main_bound(self.entries)

    def _phase(self, phase: Phase) -> Row:
        return _operator_row([entry for entry in self.entries if entry.phase == phase], self.convention)


@dataclass(frozen=True, repr=False)
class Row(_Totals):
    """The totals of one phase, module or operator."""

    entries: tuple[Entry, ...]  # The entries that the row adds up.
    convention: Convention  # The weights by which ``flops`` prices the raw counts.
    calls: int  # A module's own calls in its row; in any other row, the operators' calls.
    params: int = 0  # A module's parameters, with its children's. Other rows have 0.

    @property
    def seconds(self) -> float | None:
        """Measured time, or None in a plain count."""
        return _sum(entry.seconds for entry in self.entries)

    @property
    def spread_seconds(self) -> float | None:
        """How far ``seconds`` strays between repeats, if all its parts stray together."""
        return _sum(entry.spread_seconds for entry in self.entries)

    @property
    def speedup(self) -> float | None:
        """How much faster opcost's kernel ran this operator. A row of several operators has None."""
        return overall_speedup(self.entries) if len({entry.op for entry in self.entries}) == 1 else None

    def __repr__(self) -> str:
        return f"Row(macs={self.macs}, flops={self.flops}, bytes={self.bytes}, calls={self.calls})"


@dataclass(frozen=True, repr=False)
class ReportData(_Totals):
    """The fields and totals of a `Report`, which are all that the renderers and the saved format read."""

    entries: tuple[Entry, ...] = ()  # The raw counts: one entry for each phase, module and operator.
    modules: Mapping[str, ModuleInfo] = field(default_factory=dict)  # In the order of named_modules().
    uncounted: Mapping[str, int] = field(default_factory=dict)  # Calls of each operator with no rule.
    convention: Convention = field(default_factory=Convention)  # The weights that turn counts into FLOPs.
    peak_bytes: int | None = None  # The most tensor memory alive at once, parameters and inputs included.
    saved_bytes: int | None = None  # The most memory held for backward at once, parameters left out.
    setup: Setup = field(default_factory=Setup)  # The model, inputs and versions that were counted.
    measurement: Measurement | None = None  # From a profile.
    collectives: tuple[Collective, ...] = ()  # The communication between ranks, such as all-reduces.
    ranks: tuple[Rank, ...] = ()  # From `gather`.
    accelerated: Swaps | None = None  # From `opcost profile --accelerate`. The rest is the model before it.
    memory_samples: tuple[MemorySample, ...] = ()  # Over the run, in order.
    timeline: tuple[TimedCall, ...] | None = None  # From a profile: every operator call, in order.
    largest_tensors: tuple[LiveTensor, ...] | None = None  # At the peak. None in an older saved report.
    least_work: tuple[LeastWork, ...] | None = None  # What `on` bounds. None in an older saved report.
    cache: KVCache | None = None  # As an engine holds it, if the model returned one and wasn't trained.

    @property
    def seconds(self) -> float | None:
        """The time of one run with nothing observing it, or None in a plain count."""
        return self.measurement.seconds if self.measurement else None

    @property
    def operator_seconds(self) -> float | None:
        """The sum of the operators' times."""
        return _sum(entry.seconds for entry in self.entries)

    @property
    def overhead_seconds(self) -> float | None:
        """The time outside operators: Python, autograd, freeing memory. Noise can make it negative."""
        return None if self.seconds is None else self.seconds - (self.operator_seconds or 0.0)

    @property
    def findings(self) -> list[Finding]:
        """Where a profile found time lost, worst first."""
        return list(self.measurement.findings) if self.measurement else []

    @property
    def remedies(self) -> list[Remedy]:
        """The changes to the whole call that a profile measured as faster, the greatest saving first."""
        return list(self.measurement.remedies) if self.measurement else []

    @property
    def params(self) -> int:
        """The number of parameters. Tied ones count once."""
        return sum(module.params for module in self.modules.values())

    @property
    def trainable_params(self) -> int | None:
        """The parameters that need a gradient. None if the report was saved without this figure."""
        known = [module.trainable_params for module in self.modules.values()]
        return None if None in known else sum(filter(None, known))

    @property
    def active_params(self) -> int | None:
        """The parameters that one token uses: all but the experts that it isn't sent to."""
        if self.trainable_params is None:
            return None
        return sum(m.params if m.active_params is None else m.active_params for m in self.modules.values())

    @property
    def memory(self) -> MemoryUse | None:
        """``peak_bytes`` by kind. None if the report was saved without this figure."""
        return max((sample.use for sample in self.memory_samples), key=lambda use: use.total, default=None)

    @property
    def sent_bytes(self) -> int:
        """Bytes sent to other ranks."""
        return Traffic.total(self.collectives).sent_bytes

    @property
    def imbalance(self) -> float | None:
        """In a gathered report, the busiest rank's FLOPs over the mean: 1.0 is even."""
        flops = [self.convention.flops(rank.cost) for rank in self.ranks]
        if not flops:
            return None
        return max(flops) * len(flops) / sum(flops) if any(flops) else 1.0

    def by_collective(self) -> dict[str, Traffic]:
        """The calls and bytes of each kind of collective, such as ``"all_reduce"``."""
        kinds = sorted({collective.kind for collective in self.collectives})
        return {kind: Traffic.total(c for c in self.collectives if c.kind == kind) for kind in kinds}

    def by_module(self) -> dict[str, Row]:
        """A row for each name in ``named_modules()``, children included."""
        entries: dict[str, list[Entry]] = defaultdict(list)
        params: dict[str, int] = defaultdict(int)
        for entry in self.entries:
            for name in lineage(entry.module):
                entries[name].append(entry)
        for child, module in self.modules.items():
            for name in lineage(child):
                params[name] += module.params
        return {
            name: Row(tuple(entries[name]), self.convention, module.calls, params[name])
            for name, module in self.modules.items()
        }

    def by_op(self) -> dict[str, Row]:
        """A row for each operator, most FLOPs first."""
        entries: dict[str, list[Entry]] = defaultdict(list)
        for entry in self.entries:
            entries[entry.op].append(entry)
        rows = {op: _operator_row(group, self.convention) for op, group in entries.items()}
        return dict(sorted(rows.items(), key=lambda item: (-item[1].flops, -item[1].bytes, item[0])))

    def using(self: _ReportT, convention: ConventionLike) -> _ReportT:
        """The same raw counts, priced another way."""
        return replace(self, convention=Convention.of(convention, also_known=self.cost.special))

    def __repr__(self) -> str:
        return f"Report(macs={self.macs}, flops={self.flops}, bytes={self.bytes}, params={self.params})"


def _sum(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def _operator_row(entries: Iterable[Entry], convention: Convention) -> Row:
    group = tuple(entries)
    return Row(group, convention, calls=sum(entry.calls for entry in group))


def lineage(name: str) -> Iterator[str]:
    """A module's name, then those of its ancestors up to the model's ""."""
    while name:
        yield name
        name = name.rpartition(".")[0]
    yield ""
