"""The measured ceilings, and `report.on` (the command's `--on`), against the real device.

A rehearsal measures the CPU, and only reports what it would fail a GPU for.
"""

from functools import partial

import torch

import opcost
from opcost.hardware import device_name, memory_bytes
from opcost.measure.timers import HostTimer, compare, timer_for
from opcost.profiling.ceilings import measure_ceilings
from tools.gpu import zoo
from tools.gpu.workers import Skipped

# A measured rate over the maker's. Power limits hold tensor cores well under theirs, and clocks boost above.
LEAST_SHARE, MOST_SHARE = 0.45, 1.15


def listed(device):
    """The table's figures for this device."""
    try:
        return opcost.Hardware.of(device_name(torch.device(device)))
    except opcost.OpcostError:
        raise Skipped(f"the table of devices has no {device_name(torch.device(device))}") from None


def _verdict(found, faults, device):
    assert device == "cpu" or not faults, "; ".join(faults)
    return found | {"faults": faults}


def measured_rates(device):
    """Under torch's default settings, by the names that `Hardware` has for them."""
    wide = measure_ceilings(torch.device(device), torch.float32)
    narrow = measure_ceilings(torch.device(device), torch.float64 if device == "cpu" else torch.bfloat16)
    return {
        "float32": wide.matrix_flops,
        "tf32": wide.convolution_flops,
        narrow.dtype: narrow.matrix_flops,
        "vector": wide.vector_flops,
        **{level.name: level.bytes_per_second for level in wide.levels},
    }


def inconsistencies(rates):
    """What must hold on any GPU."""
    faults = {
        "the vector probe is slower than float32 products, which use the same units": (
            rates["vector"] < 0.85 * rates["float32"]
        ),
        "the L2 probe is no faster than main memory": rates["L2"] < 1.1 * rates["memory"],
    }
    return [text for text, holds in faults.items() if holds]


def departures(rates, memory, hardware):
    """Where measured figures and a `Hardware` disagree."""
    figures = {name: hardware.peak_flops(name) for name in ("float32", "tf32", "bfloat16")}
    figures |= {"vector": figures["float32"], "memory": hardware.bandwidth}
    faults = [
        f"{name} reaches {rates[name] / figure:.0%} of the listed rate"
        for name, figure in figures.items()
        if not LEAST_SHARE <= rates[name] / figure <= MOST_SHARE
    ]
    return faults + [f"it has {memory:,} bytes of memory"] * (not 0.9 <= memory / hardware.memory <= 1.1)


def ceilings(device):
    rates = measured_rates(device)
    return _verdict(rates, inconsistencies(rates), device)


def listed_figures(device):
    hardware, rates = listed(device), measured_rates(device)
    return _verdict(rates, departures(rates, memory_bytes(torch.device(device)), hardware), device)


@torch.no_grad()
def estimate(name, dtype, where, device):
    """No run beats the bound, and a model that runs is said to fit."""
    hardware = listed(device) if where == "listed" else where
    model, x = zoo.build(name, device, device == "cpu", dtype)
    bound = opcost.count(model.eval(), x).on(hardware)
    (timing,) = compare([partial(model, x)], HostTimer(timer_for(torch.device(device)).now))
    assert bound.fits, "the model runs, and is said not to fit"
    # A measured ceiling is one probe's rate, which another kernel may pass by a little.
    too_fast = timing.best < (0.9 if where == "here" else 1) * bound.seconds
    faults = [f"it ran in {timing.best:.3g} s, under its bound of {bound.seconds:.3g} s"] * too_fast
    return _verdict({"bound": bound.seconds, "seconds": timing.best, "limit": bound.bound}, faults, device)


def checks(device, rehearsal):
    found = {"ceilings": partial(ceilings, device), "listed figures": partial(listed_figures, device)}
    return found | {
        f"{name} in {dtype}, on {where}": partial(estimate, name, dtype, where, device)
        for name in zoo.BUILT_IN
        for dtype in (torch.float32, torch.bfloat16)[: 1 if rehearsal else 2]
        for where in ("listed", "here")
    }
