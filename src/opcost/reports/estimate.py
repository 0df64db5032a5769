"""The least time that a report's operators could take on a device, and whether they fit in its memory.

Each operator takes at least as long as the slowest of its products, its other arithmetic and its memory
traffic, each at the device's peak. That is a roofline bound, not a prediction.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from importlib import import_module

from opcost.costs import Convention
from opcost.errors import ReportError
from opcost.reports import units
from opcost.reports.grid import Table
from opcost.reports.hardware import Hardware, HardwareLike, family_of
from opcost.reports.measurement import Bound, main_bound
from opcost.reports.report import Entry, Report, lineage
from opcost.reports.summary import short_op

_MOST_ROWS = 8
_INPUT = re.compile(r"(?:(?P<name>.*)=)?(?P<shape>\d+(?:x\d+)*):(?P<dtype>\w+)")
_ONE_TOKEN = re.compile(r"(?:decoder_)?input_ids=(\d+)x1:int64")


@dataclass(frozen=True)
class Part:
    """The least time of some operators, and what limits most of it."""

    seconds: float
    bound: Bound | None


@dataclass(frozen=True, repr=False)
class Estimate:
    """A lower bound on a report's time on one device."""

    hardware: Hardware  # The device that the bound is for.
    entries: tuple[Entry, ...]  # The report's, each with its least ``seconds`` and its ``bound``.
    peak_bytes: int | None  # The report's peak of tensor memory.
    batch: int | None  # The number of samples in the counted run, if that is known.
    tokens: int | None  # In the whole batch.
    largest_batch: int | None  # 0 if not even one sample fits; None if it can't be told.
    notes: tuple[str, ...] = ()  # Assumptions and warnings, in sentences.

    @property
    def seconds(self) -> float:
        """The least time of one run."""
        return _part(self.entries).seconds

    @property
    def bound(self) -> Bound | None:
        """What limits most of that time: "compute" or "memory"."""
        return main_bound(self.entries)

    @property
    def fits(self) -> bool | None:
        """Whether the peak of tensor memory is within the device's; None if either is unknown."""
        capacity = self.hardware.memory
        return None if capacity is None or self.peak_bytes is None else self.peak_bytes <= capacity

    @property
    def samples_per_second(self) -> float | None:
        """The most that the bound allows."""
        return self.batch / self.seconds if self.batch and self.seconds else None

    @property
    def tokens_per_second(self) -> float | None:
        """The most that the bound allows."""
        return self.tokens / self.seconds if self.tokens and self.seconds else None

    def by_op(self) -> dict[str, Part]:
        """A part for each operator, the slowest first."""
        return dict(
            sorted(self._grouped(lambda entry: [entry.op]).items(), key=lambda item: -item[1].seconds)
        )

    def by_module(self) -> dict[str, Part]:
        """A part for each module that did work, children included."""
        return self._grouped(lambda entry: lineage(entry.module))

    def by_phase(self) -> dict[str, Part]:
        """Return the least time, and what limits it, for each phase, such as "forward"."""
        return self._grouped(lambda entry: [entry.phase])

    def title(self) -> str:
        return units.printable(f"On {self.hardware.name}: a roofline bound, not a prediction")

    def headline(self) -> list[tuple[str, str]]:
        """Labelled lines, as a report's headline has them."""
        limit = f", mostly {self.bound}-bound" if self.bound else ""
        lines = [("Time", f"at least {units.duration(self.seconds)}{limit}")]
        if len(phases := self.by_phase()) > 1:
            lines += [
                ("", f"{name} {units.duration(p.seconds)}, {p.bound}-bound") for name, p in phases.items()
            ]
        rates = {"tokens": self.tokens_per_second, "samples": self.samples_per_second}
        if known := [f"{units.rate(rate)} {what}/s" for what, rate in rates.items() if rate]:
            lines.append(("Rate", f"at most {', '.join(known)}"))
        if self.peak_bytes is not None and self.hardware.memory is not None:
            amounts = f"{units.size(self.peak_bytes)} of {units.size(self.hardware.memory)}"
            lines.append(("Memory", f"{'fits' if self.fits else 'does not fit'}: {amounts}"))
            if self.largest_batch is not None:
                most = f"the largest batch that fits is about {self.largest_batch:,}"
                lines.append(("", most if self.largest_batch else "not even a batch of 1 fits"))
        return lines + [("Note", units.printable(note)) for note in self.notes]

    def table(self) -> Table:
        """The slowest operators."""
        parts, whole = list(self.by_op().items()), self.seconds
        if len(parts) > _MOST_ROWS + 1:
            rest = dict(parts[_MOST_ROWS:])
            parts[_MOST_ROWS:] = [(f"({len(rest)} more)", _part(e for e in self.entries if e.op in rest))]
        rows = (
            (
                units.printable(short_op(op)),
                units.duration(p.seconds),
                units.percent(p.seconds, whole),
                p.bound or "",
            )
            for op, p in parts
        )
        return Table(("Operator", "At least", "Share", "Bound"), tuple((0, cells) for cells in rows))

    def __str__(self) -> str:
        terminal = import_module("opcost.reports.terminal")
        return "\n".join(line.plain for line in terminal.estimate_lines(self, terminal.terminal_width()))

    def __repr__(self) -> str:
        figures = f"seconds={self.seconds:.3g}, bound={self.bound!r}, fits={self.fits}"
        return f"Estimate({self.hardware.name!r}, {figures})"

    def _grouped(self, keys: Callable[[Entry], Iterable[str]]) -> dict[str, Part]:
        groups: dict[str, list[Entry]] = defaultdict(list)
        for entry in self.entries:
            for key in keys(entry):
                groups[key].append(entry)
        return {key: _part(group) for key, group in groups.items()}


