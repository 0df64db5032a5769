"""Reports built by hand, so that the renderers' tests know every figure."""

from dataclasses import replace

from opcost.costs import Cost
from opcost.reports.ceilings import Ceilings, MemoryLevel
from opcost.reports.interface import Report
from opcost.reports.measurement import Finding, Measurement
from opcost.reports.report import Entry, ModuleInfo, Setup
from opcost.reports.swaps import Left, Swap, Swaps

CEILINGS = Ceilings(
    "Test CPU",
    "float32",
    2,
    100e9,
    50e9,
    (MemoryLevel("L1", 1 << 16, 200e9), MemoryLevel("memory", None, 20e9)),
    2e-6,
)
# Markup for HTML, a script element, Rich, Markdown, a spreadsheet and a terminal.
AWKWARD_NAMES = (
    "<img src=x onerror=document.title='run'>".replace(".", "_"),
    "</script><b>bold",
    "[bold red]styled[/]",
    "a|b*c*`d`",
    "=1+1",
    "@SUM(A1)",
    "\x1b[31mred",
    "\N{CJK UNIFIED IDEOGRAPH-5C42}\N{LATIN SMALL LETTER E WITH ACUTE}",
)


def counted(blocks=12, width=1000):
    """Each block has a product of 1,000 x width MACs and a norm of 5,000 operations and 10 roots."""
    modules = {"": ModuleInfo("Net", 0, 1), "blocks": ModuleInfo("ModuleList")}
    entries = []
    for name in (f"blocks.{index}" for index in range(blocks)):
        modules[name] = ModuleInfo("Block", 0, 1)
        modules[f"{name}.norm"] = ModuleInfo("Norm", 20, 1)
        modules[f"{name}.fc"] = ModuleInfo("Linear", width, 1)
        entries += [
            Entry("forward", f"{name}.norm", "aten.var_mean", 1, Cost(0, 5000, {"rsqrt": 10}, 40_000)),
            Entry("forward", f"{name}.fc", "aten.addmm", 1, Cost(1000 * width, bytes=8000)),
            Entry("forward", name, "aten.add", 1, Cost(ops=1000, bytes=12_000)),
        ]
    modules["head"] = ModuleInfo("Linear", 500, 1)
    entries.append(Entry("forward", "head", "aten.addmm", 1, Cost(50_000_000, bytes=2000)))
    setup = Setup("Net", "eval", ("4x10:float32",), "float32", "cpu", {"torch": "2.14.1"})
    return Report(tuple(entries), modules, peak_bytes=123_456, saved_bytes=0, setup=setup)


def profiled(report=None):
    """A var_mean takes 2 ms and anything else 1 ms, over floors of 0.5 ms. The whole takes 4 ms more."""
    report = report or counted()
    entries = tuple(
        replace(
            entry,
            seconds=0.002 if entry.op == "aten.var_mean" else 0.001,
            spread_seconds=0.0001,
            floor_seconds=0.0005,
            bound="compute" if entry.cost.macs else "memory",
            speedup=20.0 if entry.op == "aten.var_mean" else None,
        )
        for entry in report.entries
    )
    first = entries[0].module
    finding = Finding(
        *("aten.var_mean", first, 0.024, 0.006, "Fuse it: measured 20.0x faster."),
        calls=12,
        ops=("aten.var_mean", "aten.sub"),
        modules=(first,),
        shapes=("4x10:float32",),
        source="/home/me/net.py:12",
        code="var, mean = torch.var_mean(x) if a < b else x[i]",
        replacement="@opcost.fuse\ndef chain(x):\n    return x - x.mean()",
        speedup=20.0,
        saved_seconds=0.0228,
    )
    seconds = sum(entry.seconds for entry in entries) + 0.004
    return replace(report, entries=entries, measurement=Measurement(seconds, 0.001, 7, CEILINGS, (finding,)))


def accelerated():
    """A profile after which the model's time was halved."""
    swap = Swap(("blocks.0.norm",), "Norm", 12, 0.024, 0.001, True)
    left = Left("head", "Linear", "it runs aten.addmm", "aten.addmm")
    return replace(profiled(), accelerated=Swaps((swap,), (left,), 0.053, 0.0265, False))


def named(*names):
    """A profile of a model with one child for each name, which is the child's type too."""
    modules = {"": ModuleInfo("Net", 0, 1)} | {name: ModuleInfo(name, 1, 1) for name in names}
    entries = (
        Entry("forward", name, "aten.mm", 1, Cost(10 + index, bytes=8)) for index, name in enumerate(names)
    )
    return profiled(Report(tuple(entries), modules, setup=Setup(model=names[0])))
