"""What `opcost.Meter` adds to a training step, when it is read after every step.

"Own time" is the time in the meter's calls over the time between them, in the running loop. "Whole step" is
the ratio of a metered step to a plain one beside it, which would show any indirect cost, and is noisier.
"""

from statistics import median, quantiles
from time import perf_counter

import torch
import torchvision
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

import opcost
from benchmarks import runner


def mlp():
    layers = nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)
    return nn.Sequential(*layers), torch.randn(128, 784)


def gpt2():
    config = GPT2Config(vocab_size=1000, n_embd=128, n_layer=4, n_head=4, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(config), torch.randint(1000, (4, 64))


def resnet():
    return torchvision.models.resnet18(), torch.randn(4, 3, 64, 64)


MODELS = {
    "MLP 784-1024-1024-10, batch 128": mlp,
    "GPT-2, 4 layers of 128, 4x64": gpt2,
    "ResNet-18 4x3x64x64": resnet,
}


def measure(name, rounds):
    model, batch = MODELS[name]()
    optimizer, meter = torch.optim.AdamW(model.parameters(), lr=1e-5), opcost.Meter(model, peak_flops=1e12)

    def train():
        output = model(batch)
        getattr(output, "logits", output).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    def plain():
        start = perf_counter()
        train()
        return perf_counter() - start

    def metered(key=None):
        start = perf_counter()
        with meter.step(batch, key=key):
            inside = plain()
        meter.metrics()
        return perf_counter() - start, inside

    plain()
    metered()
    counted = median(metered(key)[0] for key in range(3))
    pairs = []
    for index in range(rounds):  # Each goes first in turn.
        times = {run: run() for run in (plain, metered)[:: 1 if index % 2 else -1]}
        pairs.append((times[plain], *times[metered]))
    return {
        "step_seconds": median(alone for alone, _, _ in pairs),
        "own_seconds": median(whole - inside for _, whole, inside in pairs),
        "counted_seconds": counted,
        "ratio_quartiles": quantiles((whole / alone for alone, whole, _ in pairs), n=4),
    }


def tables(results):
    rows = []
    for name, figures in results.items():
        step, (low, middle, high) = figures["step_seconds"], figures["ratio_quartiles"]
        own, whole = f"{figures['own_seconds'] * 1e6:.0f} us", f"{middle:.3f} ({low:.3f} to {high:.3f})"
        rows.append([name, runner.milliseconds(step), own, whole, f"{figures['counted_seconds'] / step:.1f}"])
    return [runner.table(["Model", "Step", "Own time", "Whole step (quartiles)", "Counted step"], rows)]


if __name__ == "__main__":
    runner.run("meter_overhead", __doc__, MODELS, measure, tables, rounds=100)
