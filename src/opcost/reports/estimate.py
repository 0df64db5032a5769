"""The least time that counted work could take on a device, and whether it fits in that device's memory.

There are two roofline bounds, and neither is a prediction. One is for any implementation of the model, and
one for the operators that this code runs.
"""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import TypeVar

from opcost.errors import ReportError
from opcost.reports import roofline, units
from opcost.reports.capacity import capacity_of
from opcost.reports.hardware import Hardware, family_of
from opcost.reports.least_work import LeastWork
from opcost.reports.measurement import Bound
from opcost.reports.report import Entry, ReportData, lineage
from opcost.reports.roofline import LeastTime

_NARROW = 0.9  # Past this share of a device's memory, the driver and the allocator may not have enough.
_DAY, _HOUR = 86_400, 3_600
_INPUT = re.compile(r"(?:(?P<name>.*)=)?(?P<shape>\d+(?:x\d+)*):(?P<dtype>\w+)")
_ONE_TOKEN = re.compile(r"(?:decoder_)?input_ids=(\d+)x1:int64")
_EstimateT = TypeVar("_EstimateT", bound="EstimateData")


@dataclass(frozen=True)
class Part:
    """The bounds on some of the work, if it ran alone."""

    seconds: float  # For any implementation.
    bound: Bound | None  # What limits that: "compute" or "memory".
    eager_seconds: float = 0.0  # For this code's operators.