def estimate(report: Report, choice: HardwareLike, batch: int | None, tokens: int | None) -> Estimate:
    """Work out the least time of a report on a device, for `Report.on`."""
    for name, value in (("batch", batch), ("tokens", tokens)):
        if value is not None and (type(value) is not int or value < 1):
            raise ReportError(f"{name} must be a whole number, 1 or more, not {value!r}")
    if len(report.ranks) > 1:
        raise ReportError("this report adds up several ranks, and a bound is for one device; use one rank's")
    dtypes = {dtype for entry in report.entries for dtype in _macs_by_dtype(entry, report)}
    if (
        isinstance(choice, str) and choice.strip().lower() == "here"
    ):  # Measuring needs torch, and reports don't.
        choice = import_module("opcost.training.local_hardware").measure_here(dtypes)
    hardware = Hardware.of(choice)
    entries = tuple(entry for e in report.entries if (entry := _bounded(e, report, hardware)).seconds)
    read_batch, read_tokens = _batch_and_tokens(report)
    batch = batch or report.setup.batch or read_batch
    largest = _largest_batch(report, hardware, batch)
    notes = _notes(report, hardware, dtypes)
    return Estimate(hardware, entries, report.peak_bytes, batch, tokens or read_tokens, largest, notes)


def _part(entries: Iterable[Entry]) -> Part:
    group = list(entries)
    return Part(math.fsum(entry.seconds or 0.0 for entry in group), main_bound(group))


def _macs_by_dtype(entry: Entry, report: Report) -> dict[str, int]:
    if not entry.cost.macs:
        return {}
    return dict(entry.macs_by_dtype or {report.setup.dtype or "float32": entry.cost.macs})


def _bounded(entry: Entry, report: Report, hardware: Hardware) -> Entry:
    """Return an entry with the least time that this hardware needs for it, and what bounds that."""
    cost = entry.cost
    needed = 1 - cost.masked_macs / cost.macs if cost.macs else 1  # A kernel can skip what a mask hides.
    products = 0.0
    for dtype, macs in _macs_by_dtype(entry, report).items():
        # torch lets float32 convolutions use TF32 by default, and not matrix products.
        unit = "tf32" if dtype == "float32" and "conv" in entry.op else dtype
        products += 2 * macs / hardware.peak_flops(unit)
    others = (Convention().flops(cost) - 2 * cost.macs) / hardware.peak_flops("float32")
    compute, memory = needed * max(products, others), (cost.bytes or 0) / hardware.bandwidth
    plain = Entry(entry.phase, entry.module, entry.op, entry.calls, cost)
    return replace(plain, seconds=max(compute, memory), bound="compute" if compute > memory else "memory")


def _batch_and_tokens(report: Report) -> tuple[int | None, int | None]:
    """Read from the main input: token ids if there are any, else the first.

    If the model ran more than once, only steps of one token are known to have had the same size.
    """
    calls = max(report.modules[""].calls, 1) if "" in report.modules else 1
    if step := next(filter(None, map(_ONE_TOKEN.fullmatch, report.setup.inputs)), None):
        return int(step[1]), int(step[1]) * calls
    inputs = [match for text in report.setup.inputs if (match := _INPUT.fullmatch(text))]
    if not inputs or calls > 1:
        return None, None
    main = next((match for match in inputs if match["name"] == "input_ids"), inputs[0])
    shape = [int(length) for length in main["shape"].split("x")]
    are_ids = len(shape) == 2 and main["dtype"] in ("int64", "int32")
    has_tokens = are_ids or main["name"] == "inputs_embeds"
    return (shape[0] if len(shape) > 1 else None), (math.prod(shape[:2]) if has_tokens else None)


def _largest_batch(report: Report, hardware: Hardware, batch: int | None) -> int | None:
    """Scale each moment of the run, as the peak of a larger batch may come at another."""
    if hardware.memory is None or not batch or not any(s.batch_bytes for s in report.memory_samples):
        return None
    capacity = int(hardware.memory)
    rooms = [(capacity - s.use.total + s.batch_bytes, s.batch_bytes) for s in report.memory_samples]
    if any(room < 0 for room, _ in rooms):
        return 0
    return min(room * batch // growing for room, growing in rooms if growing)


def _notes(report: Report, hardware: Hardware, dtypes: set[str]) -> tuple[str, ...]:
    """List what an estimate assumes or leaves out."""
    notes = [
        f"No {family} rate is known for this device, so those products are taken at its {unit} rate."
        for family in sorted(set(map(family_of, dtypes)))
        if (unit := hardware.unit_for(family)) != family
    ]
    if report.uncounted:
        notes.append("Uncounted operators add no time here.")
    if report.sent_bytes:
        notes.append(f"The time to send {units.size(report.sent_bytes)} to other ranks is left out.")
    if report.backward.calls and not report.optimizer.calls:
        notes.append("No optimizer ran, so its time and its state are left out.")
    if report.peak_bytes is not None and report.memory is None:
        notes.append("This report has no memory by kind, so the largest batch can't be told.")
    return tuple(notes)
