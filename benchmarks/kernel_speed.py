"""Time the CPU kernels against eager torch, torch.compile, ONNX Runtime and torch on huge pages.

    python benchmarks/kernel_speed.py [NAME ...] [--shape 512x3072] [--dtype float32] [--threads 1]

Each case goes into benchmarks/results/kernels.csv as it is measured, replacing its older figures.
benchmarks/kernel_tables.py turns that file into the tables and the chart of docs/benchmarks.md.
"""

import argparse
import csv
import itertools
import warnings
from pathlib import Path

import kernel_peers
import torch

from opcost.benchmark.cases import CASES
from opcost.benchmark.timing import KernelBenchmark, time_in_turns

RESULTS = Path(__file__).parent / "results" / "kernels.csv"
NAMES = list(CASES)[: list(CASES).index("users_norm") + 1]
SHAPES = ["1x768", "128x768", "512x3072", "257x252x192"]
KEY = ["name", "shape", "dtype", "threads", "mode"]
CONTENDERS = ["opcost", "eager", "compile", "onnxruntime", "huge_pages", "floor"]
COLUMNS = KEY + [f"{name}_{part}" for name in CONTENDERS for part in ("us", "spread")]


def measure(cell, huge_pages):
    operands = cell.operands()
    contenders = cell.alternatives(operands) | {
        "compile": kernel_peers.compiled(cell, operands),
        "onnxruntime": kernel_peers.onnx_runtime(cell, operands),
        "huge_pages": huge_pages.contender(cell),
    }
    present = {name: contender for name, contender in contenders.items() if contender}
    row = {}
    for name, timing in time_in_turns(present, rounds=5, pause=torch.get_num_threads() > 1).items():
        row |= {
            f"{name}_us": f"{timing.median * 1e6:.4g}",
            f"{name}_spread": f"{timing.spread / timing.median:.3f}",
        }
    return row


def load(path=RESULTS):
    if not path.exists():
        return {}
    with path.open(newline="") as file:
        return {tuple(row[key] for key in KEY): row for row in csv.DictReader(file)}


def save(rows, path):
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows[key] for key in sorted(rows))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=NAMES, metavar="NAME")
    parser.add_argument("--shape", nargs="+", default=SHAPES)
    parser.add_argument("--dtype", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--threads", nargs="+", default=["1", "2"])
    parser.add_argument("--mode", nargs="+", default=["forward", "backward"], choices=["forward", "backward"])
    parser.add_argument("--output", type=Path, default=RESULTS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    rows = load(options.output)
    with kernel_peers.HugePages() as huge_pages:
        for threads, dtype, mode, shape, name in itertools.product(
            options.threads, options.dtype, options.mode, options.shape, options.names
        ):
            torch.set_num_threads(int(threads))
            key = (name, shape, dtype, threads, mode)
            row = measure(
                KernelBenchmark(name, tuple(map(int, shape.split("x"))), dtype, mode == "backward"),
                huge_pages,
            )
            rows[key] = dict(zip(KEY, key, strict=True)) | row
            save(rows, options.output)
            ours = float(row["opcost_us"])
            ratios = [
                f"{peer} {float(row[f'{peer}_us']) / ours:.2f}"
                for peer in CONTENDERS[1:]
                if f"{peer}_us" in row
            ]
            print(*key, f"{ours:g} us:", ", ".join(ratios), flush=True)


if __name__ == "__main__":
    main()