@dataclass(frozen=True, repr=False)
class EstimateData:
    """The fields and figures of an `Estimate`, whose docstring says what each bound assumes."""

    hardware: Hardware  # The device that the bounds are for.
    entries: tuple[Entry, ...]  # The report's, each with its own least ``seconds`` and its ``bound``.
    peak_bytes: int | None  # The report's peak or, if it has a cache, what a serving engine needs.
    batch: int | None  # The number of samples in the counted run, if that is known.
    tokens: int | None  # In the whole batch.
    largest_batch: int | None  # 0 if not even one sample fits; None if it can't be told.
    notes: tuple[str, ...] = ()  # Assumptions and warnings, in sentences.
    longest_context: int | None = None  # The tokens of each cached sequence that fit at this batch.
    mfu: float | None = None  # The share of the peak that the user expects.
    total_tokens: int | None = None  # Those of the whole run that the user plans.
    report: ReportData = field(default_factory=ReportData, hash=False)  # The count that the bounds are for.

    @property
    def seconds(self) -> float:
        """The least time of one run by any implementation: the longer of its products and its bytes."""
        return _part(self._least).seconds

    @property
    def eager_seconds(self) -> float:
        """The least time of one run of this code, operator by operator."""
        return math.fsum(entry.seconds or 0.0 for entry in self.entries)

    @property
    def bound(self) -> Bound | None:
        """What limits ``seconds``: "compute" or "memory"."""
        return _part(self._least).bound

    @property
    def macs(self) -> int:
        """The MACs behind ``seconds``."""
        return sum(sum(least.work.macs.values()) for least in self._least)

    @property
    def bytes(self) -> int:
        """The bytes behind ``seconds``."""
        return sum(least.work.bytes for least in self._least)

    @property
    def dtypes(self) -> list[str]:
        """The keys of the device's ``flops`` at which those MACs run, the busiest first."""
        macs: Counter[str] = Counter()
        for least in self._least:
            macs.update(least.work.macs)
        chosen = (roofline.unit_of(dtype, self.report, self.hardware) for dtype, _ in macs.most_common())
        return list(dict.fromkeys(chosen))

    @cached_property
    def _least(self) -> tuple[LeastTime, ...]:
        return roofline.least_times(self.report, self.hardware)

    @property
    def fits(self) -> bool | None:
        """Whether ``peak_bytes`` is within the device's memory; None if either is unknown."""
        capacity = self.hardware.memory
        return None if capacity is None or self.peak_bytes is None else self.peak_bytes <= capacity

    @property
    def fits_narrowly(self) -> bool:
        """Whether it fits, but takes over 90% of the device's memory."""
        return bool(self.fits) and (self.peak_bytes or 0) > _NARROW * (self.hardware.memory or 0)

    @property
    def samples_per_second(self) -> float | None:
        """The most samples a second that the bound allows."""
        return self.batch / self.seconds if self.batch and self.seconds else None

    @property
    def tokens_per_second(self) -> float | None:
        """The most tokens a second that the bound allows."""
        return self.tokens / self.seconds if self.tokens and self.seconds else None

    @property
    def traffic_seconds(self) -> float | None:
        """The least time to send this rank's traffic, which may overlap the work. None with no known rate."""
        sent, link = self.report.sent_bytes, self.hardware.interconnect
        if not sent:
            return 0.0
        return sent / link if link else None

    @property
    def step_seconds(self) -> float:
        """The time of one run at ``mfu``. It is never less than ``seconds``, which it is without one."""
        at_mfu = roofline.seconds_at_full_use(self.report, self.hardware) / self.mfu if self.mfu else 0.0
        return max(at_mfu, self.seconds)

    @property
    def days(self) -> float | None:
        """How long the whole cluster takes for ``total_tokens``, at ``step_seconds`` a step."""
        if not (self.total_tokens and self.tokens):
            return None
        steps = self.total_tokens / (self.tokens * (self.report.setup.data_ranks or 1))
        return steps * self.step_seconds / _DAY

    @property
    def gpu_hours(self) -> float | None:
        """``days`` in hours, times the number of devices."""
        days = self.days
        return None if days is None else days * _DAY / _HOUR * (self.report.setup.ranks or 1)

    def by_op(self) -> dict[str, Part]:
        """A part for each operator, the slowest in this code first."""
        parts = self._grouped(lambda item: [item.op])
        return dict(sorted(parts.items(), key=lambda item: -item[1].eager_seconds))

    def by_module(self) -> dict[str, Part]:
        """A part for each module that did work, children included."""
        return self._grouped(lambda item: lineage(item.module))

    def by_phase(self) -> dict[str, Part]:
        """A part for each phase, such as "forward"."""
        return self._grouped(lambda item: [item.phase])

    def __repr__(self) -> str:
        figures = f"seconds={self.seconds:.3g}, bound={self.bound!r}, fits={self.fits}"
        return f"Estimate({self.hardware.name!r}, {figures})"

    def _grouped(self, keys: Callable[[Entry | LeastWork], Iterable[str]]) -> dict[str, Part]:
        eager: dict[str, float] = defaultdict(float)
        least: dict[str, list[LeastTime]] = defaultdict(list)
        for entry in self.entries:
            for key in keys(entry):
                eager[key] += entry.seconds or 0.0
        for time in self._least:
            for key in keys(time.work):
                least[key].append(time)
        return {key: replace(_part(least[key]), eager_seconds=seconds) for key, seconds in eager.items()}


def part_of(estimate: EstimateData, ops: Collection[str]) -> Part:
    """Return the bounds on some operators together."""
    eager = sum(entry.seconds or 0.0 for entry in estimate.entries if entry.op in ops)
    return replace(_part(time for time in estimate._least if time.work.op in ops), eager_seconds=eager)


