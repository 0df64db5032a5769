"""``--on``: a report's least time on other devices, as estimates, as notes and as a table's columns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from opcost.errors import OpcostError
from opcost.loaders.inputs import parse_mfu, parse_tokens
from opcost.reports.comparison import Comparison
from opcost.reports.comparison.columns import Figure, figure
from opcost.reports.hardware import Hardware, is_here
from opcost.reports.interface import Estimate, Report
from opcost.reports.render import estimate_text


@dataclass(frozen=True)
class Targets:
    """The devices that a command plans for, and the run that it plans on them."""

    devices: tuple[str, ...]
    mfu: float | None
    total_tokens: int | None

    @staticmethod
    def of(devices: Sequence[str], mfu: str | None, tokens: str | None) -> Targets:
        """Parse the options. An unknown name or a bad file raises here, before the long work."""
        if (mfu or tokens) and not devices:
            raise OpcostError(
                f"{'--tokens' if tokens else '--mfu'} plans a run on a device; add one, as in --on h100"
            )
        for device in devices:
            if not is_here(device):
                Hardware.of(device)
        share = None if mfu is None else parse_mfu(mfu)
        total = None if tokens is None else parse_tokens(tokens)
        return Targets(tuple(dict.fromkeys(devices)), share, total)

    def estimate(self, report: Report, device: str) -> Estimate:
        return report.on(device, mfu=self.mfu, total_tokens=self.total_tokens)


def with_notes(report: Report, estimates: Sequence[Estimate]) -> Report:
    """The report with notes for each bound, which is how a JSON file carries them."""
    for bound in estimates:
        lines = estimate_text.headline(bound)
        figures = "; ".join(f"{label} {text}".strip() for label, text in lines if label != "Note")
        report = _noted(report, f"{estimate_text.title(bound)}. {figures}", *_caveats(bound))
    return report


def with_columns(table: Comparison, targets: Targets) -> Comparison:
    """The table with each row's bound on each device, and notes on what the bounds leave out."""
    if not targets.devices:
        return table
    columns: list[Figure] = []
    reports = dict(table.reports)
    for device in targets.devices:
        bounds = {name: targets.estimate(report, device) for name, report in table.reports.items()}
        suffix = f", {device}" if len(targets.devices) > 1 else ""
        columns += (replace(column, title=column.title + suffix) for column in _columns(bounds, device))
        reports = {name: _noted(report, *_caveats(bounds[name])) for name, report in reports.items()}
    remarks = [f"Least times and rates on {', '.join(targets.devices)} are roofline bounds, not predictions."]
    if targets.total_tokens:
        pace = f"an MFU of {100 * targets.mfu:.3g}%" if targets.mfu else "that bound"
        remarks.append(f"Days and GPU-hours are for {targets.total_tokens:,} tokens at {pace}.")
    return replace(table, rows={**table.rows, **reports}, extra=tuple(columns), remarks=tuple(remarks))


def _caveats(bound: Estimate) -> list[str]:
    notes = [note for note in bound.notes if note not in bound.report.setup.notes]
    if bound.fits_narrowly:
        notes.append("It fits narrowly, with under 10% of the memory left for the driver and allocator.")
    return [f"On {bound.hardware.name}: {note}" for note in notes]


def _noted(report: Report, *notes: str) -> Report:
    every = tuple(dict.fromkeys((*report.setup.notes, *notes)))
    return replace(report, setup=replace(report.setup, notes=every))


def _columns(bounds: Mapping[str, Estimate], device: str) -> Iterator[Figure]:
    """Yield a device's columns. A model of text has its rate in tokens, and any other in samples."""
    counted_in = {"tokens" if bound.tokens else "samples" for bound in bounds.values()}
    is_served = any(bound.report.cache for bound in bounds.values())
    is_run = any(bound.total_tokens for bound in bounds.values())
    for name, member, is_default in (
        ("least-time", "seconds", True),
        ("eager-time", "eager_seconds", False),
        ("tokens/s", "tokens_per_second", "tokens" in counted_in),
        ("samples/s", "samples_per_second", "samples" in counted_in),
        ("needs", "peak_bytes", is_served),
        ("fits", "fits", True),
        ("context", "longest_context", False),
        ("days", "days", is_run),
        ("gpu-hours", "gpu_hours", is_run),
    ):
        values = {row: getattr(bound, member) for row, bound in bounds.items()}
        yield figure(name, f"on_{device}_{member}", values, is_default)
