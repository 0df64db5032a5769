"""`opcost bench`: a table of our kernels against torch's, printed row by row as it is measured."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from difflib import get_close_matches

import torch

from opcost.benchmark.cases import CASES
from opcost.benchmark.timing import KernelBenchmark, time_in_turns
from opcost.errors import OpcostError
from opcost.hardware import device_name
from opcost.loaders.allocation import parse_device
from opcost.loaders.inputs import parse_float_dtype, parse_inputs
from opcost.reports import units

SHAPES = ("128x768", "512x3072")
_ROW = "{:16}{:>14}{:>11}{:>11}{:>10}{:>8}{:>10}"


def _names(given: Sequence[str]) -> list[str]:
    for name in given:
        if name not in CASES:
            close = get_close_matches(name, CASES) or CASES
            raise OpcostError(f"there is no benchmark named {name!r}; try {', '.join(close)}")
    return list(given or CASES)


def _shapes(texts: Sequence[str]) -> list[tuple[int, ...]]:
    specs = parse_inputs(texts or SHAPES)
    if any(spec.dtype or spec.name or not spec.shape or 0 in spec.shape for spec in specs):
        raise OpcostError("--shape takes sizes above 0, such as 512x3072; give the dtype with --dtype")
    return [spec.shape for spec in specs]


def bench(
    names: Sequence[str], shapes: Sequence[str], dtype: str, device: str, backward: bool, threads: int | None
) -> None:
    """Time the named library kernels against torch's at each shape, and print a row for each."""
    dtype, where = parse_float_dtype(dtype), parse_device(device, timed=True)
    cells = [
        KernelBenchmark(name, shape, dtype, backward, str(where))
        for shape in _shapes(shapes)
        for name in _names(names)
    ]
    if threads:
        torch.set_num_threads(threads)
    pool = f", {units.plural(torch.get_num_threads(), 'thread')}" if where.type == "cpu" else ""
    print(f"{device_name(where)}{pool}, torch {torch.__version__}")
    print(f"{dtype}, {'forward with backward' if backward else 'forward'}\n")
    print(_ROW.format("Kernel", "Shape", "opcost", "torch", "Speed-up", "Spread", "Floor"))
    gains = []
    for cell in cells:
        timings = time_in_turns(cell.alternatives(cell.operands()))
        ours, eager = timings["opcost"], timings["eager"]
        gains.append(eager.median / ours.median)
        spread = max(timing.spread / timing.median for timing in (ours, eager))
        shape = "x".join(map(str, cell.shape))
        times = units.duration(ours.median), units.duration(eager.median)
        floor = units.duration(timings["floor"].median)
        row = _ROW.format(cell.name, shape, *times, units.ratio(gains[-1]), f"{spread:.0%}", floor)
        print(row, flush=True)
    print(f"\nGeometric mean: {units.ratio(statistics.geometric_mean(gains))} torch's speed.")
    print("The floor is one copy of the input, or one sum for a reduction.")