def estimate(
    kind: type[_EstimateT],
    report: ReportData,
    hardware: Hardware,
    batch: int | None,
    tokens: int | None,
    mfu: float | None,
    total_tokens: float | None,
) -> _EstimateT:
    """Work out the least time of a report on a device, as an instance of ``kind``. See `Report.on`."""
    for name, value in (("batch", batch), ("tokens", tokens)):
        if value is not None and (type(value) is not int or value < 1):
            raise ReportError(f"{name} must be a whole number, 1 or more, not {value!r}")
    if mfu is not None and not (_is_number(mfu) and 0 < mfu <= 1):
        raise ReportError(f"mfu must be a share of the peak, above 0 and at most 1, such as 0.4; not {mfu!r}")
    if total_tokens is not None and not (_is_number(total_tokens) and 1 <= total_tokens < 1e100):
        raise ReportError(f"total_tokens must be a number, 1 or more, such as 1e12; not {total_tokens!r}")
    if len(report.ranks) > 1:
        raise ReportError("this report adds up several ranks, and a bound is for one device; use one rank's")
    eager = (roofline.eager_entry(entry, report, hardware) for entry in report.entries)
    entries = tuple(entry for entry in eager if entry.seconds)
    read_batch, read_tokens = _batch_and_tokens(report)
    batch = batch or report.setup.batch or read_batch
    tokens = tokens or read_tokens
    if total_tokens and not tokens:
        raise ReportError(
            "a run's length in tokens needs those of one step, and the model's input doesn't show them; "
            "give them in Python, as in report.on(device, tokens=4096, total_tokens=1e12)"
        )
    peak, largest, longest = capacity_of(report, hardware.memory, batch)
    total = int(total_tokens) if total_tokens else None
    result = kind(hardware, entries, peak, batch, tokens, largest, (), longest, mfu, total, report)
    return replace(result, notes=tuple(_notes(result)))


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _part(times: Iterable[LeastTime]) -> Part:
    """Return the bound on some work, whose products may all overlap its reads."""
    group = list(times)
    compute = math.fsum(time.compute for time in group)
    memory = math.fsum(time.memory for time in group)
    if compute > memory:
        return Part(compute, "compute")
    return Part(memory, "memory" if memory else None)


def _batch_and_tokens(report: ReportData) -> tuple[int | None, int | None]:
    """Read the samples and tokens from the main input: token ids if there are any, else the first.

    If the model ran more than once, only steps of one token are known to have had the same size.
    """
    calls = max(report.modules[""].calls, 1) if "" in report.modules else 1
    for text in report.setup.inputs:
        if step := _ONE_TOKEN.fullmatch(text):
            return int(step[1]), int(step[1]) * calls
    inputs = [match for text in report.setup.inputs if (match := _INPUT.fullmatch(text))]
    if not inputs or calls > 1:
        return None, None
    main = next((match for match in inputs if match["name"] == "input_ids"), inputs[0])
    shape = [int(length) for length in main["shape"].split("x")]
    are_ids = len(shape) == 2 and main["dtype"] in ("int64", "int32")
    has_tokens = are_ids or main["name"] == "inputs_embeds"
    batch = shape[0] if len(shape) > 1 else None
    tokens = math.prod(shape[:2]) if has_tokens else None
    return batch, tokens


def _notes(estimate: EstimateData) -> Iterator[str]:
    """Yield what an estimate assumes or leaves out."""
    report, hardware = estimate.report, estimate.hardware
    yield from report.setup.size_notes
    for family in sorted(set(map(family_of, roofline.product_dtypes(report)))):
        if (unit := hardware.unit_for(family)) != family:
            yield f"No {family} rate is known for this device, so this code is taken at its {unit} rate."
    if report.uncounted:
        yield "Uncounted operators add no time here."
    has_experts = any(module.active_params is not None for module in report.modules.values())
    if has_experts and estimate.bound == "memory":
        yield "Tokens that favour the same experts read fewer weights than these, and can beat the bound."
    if estimate.traffic_seconds is None:
        sent = units.size(report.sent_bytes)
        yield f"The device gives no interconnect, so the time to send {sent} to other ranks can't be told."
    if report.backward.calls and not report.optimizer.calls:
        yield "No optimizer ran, so its time and its state are left out."
    if estimate.total_tokens and not report.backward.calls:
        yield "The run is of forward passes alone. To plan training, count with --optimizer."
    if estimate.mfu and estimate.step_seconds == estimate.seconds and estimate.bound == "memory":
        yield "Memory is too slow for that MFU, so a step takes the bound's time."
    if estimate.mfu and estimate.step_seconds < estimate.eager_seconds:
        yield "This code is too slow for that MFU, which would take faster code, such as fused kernels."
    if estimate.total_tokens and (estimate.traffic_seconds or 0.0) > estimate.step_seconds:
        yield "The traffic takes longer than such a step, so this device's link can't keep that pace."
    if report.least_work is None:
        yield (
            "An earlier opcost saved this report without the bytes that any code moves, so that bound is for "
            "the counted products and their weights alone. Count again to get them."
        )
    if report.peak_bytes is not None and report.memory is None:
        yield "This report has no memory by kind, so the largest batch can't be told."
