"""Measuring this machine as a `Hardware`, for `Report.on("here")`."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from opcost.hardware import memory_bytes
from opcost.profiling.ceilings import matrix_ceiling, measure_ceilings
from opcost.reports.hardware import Hardware, family_of
from opcost.torch_private.dispatch import unobserved

_MEASURABLE = ("bfloat16", "float16", "float32", "float64")


def measure_here(dtypes: Iterable[str] = ()) -> Hardware:
    """Measure the current GPU, or else the CPU at torch's thread count, in float32 and ``dtypes``."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    wanted = {"float32", *map(family_of, dtypes)}.intersection(_MEASURABLE)
    with unobserved():
        ceilings = measure_ceilings(device, torch.float32)
        flops = {name: matrix_ceiling(device, getattr(torch, name)) for name in sorted(wanted)}
    # A bound takes float32 convolutions at the "tf32" rate.
    if device.type == "cuda" and ceilings.convolution_flops:
        flops["tf32"] = ceilings.convolution_flops
    bandwidth = ceilings.levels[-1].bytes_per_second
    return Hardware(ceilings.device, flops, bandwidth, memory_bytes(device), "measured on this machine")
