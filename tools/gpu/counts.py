"""Operators that only CUDA runs must count what the CPU's do."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import opcost
from tools.gpu.workers import Skipped

ATTENTION = ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"]
LSTMS = {"one layer": {}, "two layers, both ways": {"num_layers": 2, "bidirectional": True}}


def _same_macs(found, on_cpu, forward):
    macs, expected = ([report.forward.macs, report.backward.macs] for report in (found, on_cpu))
    assert not found.uncounted, f"uncounted: {dict(found.uncounted)}"
    assert macs == expected, f"forward and backward MACs are {macs}, and {expected} on the CPU"
    assert macs[0] == forward, f"forward MACs are {macs[0]}, and {forward} by the formula"
    return {"macs": macs, "flops": found.flops, "cpu_flops": on_cpu.flops, "operators": list(found.by_op())}


def attention(backend, causal, device):
    batch, heads, length, width = shape = 2, 4, 128, 64
    function = partial(F.scaled_dot_product_attention, is_causal=causal)

    def operands(device):
        return tuple(torch.randn(shape, dtype=torch.bfloat16, device=device).requires_grad_() for _ in "qkv")

    on_cpu = opcost.count(function, operands("cpu"), backward=True)
    with sdpa_kernel(getattr(SDPBackend, backend)):
        try:
            function(*operands(device)).sum().backward()
        except RuntimeError as error:
            raise Skipped(f"torch can't run it here: {error}") from None
        found = opcost.count(function, operands(device), backward=True)
    return _same_macs(found, on_cpu, 2 * batch * heads * length * length * width)


def lstm(options, device):
    layer, x = nn.LSTM(32, 48, **options), torch.randn(7, 3, 32)
    if device != "cpu" and not torch.backends.cudnn.is_acceptable(x.to(device)):
        raise Skipped("torch has no cuDNN here")
    on_cpu = opcost.count(layer, x, backward=True)
    found = opcost.count(layer.to(device), x.to(device), backward=True)
    return _same_macs(found, on_cpu, 7 * 3 * sum(w.numel() for w in layer.parameters() if w.dim() == 2))


def checks(device, rehearsal):
    found = {
        backend.lower() + ", causal" * causal: partial(attention, backend, causal, device)
        for backend in ATTENTION
        for causal in (False, True)
    }
    return found | {f"lstm, {name}": partial(lstm, options, device) for name, options in LSTMS.items()}
