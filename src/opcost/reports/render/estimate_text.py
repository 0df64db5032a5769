"""An estimate's answer in words: whether the work fits, how fast it can go, and what that assumes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from opcost.reports import roofline, units
from opcost.reports.estimate import EstimateData, part_of
from opcost.reports.render import summary
from opcost.reports.render.grid import Table
from opcost.reports.report import ReportData

_MOST_ROWS = 8
_Lines = Iterator[tuple[str, str]]


def title(estimate: EstimateData) -> str:
    """Return the heading of an estimate's answer, which names the device."""
    return units.printable(f"On {estimate.hardware.name}: a roofline bound, not a prediction")


def table(estimate: EstimateData) -> Table:
    """Return the table of the operators that are slowest in this code."""
    parts = list(estimate.by_op().items())
    if len(parts) > _MOST_ROWS + 1:
        rest = {op for op, _ in parts[_MOST_ROWS:]}
        parts[_MOST_ROWS:] = [(f"({len(rest)} more)", part_of(estimate, rest))]
    rows = []
    for op, part in parts:
        eager = units.duration(part.eager_seconds), units.percent(part.eager_seconds, estimate.eager_seconds)
        least = units.duration(part.seconds), part.bound or ""
        rows.append((0, (units.printable(summary.short_op(op)), *eager, *least)))
    return Table(("Operator", "This code", "Share", "Any code", "Bound"), tuple(rows))


def headline(estimate: EstimateData) -> list[tuple[str, str]]:
    """Return an estimate's answer as labelled lines."""
    lines = [*_memory(estimate), *_speed(estimate), *_cluster(estimate), *_whole_run(estimate)]
    lines.append(("Assumes", _assumption(estimate)))
    lines += [("Note", note) for note in estimate.notes]
    return [(label, units.printable(text)) for label, text in lines]


def _verdict(estimate: EstimateData) -> str:
    """Return "fits", "fits narrowly" or "does not fit", for an estimate that knows."""
    if estimate.fits_narrowly:
        return "fits narrowly"
    return "fits" if estimate.fits else "does not fit"


def rest_of_headline(report: ReportData, estimates: Sequence[EstimateData]) -> list[tuple[str, str]]:
    """Return a report's headline without the lines that the answers above it have given."""
    given = {line for estimate in estimates for line in headline(estimate)}
    return [line for line in summary.headline(report) if line not in given]


def _memory(estimate: EstimateData) -> _Lines:
    """Yield whether the work fits, and how much more would."""
    peak, memory, report = estimate.peak_bytes, estimate.hardware.memory, estimate.report
    if peak is None or memory is None:
        return
    how = " as a serving engine holds it" if report.cache else ""
    rank = " on each rank" if (report.setup.ranks or 1) > 1 else ""
    text = f"{_verdict(estimate)}: {units.size(peak)} of {units.size(memory)}{rank}{how}"
    if estimate.fits_narrowly:
        text += f", which leaves {units.size(memory - peak)} for the driver and allocator"
    yield "Memory", text
    if report.cache and report.peak_bytes and units.size(report.peak_bytes) != units.size(peak):
        too_much = ", which does not fit" if report.peak_bytes > memory else ""
        yield "", f"this code as written takes {units.size(report.peak_bytes)}{too_much}"
    if estimate.largest_batch is not None:
        most = f"the largest batch that fits is about {estimate.largest_batch:,}"
        yield "", most if estimate.largest_batch else "not even a batch of 1 fits"
    if report.cache is None:
        return
    longest, allowed = estimate.longest_context, report.cache.positions
    if longest and all(layers.window for layers in report.cache.layers) and longest == allowed:
        yield "", "any context fits at this batch, as the cache stops growing"
    elif longest:
        limit = f", though the model allows {allowed:,}" if allowed and allowed < longest else ""
        yield "", f"the longest context that fits at this batch is {units.plural(longest, 'token')}{limit}"
    yield from summary.cache_lines(report.cache)


def _speed(estimate: EstimateData) -> _Lines:
    """Yield one line for the bound on any implementation, and one for that on this code."""
    limit = f", {estimate.bound}-bound" if estimate.bound else ""
    yield "Any code", f"{_at_best(estimate, estimate.seconds)}{limit}"
    yield "This code", f"{_at_best(estimate, estimate.eager_seconds)}, operator by operator"


def _at_best(estimate: EstimateData, seconds: float) -> str:
    rate = _rate(estimate, seconds)
    return f"at least {units.duration(seconds)}" + (f", so at most {rate}" if rate else "")


def _rate(estimate: EstimateData, seconds: float, batches: int = 1) -> str:
    amount, unit = (estimate.tokens, "tokens") if estimate.tokens else (estimate.batch, "samples")
    return f"{units.rate(amount * batches / seconds)} {unit}/s" if amount and seconds else ""


def _cluster(estimate: EstimateData) -> _Lines:
    """Yield the whole cluster's rate, and the time of the traffic between its ranks."""
    setup, sent = estimate.report.setup, estimate.report.sent_bytes
    if (batches := setup.data_ranks or 1) > 1 and (rate := _rate(estimate, estimate.seconds, batches)):
        yield "Cluster", f"at most {rate} on {setup.ranks:,} devices, which run {batches:,} such batches"
    if (seconds := estimate.traffic_seconds) and (link := estimate.hardware.interconnect):
        longer = ", which is longer than the work" if seconds > estimate.seconds else ""
        sending = f"to send {units.size(sent)} at {units.size(link)}/s"
        yield "Traffic", f"at least {units.duration(seconds)} {sending}{longer}"


def _whole_run(estimate: EstimateData) -> _Lines:
    """Yield the step at the MFU that the user expects, and the length of the run that they plan."""
    batches, devices = estimate.report.setup.data_ranks or 1, estimate.report.setup.ranks or 1
    if estimate.mfu:
        rate = _rate(estimate, estimate.step_seconds, batches)
        step = f"a step takes {units.duration(estimate.step_seconds)}"
        unit = roofline.mfu_unit(estimate.report, estimate.hardware)
        peak = f"the {unit} peak of {units.quantity(estimate.hardware.flops[unit])}FLOP/s"
        in_all = f": {rate} in all" if rate else ""
        yield "At MFU", f"at {100 * estimate.mfu:.3g}% of {peak}, {step}{in_all}"
    if estimate.total_tokens and estimate.days is not None and estimate.gpu_hours is not None:
        time = f"{'' if estimate.mfu else 'at least '}{units.whole_or_digits(estimate.days)} days"
        where = f"{units.plural(devices, 'device')}, or {units.whole_or_digits(estimate.gpu_hours)} GPU-hours"
        yield "Run", f"{units.parameters(estimate.total_tokens)} tokens take {time} on {where}"


def _assumption(estimate: EstimateData) -> str:
    work = f"{units.quantity(estimate.macs)} MACs"
    if estimate.dtypes:
        work += f" in {', '.join(estimate.dtypes)}"
    return (
        f"peak rates and perfect fusion for any code: {work}, while {units.size(estimate.bytes)} of weights, "
        "state and inputs move once. Real runs take longer."
    )
