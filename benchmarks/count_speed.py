"""Time counting a Llama of 70B shape at 4,096 tokens on meta tensors, against torch's FlopCounterMode.

    python benchmarks/count_speed.py

Exits with 1 unless opcost is at least 3 times faster, forward and with backward, in under 1 GB above the
imports, and its time grows linearly with the number of layers. Memory is measured on Linux and macOS.
"""

import sys
import time
from functools import partial

import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import LlamaConfig, LlamaForCausalLM

import opcost

TOKENS, LAYERS, REPEATS = 4096, 80, 3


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


def best_time(function):
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return min(times), result


def peak_megabytes():
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main():
    after_imports = peak_megabytes()
    model, ids = llama(LAYERS)
    ours = {backward: best_time(partial(with_opcost, model, ids, backward)) for backward in (False, True)}
    megabytes = peak_megabytes() - after_imports
    passed = megabytes < 1000
    print(f"{sum(p.numel() for p in model.parameters()):,} parameters, torch {torch.__version__}")
    print(f"memory above the imports: {megabytes:.0f} MB")

    for backward, (seconds, flops) in ours.items():
        their_seconds, their_flops = best_time(partial(with_torch, model, ids, backward))
        passed &= their_seconds / seconds >= 3
        print(
            f"{'with backward' if backward else 'forward':13}  opcost {seconds:.2f} s, {flops:,} FLOPs;  "
            f"FlopCounterMode {their_seconds:.2f} s, {their_flops:,} FLOPs;  {their_seconds / seconds:.1f} times"
        )

    each = {LAYERS: ours[True][0] / LAYERS}
    for layers in (LAYERS // 2, LAYERS * 2):
        each[layers] = best_time(partial(with_opcost, *llama(layers), True))[0] / layers
    print("time for each layer:", ", ".join(f"{1e3 * each[n]:.1f} ms of {n}" for n in sorted(each)))
    passed &= each[LAYERS * 2] < 1.5 * each[LAYERS // 2]
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
