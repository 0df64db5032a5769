"""Time the CPU kernels against eager torch, torch.compile, ONNX Runtime and torch on huge pages.

The slow cases add a huge shape, two threads, and bfloat16 at every shape.
"""

import itertools
import warnings
from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

import torch

from benchmarks import kernel_peers, runner
from opcost.benchmark.cases import CASES
from opcost.benchmark.timing import KernelBenchmark, time_in_turns

KERNELS = list(CASES)[: list(CASES).index("users_norm") + 1]
PEERS = {"eager": "Eager", "compile": "Inductor", "onnxruntime": "ONNX Runtime", "huge_pages": "Huge pages"}


class Workload(NamedTuple):
    """What each kernel is timed on."""

    shape: tuple[int, ...]
    dtype: str
    threads: int
    backward: bool

    def __str__(self):
        parts = ["x".join(map(str, self.shape))]
        if self.dtype != "float32":
            parts.append(self.dtype)
        if self.threads > 1:
            parts.append(f"{self.threads} threads")
        parts.append("with backward" if self.backward else "forward")
        return ", ".join(parts)


ROW, SMALL, LARGE, HUGE = (1, 768), (128, 768), (512, 3072), (257, 252, 192)
PASSES = False, True
USUAL = [
    Workload(shape, dtype, 1, backward)
    for shape, dtype in ((ROW, "float32"), (SMALL, "float32"), (LARGE, "float32"), (SMALL, "bfloat16"))
    for backward in PASSES
]
EVERY = list(
    itertools.starmap(
        Workload, itertools.product((ROW, SMALL, LARGE, HUGE), ("float32", "bfloat16"), (1, 2), PASSES)
    )
)


def cases_of(workloads):
    return {f"{kernel} {workload}": (kernel, workload) for workload in workloads for kernel in KERNELS}


def measure(case, rounds, huge_pages):
    kernel, workload = cases_of(EVERY)[case]
    torch.set_num_threads(workload.threads)
    cell = KernelBenchmark(kernel, workload.shape, workload.dtype, workload.backward)
    operands = cell.operands()
    contenders = cell.alternatives(operands)
    contenders["huge_pages"] = huge_pages.contender(cell)
    if onnx_runtime := kernel_peers.onnx_runtime(cell, operands):
        contenders["onnxruntime"] = onnx_runtime
    # Compiling takes most of a run, and on one row torch.compile's time is mostly its guards'.
    if workload.shape != ROW:
        contenders["compile"] = kernel_peers.compiled(cell, operands)
    return runner.summarise(time_in_turns(contenders, rounds, pause=workload.threads > 1))


def speedups(figures):
    """Return each peer's time divided by opcost's, for the peers that ran."""
    return {
        peer: figures[peer]["seconds"] / figures["opcost"]["seconds"] for peer in PEERS if peer in figures
    }


def over_fastest(figures):
    return min(speedups(figures).values())


def summary_row(workload, measured):
    """Return the mean speedups, the losses and the worst case, over the kernels of one workload."""
    cells = [str(workload)]
    for peer in PEERS:
        found = [speedups(figures)[peer] for figures in measured if peer in figures]
        cells.append(runner.ratio(geometric_mean(found)) if found else "")
    least = [over_fastest(figures) for figures in measured]
    losses = f"{sum(value < 1 for value in least)} of {len(least)}"
    return [*cells, runner.ratio(geometric_mean(least)), losses, runner.ratio(min(least))]


def tables(results):
    summary = []
    for workload in dict.fromkeys([*USUAL, *EVERY]):
        if measured := [results[case] for case in cases_of([workload]) if case in results]:
            summary.append(summary_row(workload, measured))
    shown = [workload for workload in USUAL if workload.shape != ROW and workload.dtype == "float32"]
    kernels = []
    for kernel in KERNELS:
        found = [results.get(f"{kernel} {workload}") for workload in shown]
        kernels.append([f"`{kernel}`", *(runner.ratio(over_fastest(each)) if each else "" for each in found)])
    return [
        runner.table(["All kernels, over", *PEERS.values(), "Fastest peer", "Losses", "Worst"], summary),
        runner.table(["Over the fastest peer", *map(str, shown)], kernels),
    ]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with kernel_peers.HugePages() as process:
        runner.run(
            "kernel_speed",
            __doc__,
            cases_of(USUAL),
            partial(measure, huge_pages=process),
            tables,
            peers=["onnxruntime"],
            slow_cases=cases_of(workload for workload in EVERY if workload not in USUAL),
        )
