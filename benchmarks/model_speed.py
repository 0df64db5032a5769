"""Time eager torch, opcost, Inductor, ONNX Runtime and OpenVINO on whole models. Use an idle Linux machine.

To hold all to AVX2, set OPCOST_CPU=avx2, ATEN_CPU_CAPABILITY=avx2, ONEDNN_MAX_CPU_ISA=AVX2 and
MKL_ENABLE_INSTRUCTIONS=AVX2. ONNX Runtime has no such setting.
"""

import os
import tempfile
from functools import partial
from statistics import geometric_mean, median

import numpy as np

from benchmarks import runner
from benchmarks.model_peers import CONTENDERS, OURS, PEERS, export
from benchmarks.models import MODELS
from benchmarks.workers import THREADS, race, started

TOLERANCE = 1e-3  # of an output's distance from eager's, relative to its length
FROZEN, ONE_THREAD = "opcost frozen", "opcost frozen, one thread"


def on_one_thread(worker):
    worker.ask(1)
    seconds = worker.ask()
    worker.ask(THREADS)
    return seconds


def measure(name, rounds):
    """Time each contender on one model, and check its output."""
    with tempfile.TemporaryDirectory() as folder:
        export(name, folder)
        with started({label: (setup, (name, folder)) for label, setup in CONTENDERS.items()}) as workers:
            turns = {label: worker.ask for label, worker in workers.items()}
            turns[ONE_THREAD] = partial(on_one_thread, workers[FROZEN])
            figures = runner.summarise(race(turns, rounds))
            memory = {label: worker.ask("memory") for label, worker in workers.items()}
    expected = workers["eager"].result
    for label, worker in workers.items():
        error = float(np.linalg.norm(worker.result - expected) / np.linalg.norm(expected))
        if not error < TOLERANCE:
            raise RuntimeError(f"{label}'s output for {name} differs from eager's by {error:.1e}")
        figures[label] |= {"first_seconds": worker.first_seconds, "peak_mb": memory[label], "error": error}
    return figures


def speedups(figures):
    """Return a model's ratios, in the order of the table's columns."""
    seconds = {label: each["seconds"] for label, each in figures.items()}
    over_eager = [seconds["eager"] / seconds[label] for label in (*OURS, *PEERS)]
    fastest_peer = min(seconds[peer] for peer in PEERS)
    return [*over_eager, fastest_peer / seconds[FROZEN], seconds[ONE_THREAD] / seconds[FROZEN]]


def tables(results):
    rows = [
        [name, runner.milliseconds(figures["eager"]["seconds"]), *map(runner.ratio, speedups(figures))]
        for name, figures in results.items()
    ]
    columns = zip(*map(speedups, results.values()), strict=True)
    rows.append(["Geometric mean", "", *(runner.ratio(geometric_mean(column)) for column in columns)])
    header = ["Model", "Eager", *OURS, *PEERS, "Frozen over the fastest peer", "Two threads over one"]

    def medians(key):
        return [median(figures[label][key] for figures in results.values()) for label in CONTENDERS]

    costs = [
        ["First call", *(f"{seconds:.3g} s" for seconds in medians("first_seconds"))],
        ["Peak memory", *(f"{size:.0f} MB" for size in medians("peak_mb"))],
    ]
    return [
        runner.table(header, rows),
        runner.table(["Median over the models", "Eager", *OURS, *PEERS], costs),
    ]


if __name__ == "__main__":
    # A first call includes compiling. The models share Inductor's cache, so it probes the compiler only once.
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"OPCOST_CACHE": "off", "TORCHINDUCTOR_CACHE_DIR": cache}
        runner.run("model_speed", __doc__, MODELS, measure, tables, peers=("onnxruntime", "openvino"))
