"""Time counting a Llama of 70B shape at 4,096 tokens on meta tensors, against torch's FlopCounterMode.

    python -m benchmarks.count_speed

The exit status is 1 unless opcost is at least 3 times as fast in each pass, needs under 1 GB more than the
imports, and takes time in proportion to the number of layers. Memory is measured on Linux and macOS.
"""

import sys
import time
from functools import partial

import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import LlamaConfig, LlamaForCausalLM

import opcost
from opcost.measure.timers import take_turns

TOKENS, LAYERS, REPEATS = 4096, 80, 5
PASSES = {"forward, no_grad": (False, False), "forward": (True, False), "with backward": (True, True)}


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


def best_times(*functions):
    """Return each function's best time and its result. They take turns, so a busy moment slows all alike."""

    def turn(function):
        start = time.perf_counter()
        result = function()
        return time.perf_counter() - start, result

    taken = take_turns(
        [partial(turn, function) for function in functions], lambda runs: len(runs[0]) >= REPEATS
    )
    return [min(runs, key=lambda run: run[0]) for runs in taken]


def peak_megabytes():
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main():
    after_imports = peak_megabytes()
    model, ids = llama(LAYERS)
    with_opcost(model, ids, backward=True)
    megabytes = peak_megabytes() - after_imports
    passed = megabytes < 1000
    print(f"{sum(p.numel() for p in model.parameters()):,} parameters, torch {torch.__version__}")
    print(f"memory above the imports: {megabytes:.0f} MB")

    for name, (grad, backward) in PASSES.items():
        with torch.set_grad_enabled(grad):
            ours, theirs = best_times(*(partial(f, model, ids, backward) for f in (with_opcost, with_torch)))
        passed &= theirs[0] / ours[0] >= 3
        print(
            f"{name:16}  opcost {ours[0]:.2f} s, {ours[1]:,} FLOPs;  "
            f"FlopCounterMode {theirs[0]:.2f} s, {theirs[1]:,} FLOPs;  {theirs[0] / ours[0]:.1f} times"
        )

    depths = LAYERS // 2, LAYERS, LAYERS * 2
    timed = best_times(*(partial(with_opcost, *llama(layers), True) for layers in depths))
    each = {layers: seconds / layers for layers, (seconds, _) in zip(depths, timed, strict=True)}
    print("with backward, for each layer:", ", ".join(f"{1e3 * each[n]:.1f} ms of {n}" for n in depths))
    passed &= each[LAYERS * 2] < 1.5 * each[LAYERS // 2]
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
