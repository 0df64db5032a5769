"""Time fused layers, losses and optimizers against eager torch and torch.compile. Use an idle machine."""

from functools import partial

import torch
from torch.nn import functional as F

import opcost
from benchmarks import runner
from opcost import functional
from opcost.benchmark.timing import time_in_turns, timed


def with_backward(function, *operands):
    wanted = [x for x in operands if x.requires_grad]
    incoming = torch.randn_like(function(*operands))
    return lambda: torch.autograd.grad(function(*operands), wanted, incoming)


def forward(function, *operands):
    return partial(function, *operands)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def cross_entropy():
    logits, targets = leaf(2048, 32000), torch.randint(32000, (2048,))
    return with_backward, functional.cross_entropy, F.cross_entropy, (logits, targets)


def batch_norm_relu():
    def layer(x, mean, var, weight, bias):
        return F.batch_norm(x, mean, var, weight, bias, training=True).relu()

    operands = leaf(32, 64, 56, 56), torch.zeros(64), torch.ones(64), leaf(64), leaf(64)
    return with_backward, opcost.fuse(layer), layer, operands


def _rotate(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat((-b, a), -1) * sin


def _rotary_operands():
    angles = torch.randn(512, 32).repeat(1, 2)
    return leaf(8, 12, 512, 64), angles.cos(), angles.sin()


def rotary_embedding():
    def ours(x, cos, sin):
        return functional.rotary_embedding(x, cos[:, :32], sin[:, :32])

    return with_backward, ours, _rotate, _rotary_operands()


def rotary_as_llama_writes_it():
    return with_backward, opcost.fuse(_rotate), _rotate, _rotary_operands()


def adamw_step():
    def step(weight, gradient, mean, square, rate, correction):
        weight.mul_(1 - 1e-5)
        mean.lerp_(gradient, 0.1)
        square.mul_(0.999).addcmul_(gradient, gradient, value=0.001)
        weight.sub_(rate * mean / (square.sqrt() / correction + 1e-8))

    state = [torch.rand(1024, 4096) for _ in range(4)]
    return forward, opcost.fuse(step), step, (*state, torch.tensor(1e-3), torch.tensor(0.9))


def _fused_with_backward(function, *operands):
    return with_backward, opcost.fuse(function), function, operands


def token_shift():
    return _fused_with_backward(
        lambda x, mix: F.pad(x, (0, 0, 1, -1)).lerp(x, mix), leaf(8, 512, 768), leaf(768)
    )


def pooling_mixer():
    return _fused_with_backward(
        lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False) - x, leaf(8, 64, 56, 56)
    )


def running_sum():
    return _fused_with_backward(lambda x: x.sigmoid().cumsum(1), leaf(8, 512, 768))


def reflection_pad():
    return _fused_with_backward(lambda x: F.pad(x, (1, 1, 1, 1), "reflect") * 2, leaf(8, 64, 56, 56))


def gather():
    index = torch.randint(768, (8, 512, 256))
    return _fused_with_backward(lambda x, index: x.gather(-1, index) * 2, leaf(8, 512, 768), index)


LAYERS = {
    "`cross_entropy`, 2048x32000": cross_entropy,
    "Batch norm and ReLU, 32x64x56x56": batch_norm_relu,
    "`rotary_embedding`, 8x12x512x64": rotary_embedding,
    "The same as Llama's code writes it": rotary_as_llama_writes_it,
    "An AdamW step, 1024x4096": adamw_step,
    "RWKV's token shift, 8x512x768": token_shift,
    "PoolFormer's mixer, 8x64x56x56": pooling_mixer,
    "Running sums of a sigmoid, 8x512x768": running_sum,
    "A reflecting pad, scaled, 8x64x56x56": reflection_pad,
    "A gather of 256 a row, scaled, 8x512x768": gather,
}


def measure(name, rounds):
    call, ours, plain, operands = LAYERS[name]()
    functions = {"opcost": ours, "eager": plain, "compile": torch.compile(plain, dynamic=False)}
    calls = {label: timed(call(function, *operands)) for label, function in functions.items()}
    return runner.summarise(time_in_turns(calls, rounds))


def tables(results):
    rows = []
    for name, figures in results.items():
        ours = figures["opcost"]["seconds"]
        speedups = [runner.ratio(figures[peer]["seconds"] / ours) for peer in ("eager", "compile")]
        rows.append([name, runner.milliseconds(ours), *speedups])
    return [runner.table(["Layer", "opcost", "Over eager", "Over Inductor"], rows)]


if __name__ == "__main__":
    torch.set_num_threads(1)
    runner.run("layer_speed", __doc__, LAYERS, measure, tables, rounds=7)
