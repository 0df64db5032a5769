"""Time `accelerate` in a process with an empty cache and then in a second one. Use an idle Linux machine.

The weights are trained ones from the Hugging Face hub, frozen. A time is that of `accelerate` alone, once the
model has loaded and run once. The memory is what the process then holds beyond what it did before. opcost's
modules are compiled to bytecode first, as pip does when it installs them.
"""

import compileall
import gc
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from operator import itemgetter
from pathlib import Path

import torch
import transformers

import opcost
from benchmarks import runner, traffic


def resnet():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return partial(model, torch.randn(1, 3, 224, 224))


def minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        traffic.TEXTS[:8], padding=True, return_tensors="pt"
    )
    return partial(transformers.AutoModel.from_pretrained(name), **tokens)


EXAMPLES = {
    "MiniLM": minilm,
    "ResNet-50": resnet,
    "Whisper-tiny": lambda: traffic.whisper()[1][1],
    "SmolLM2-135M": lambda: traffic.chat()[0],
}


def resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def start(name, cache):
    """Accelerate a model in this process, and return the figures."""
    os.environ["OPCOST_CACHE"] = cache
    example = EXAMPLES[name]()
    with torch.no_grad():
        example()
        memory, began = resident_megabytes(), time.perf_counter()
        result = opcost.accelerate(example, freeze=True)
    seconds = time.perf_counter() - began
    if not result.swaps:
        raise RuntimeError(str(result))
    return {
        "seconds": seconds,
        "added_mb": resident_megabytes() - memory,
        "frozen_mb": result.frozen_bytes / 1e6,
        "graphs": result.explain().count("Graph "),
        "cached": result.cached,
    }


def start_twice(name):
    figures = {}
    with tempfile.TemporaryDirectory() as cache:
        for label in ("first", "restart"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                figures[label] = process.submit(start, name, cache).result()
        figures["disk_mb"] = sum(path.stat().st_size for path in Path(cache).iterdir()) / 1e6
    return figures


def measure(name, rounds):
    """Return the figures of the middle first start and of the middle restart, with the times of all."""
    compileall.compile_dir(Path(opcost.__file__).parent, quiet=1)
    taken = [start_twice(name) for _ in range(rounds)]
    figures = {"disk_mb": taken[0]["disk_mb"]}
    for label in ("first", "restart"):
        starts = sorted((each[label] for each in taken), key=itemgetter("seconds"))
        figures[label] = starts[rounds // 2] | {"all_seconds": [each["seconds"] for each in starts]}
    figures["restart"]["cached"] = all(each["restart"]["cached"] for each in taken)
    return figures


def tables(results):
    rows = []
    for name, figures in results.items():
        first, restart = figures["first"], figures["restart"]
        note = "" if restart["cached"] else " (not cached)"
        times = f"{first['seconds']:.1f} s", f"{restart['seconds']:.1f} s{note}"
        sizes = (f"{size:.0f} MB" for size in (first["added_mb"], restart["added_mb"], restart["frozen_mb"]))
        rows.append([name, str(first["graphs"]), *times, *sizes, f"{figures['disk_mb']:.1f} MB"])
    header = ["Model", "Graphs", "First start", "Restart", "Memory added", "On a restart", "Of that, frozen"]
    return [runner.table([*header, "On disk"], rows)]


if __name__ == "__main__":
    runner.run("startup", __doc__, EXAMPLES, measure, tables, peers=["transformers"], rounds=3)
