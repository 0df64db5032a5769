"""A report's title and headline in words, which every readable output shares."""

from __future__ import annotations

from opcost.reports import units
from opcost.reports.ceilings import Ceilings
from opcost.reports.least_work import KVCache
from opcost.reports.measurement import Measurement
from opcost.reports.ranks import Traffic
from opcost.reports.report import PHASES, ReportData, Row

_MAX_INPUTS = 4
_WELL_BELOW = 0.8
_NOISY = 0.15


def title(report: ReportData) -> str:
    """The report's title: the model's name, if it has one."""
    return units.printable(report.setup.model or "opcost report")


def setup_line(report: ReportData) -> str:
    """The mode, dtype, device and inputs behind the figures."""
    setup = report.setup
    parts = [part for part in (setup.mode, setup.dtype, setup.device) if part]
    if setup.inputs:
        parts.append(f"input {units.some(setup.inputs, _MAX_INPUTS)}")
    return units.printable(", ".join(parts))


def headline(report: ReportData) -> list[tuple[str, str]]:
    """Labelled lines, with the totals in full so that they can be quoted."""
    lines = [
        ("MACs", _exact(report.macs, units.quantity(report.macs))),
        ("FLOPs", f"{_exact(report.flops, units.quantity(report.flops))}, {report.convention} convention"),
        ("Bytes", f"{units.size(report.bytes)} read and written"),
        ("Params", _exact(report.params, units.parameters(report.params)) + _shares_of_params(report)),
    ]
    if report.unmasked_macs != report.macs:
        lines.insert(1, ("", f"{report.unmasked_macs:,} without masked pairs"))
    lines += _phase_lines(report)
    if report.peak_bytes:
        saved = f", {units.size(report.saved_bytes)} saved for backward" if report.saved_bytes else ""
        lines.append(("Memory", f"{units.size(report.peak_bytes)} at the peak{saved}"))
        if report.memory is not None:
            lines.append(("", ", ".join(f"{kind} {units.size(n)}" for kind, n in report.memory.items() if n)))
    lines += [("Note", note) for note in report.setup.size_notes]
    if report.cache:
        lines += cache_lines(report.cache)
    lines += _traffic_lines(report) + _rank_lines(report)
    if report.measurement:
        lines += _timing_lines(report, report.measurement) + _ceiling_lines(report.measurement.ceilings)
    if report.uncounted:
        listed = ", ".join(f"{op} ({units.plural(calls, 'call')})" for op, calls in report.uncounted.items())
        lines.append(("Uncounted", f"{listed}. The totals leave these out; price them with @opcost.rule."))
    lines += [("Note", note) for note in report.setup.notes if note not in report.setup.size_notes]
    if lacking := _lacking(report):
        lines.append(
            ("Note", f"An earlier opcost saved this report, so it lacks {lacking}. Count again to get them.")
        )
    return [(label, units.printable(text)) for label, text in lines]


def _phase_lines(report: ReportData) -> list[tuple[str, str]]:
    """Return a line for each phase that ran, unless the forward pass is the only one."""
    rows: dict[str, Row] = {phase: getattr(report, phase) for phase in PHASES}
    ran = {phase: row for phase, row in rows.items() if row.calls}
    if ran.keys() == {"forward"}:
        return []
    lines = []
    for phase, row in ran.items():
        text = f"{units.quantity(row.macs)} MACs, {units.quantity(row.flops)} FLOPs"
        if row.seconds:
            text += f", {units.duration(row.seconds)}"
        lines.append((phase.title(), text))
    return lines


def _lacking(report: ReportData) -> str:
    """Name the figures that a report from an earlier release doesn't have."""
    if "opcost" not in report.setup.versions or report.least_work is not None:
        return ""
    newer = "the largest tensors, an engine's cache and the least work of any implementation"
    if report.trainable_params is None:
        return f"memory by kind, trainable and active parameters, modules' shapes, {newer}"
    return newer


def cache_lines(cache: KVCache) -> list[tuple[str, str]]:
    """Return the lines on a key-value cache's size, and on how it grows."""
    held, parts = "", []
    if cache.layers:
        held = f" for {cache.batch:,} x {units.plural(cache.tokens, 'token')} in {cache.dtype}"
        parts.append(f"{cache.bytes_per_token:,} bytes a token")
    if windows := [layers.window for layers in cache.layers if layers.window]:
        lasting = round(sum(layers.bytes_per_token for layers in cache.layers if not layers.window))
        parts.append(f"{lasting:,} past the window of {max(windows):,}")
    if cache.state_bytes:
        parts.append(f"{units.size(cache.state_bytes)} of fixed state a sequence")
    return [("Cache", f"{units.size(cache.bytes)}{held}"), ("", ", ".join(parts))]


