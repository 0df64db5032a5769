"""Time counting a Llama of 70B shape at 4,096 tokens on meta tensors, against torch's FlopCounterMode."""

from functools import partial

import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import LlamaConfig, LlamaForCausalLM

import opcost
from benchmarks import runner
from opcost.measure.timers import HostTimer, compare

TOKENS = 4096
# layers, whether gradients are on, whether backward runs
PASSES = {
    "Forward under `no_grad`": (80, False, False),
    "Forward": (80, True, False),
    "With backward": (80, True, True),
    "With backward, a quarter of the layers": (20, True, True),
}


def llama(layers):
    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=layers,
        num_attention_heads=64,
        num_key_value_heads=8,
        max_position_embeddings=TOKENS,
    )
    with torch.device("meta"):
        return LlamaForCausalLM(config).bfloat16(), torch.zeros(1, TOKENS, dtype=torch.int64)


def with_opcost(model, ids, backward):
    return opcost.count(model, ids, backward=backward, convention="matmul", strict=True).flops


def with_torch(model, ids, backward):
    with FlopCounterMode(display=False) as counter:
        logits = model(ids).logits
        if backward:
            logits.sum().backward()
    model.zero_grad()
    return counter.get_total_flops()


def measure(name, rounds):
    layers, has_gradients, backward = PASSES[name]
    model, ids = llama(layers)
    counters, flops = {"opcost": with_opcost, "torch": with_torch}, {}

    def count(label):
        flops[label] = counters[label](model, ids, backward)

    with torch.set_grad_enabled(has_gradients):
        calls = [partial(count, label) for label in counters]
        timings = compare(calls, HostTimer(), min_rounds=rounds, max_rounds=rounds)
    if flops["opcost"] != flops["torch"]:
        raise RuntimeError(f"the two counts differ: {flops}")
    return runner.summarise(dict(zip(counters, timings, strict=True)))


def tables(results):
    rows = []
    for name, figures in results.items():
        ours, theirs = figures["opcost"]["seconds"], figures["torch"]["seconds"]
        rows.append([name, f"{ours:.2f} s", f"{theirs:.2f} s", runner.ratio(theirs / ours)])
    return [runner.table(["Pass", "opcost", "`FlopCounterMode`", "Speedup"], rows)]


if __name__ == "__main__":
    runner.run("count_speed", __doc__, PASSES, measure, tables, peers=["transformers"])
