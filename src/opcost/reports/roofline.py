"""The time that counted work takes at a device's peak rates: as the code has it, and at the very least."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from opcost.costs import Convention
from opcost.reports.hardware import Hardware
from opcost.reports.least_work import CACHE_BITS, LeastWork
from opcost.reports.measurement import Bound
from opcost.reports.report import Entry, ReportData


class LeastTime(NamedTuple):
    """The time of some least work's products, and of its bytes. A perfect implementation overlaps the two."""

    work: LeastWork
    compute: float
    memory: float


def product_dtypes(report: ReportData) -> set[str]:
    """Return the dtypes in which a report's products run."""
    return {dtype for entry in report.entries for dtype in macs_by_dtype(entry, report)}


def macs_by_dtype(entry: Entry, report: ReportData) -> dict[str, int]:
    """Return an entry's MACs in each dtype. An entry that names none has the model's."""
    if not entry.cost.macs:
        return {}
    return dict(entry.macs_by_dtype or {report.setup.dtype or "float32": entry.cost.macs})


def eager_entry(entry: Entry, report: ReportData, hardware: Hardware) -> Entry:
    """Return an entry with the time of the slowest of its products, other arithmetic and bytes."""
    cost = entry.cost
    needed = 1 - cost.masked_macs / cost.macs if cost.macs else 1  # A kernel can skip what a mask hides.
    products = 0.0
    for dtype, macs in macs_by_dtype(entry, report).items():
        # torch lets float32 convolutions use TF32 by default, and not matrix products.
        unit = "tf32" if dtype == "float32" and "conv" in entry.op else dtype
        products += 2 * macs / hardware.peak_flops(unit)
    others = (Convention().flops(cost) - 2 * cost.macs) / hardware.peak_flops("float32")
    compute = needed * max(products, others)
    memory = (cost.bytes or 0) / hardware.bandwidth
    bound: Bound = "compute" if compute > memory else "memory"
    return Entry(entry.phase, entry.module, entry.op, entry.calls, cost, max(compute, memory), bound=bound)


def least_work(report: ReportData) -> tuple[LeastWork, ...]:
    """Return a report's least work. Of an older report's, only the products and their weights are known."""
    if report.least_work is not None:
        return report.least_work
    work = []
    for entry in report.entries:
        if not (macs := entry.cost.macs):
            continue
        needed = macs - entry.cost.masked_macs
        by_dtype = {dtype: n * needed // macs for dtype, n in macs_by_dtype(entry, report).items()}
        work.append(LeastWork(entry.phase, entry.module, entry.op, by_dtype, _weights_read(entry, report)))
    return tuple(work)


def _weights_read(entry: Entry, report: ReportData) -> int:
    """Return the bytes of the weights in a forward product, which are at most all that it moved."""
    module, model = report.modules.get(entry.module), report.modules.get("")
    if entry.phase != "forward" or module is None or model is None:
        return 0
    weights = min(module.params * max(model.calls, 1), entry.cost.macs)
    return min(int(weights * CACHE_BITS.get(report.setup.dtype, 0)) // 8, entry.cost.bytes or 0)


def unit_of(dtype: str, report: ReportData, hardware: Hardware) -> str:
    """Return the fastest unit for products in a dtype. The model's own will do for a wider one."""
    return hardware.fastest_unit(dtype, report.setup.dtype or dtype)


def least_times(report: ReportData, hardware: Hardware) -> tuple[LeastTime, ...]:
    """Return the time of each part of a report's least work on a device."""
    works = least_work(report)
    dtypes = {dtype for work in works for dtype in work.macs}
    rates = {dtype: hardware.flops[unit_of(dtype, report, hardware)] for dtype in dtypes}
    times = []
    for work in works:
        compute = sum(2 * macs / rates[dtype] for dtype, macs in work.macs.items())
        times.append(LeastTime(work, compute, work.bytes / hardware.bandwidth))
    return tuple(times)


def seconds_at_full_use(report: ReportData, hardware: Hardware) -> float:
    """Return a step's time at an MFU of 1: the forward and backward products, at their main dtype's rate.

    As is usual, attention counts its whole square, and not the causal half. It doesn't count what a window or
    a selection hides beyond that, nor do experts count the tokens that they aren't sent.
    """
    least = {(work.phase, work.module, work.op): sum(work.macs.values()) for work in least_work(report)}
    total = 0
    for entry in report.entries:
        if entry.cost.macs and entry.phase in ("forward", "backward"):
            needed = least.get((entry.phase, entry.module, entry.op), 0)
            module = report.modules.get(entry.module)
            are_experts = module is not None and module.active_params is not None
            total += needed if are_experts else max(needed, min(entry.cost.macs, 2 * needed))
    return 2 * total / hardware.flops[mfu_unit(report, hardware)]


def mfu_unit(report: ReportData, hardware: Hardware) -> str:
    """Return the unit whose peak an MFU is a share of: that of most forward and backward products."""
    macs: Counter[str] = Counter()
    for entry in report.entries:
        if entry.phase in ("forward", "backward"):
            macs.update(macs_by_dtype(entry, report))
    return hardware.unit_for(max(macs, key=macs.__getitem__, default="float32"))
