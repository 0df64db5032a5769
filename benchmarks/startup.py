"""Time `accelerate` in a process with an empty cache and then in a second one. Use an idle Linux machine.

    python benchmarks/startup.py [MODEL ...] [--on-miss capture]

The weights are trained ones from the Hugging Face hub, frozen. A time is that of `accelerate` alone, once the
model has loaded and run once. The memory is what the process then holds beyond what it did before.
"""

import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import traffic
import transformers

import opcost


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
    "SmolLM2": lambda: traffic.chat()[0],
    "Whisper": lambda: traffic.whisper()[1][1],
}


def resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


@torch.no_grad()
def start(name, on_miss):
    """Accelerate a model in this process, and print the figures."""
    example = EXAMPLES[name]()
    example()
    memory, began = resident_megabytes(), time.perf_counter()
    result = opcost.accelerate(example, freeze=True, on_miss=on_miss)
    figures = {"seconds": time.perf_counter() - began, "megabytes": resident_megabytes() - memory}
    figures |= {"frozen": result.frozen_bytes / 1e6, "graphs": result.explain().count("Graph ")}
    print(json.dumps(figures | {"cached": result.cached, "kept": bool(result.swaps)}))


def row(name, on_miss):
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, name, "--on-miss", on_miss, "--here"]
        run = partial(subprocess.check_output, command, env={**os.environ, "OPCOST_CACHE": cache})
        first, second = (json.loads(run().splitlines()[-1]) for _ in range(2))
        disk = sum(path.stat().st_size for path in Path(cache).iterdir()) / 1e6
    note = "" if second["cached"] else " (not cached)" if first["kept"] else " (no graph was kept)"
    times = f"{first['seconds']:.1f} s", f"{second['seconds']:.1f} s{note}"
    sizes = (f"{size:.0f} MB" for size in (first["megabytes"], second["megabytes"], second["frozen"]))
    return name, str(first["graphs"]), *times, *sizes, f"{disk:.1f} MB"


def main():
    options = traffic.parse_options(__doc__, EXAMPLES, "--here", "start once, in this process")
    if options.here:
        return start(*options.names, options.on_miss)
    print(
        "| Model | Graphs | First start | Restart | Memory added | On a restart | Of that, frozen | On disk |"
    )
    print("|---|" + "--:|" * 7)
    for name in options.names:
        print(f"| {' | '.join(row(name, options.on_miss))} |", flush=True)
    return None


if __name__ == "__main__":
    main()