def _shares_of_params(report: ReportData) -> str:
    shares = {"trainable": report.trainable_params, "active": report.active_params}
    return "".join(
        f", {units.parameters(n)} {what}"
        for what, n in shares.items()
        if n is not None and n != report.params
    )


def _traffic_lines(report: ReportData) -> list[tuple[str, str]]:
    lines = [("Traffic", f"{units.size(report.sent_bytes)} sent")] if report.collectives else []
    for kind, ranks in sorted({(c.kind, c.group_size) for c in report.collectives}):
        total = Traffic.total(c for c in report.collectives if (c.kind, c.group_size) == (kind, ranks))
        amount = f"{units.size(total.bytes)} in {units.plural(total.calls, 'call')}"
        over = units.plural(ranks, "rank")
        lines.append(("", f"{kind} over {over}: {amount}, {units.size(total.sent_bytes)} sent"))
    return lines


def _rank_lines(report: ReportData) -> list[tuple[str, str]]:
    """Return the summary's lines on how work, memory and traffic vary between the ranks."""
    if not report.ranks:
        return []
    lines = [
        ("Ranks", f"{len(report.ranks):,} added up; the busiest has {report.imbalance:.2f}x the mean FLOPs")
    ]
    for what, amounts, as_text in (
        ("FLOPs", [report.convention.flops(rank.cost) for rank in report.ranks], units.quantity),
        ("memory", [rank.peak_bytes or 0 for rank in report.ranks], units.size),
        ("sent", [rank.sent_bytes for rank in report.ranks], units.size),
    ):
        least, most = (
            f"{as_text(end)} (rank {report.ranks[amounts.index(end)].rank})"
            for end in (min(amounts), max(amounts))
        )
        spread = f"{as_text(amounts[0])} on each" if len(set(amounts)) == 1 else f"from {least} to {most}"
        lines.append(("", f"{what}: {spread}"))
    return lines


def _timing_lines(report: ReportData, measurement: Measurement) -> list[tuple[str, str]]:
    """Return the summary's lines on a profile's time."""
    seconds = measurement.seconds
    overhead = report.overhead_seconds or 0.0
    share = units.percent(abs(overhead), seconds)
    rest = f"framework overhead {units.duration(overhead)} ({share})"
    if overhead < 0:
        rest = f"{share} more than the whole, from noise or observing"
    spread = units.percent(measurement.spread_seconds, seconds)
    runs = units.plural(measurement.repeats, "run")
    rate = units.giga_rate(report.flops, seconds) or 0
    floor, lost = units.duration(report.floor_seconds or 0), units.duration(report.lost_seconds or 0)
    lines = [
        ("Time", f"{units.duration(seconds)} +-{spread} over {runs}, {rate} GFLOP/s"),
        ("", f"operators {units.duration(report.operator_seconds or 0)}, {rest}"),
        ("", f"floor {floor}, lost above it {lost}"),
    ]
    if measurement.spread_seconds > _NOISY * seconds:
        lines.append(("", "the runs vary a lot: on a busy machine, profile with one thread"))
    return lines


def _ceiling_lines(ceilings: Ceilings) -> list[tuple[str, str]]:
    """Return the summary's lines on the machine's best rates."""
    matrix, vector = units.giga_rate(ceilings.matrix_flops, 1), units.giga_rate(ceilings.vector_flops, 1)
    if ceilings.product_flops and ceilings.product_flops < _WELL_BELOW * ceilings.matrix_flops:
        matrix += f" (torch.mm reaches {units.giga_rate(ceilings.product_flops, 1)})"
    if convolution := ceilings.compute_flops.get("convolution"):
        matrix += f", convolution {units.giga_rate(convolution, 1)}"
    bandwidths = ", ".join(
        f"{level.name} {units.giga_rate(level.bytes_per_second, 1)}" for level in ceilings.levels
    )
    return [
        ("Ceilings", f"{ceilings.device}, {units.plural(ceilings.threads, 'thread')}, {ceilings.dtype}"),
        ("", f"matrix {matrix}, vector {vector} GFLOP/s"),
        ("", f"{bandwidths} GB/s"),
    ]


def short_op(op: str) -> str:
    """An operator's name without ATen's namespace, or the start that all of attention's kernels share."""
    return op.removeprefix("aten._scaled_dot_product_").removeprefix("aten.")


def _exact(value: int, rounded: str) -> str:
    return f"{rounded} ({value:,})" if value >= 1000 else rounded
