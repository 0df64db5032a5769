"""Count the same models with opcost, thop, fvcore, DeepSpeed and torch, and print a Markdown table.

    python -m benchmarks.other_counters

Every model runs on the CPU, in eval mode, with gradients off. Each tool's figure is printed as it gives it.
"""

import copy
import logging
import warnings
from importlib.metadata import version

import thop
import torch
import torch.nn.functional as F
import torchvision
import transformers
from deepspeed.profiling.flops_profiler import FlopsProfiler
from fvcore.nn import FlopCountAnalysis
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import opcost

R = torch.randn


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Gpt2(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))

    def forward(self, ids):
        return self.model(ids).logits


def cases():
    """Yield the name, model and inputs of each row of the table."""
    yield "`Linear(4, 8)` on 1x5x4", nn.Linear(4, 8), (R(1, 5, 4),)
    yield "`a * b`, 2x3x4 and 4", Function(lambda a, b: a * b), (R(2, 3, 4), R(4))
    yield "`SiLU` on 100", nn.SiLU(), (R(100),)
    yield "`LayerNorm(8)` on 4x8", nn.LayerNorm(8), (R(4, 8),)
    yield "`ConvTranspose2d(2, 3, 2, 2)` on 1x2x4x4", nn.ConvTranspose2d(2, 3, 2, 2), (R(1, 2, 4, 4),)
    yield (
        "Attention on 1x2x8x4",
        Function(lambda q: F.scaled_dot_product_attention(q, q, q)),
        (R(1, 2, 8, 4),),
    )
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    yield "`TransformerEncoderLayer(8, 2, 16)` on 1x4x8", layer, (R(1, 4, 8),)
    yield "`LSTM(4, 8)` on 3x1x4", nn.LSTM(4, 8), (R(3, 1, 4),)
    yield "Complex 4x4 @ 4x4", Function(lambda z: z @ z), (R(4, 4, dtype=torch.complex64),)
    for name in ("resnet50", "efficientnet_b0", "vit_b_16"):
        yield f"`{name}`, 224x224", torchvision.models.get_model(name), (R(1, 3, 224, 224),)
    yield "GPT-2, 128 tokens", Gpt2(), (torch.zeros(1, 128, dtype=torch.int64),)


def with_opcost(model, inputs):
    report = opcost.count(model, inputs, strict=True)
    return report.macs, report.flops


def with_thop(model, inputs):
    return [thop.profile(copy.deepcopy(model), inputs, verbose=False)[0]]  # It leaves buffers on the model.


def with_fvcore(model, inputs):
    return [FlopCountAnalysis(model, inputs).total()]


def with_deepspeed(model, inputs):
    profiler = FlopsProfiler(model)
    profiler.start_profile()
    try:
        model(*inputs)
        return profiler.get_total_macs(), profiler.get_total_flops()
    finally:
        profiler.end_profile()


def with_torch(model, inputs):
    with FlopCounterMode(display=False) as counter:
        model(*inputs)
    return [counter.get_total_flops()]


COLUMNS = {
    with_opcost: ["opcost MACs", "opcost FLOPs"],
    with_thop: ["thop"],
    with_fvcore: ["fvcore"],
    with_deepspeed: ["DeepSpeed MACs", "DeepSpeed FLOPs"],
    with_torch: ["torch"],
}


def cells(tool, model, inputs):
    """Return one tool's figures for a model as text, or the name of the error that it raises."""
    try:
        with torch.no_grad():
            return [f"{int(figure):,}" for figure in tool(model.eval(), inputs)]
    except Exception as error:
        return [type(error).__name__] * len(COLUMNS[tool])


def depthwise_training_step():
    """Count a depthwise convolution's MACs with both gradients, by the two tools that count backward."""
    layer, x = nn.Conv2d(8, 8, 3, groups=8), R(1, 8, 6, 6, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        layer(x).sum().backward()
    return opcost.count(layer, x, backward=True).macs, counter.get_total_flops() // 2


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(
        ", ".join(f"{name} {version(name)}" for name in ("thop", "fvcore", "deepspeed", "torch")), end="\n\n"
    )
    headings = [heading for headings in COLUMNS.values() for heading in headings]
    print("| Model | " + " | ".join(headings) + " |\n|---|" + "--:|" * len(headings))
    for name, model, inputs in cases():
        print(f"| {name} | " + " | ".join(c for tool in COLUMNS for c in cells(tool, model, inputs)) + " |")
    ours, theirs = depthwise_training_step()
    print(f"\nConv2d(8, 8, 3, groups=8) on 1x8x6x6, both gradients: opcost {ours:,} MACs, torch {theirs:,}")


if __name__ == "__main__":
    main()
