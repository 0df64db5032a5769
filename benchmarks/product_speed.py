"""Time the CPU's products, convolutions and attention against torch's, on layers of common models.

    python benchmarks/product_speed.py [--threads 1] [matmul] [decode] [convolution] [attention]

Each call gets weights that no cache holds, as a layer of a whole model does. A figure is the lower quartile
of the repeats, which take turns. It prints Markdown tables.
"""

import argparse
import math
import time

import torch
import torch.nn.functional as F

from opcost.backends.cpu import products
from opcost.backends.cpu.launch import JobLaunch
from opcost.compiler.activations import silu
from opcost.compiler.program import Program, dense_spec

REPEATS = 15
POOL_BYTES = 2**29
# m, k, n
MATMULS = [(16, 384, 1536), (16, 1536, 384), (128, 768, 3072), (128, 3072, 768), (1024, 384, 1536)]
DECODES = [(1, 576, 1536), (1, 1536, 576), (1, 576, 49152)]
# in channels, out channels, groups, size, kernel, stride, whether SiLU follows
CONVOLUTIONS = [
    (3, 64, 1, 224, 7, 2, False),
    (64, 256, 1, 56, 1, 1, False),
    (2048, 512, 1, 7, 1, 1, False),
    (64, 64, 1, 56, 3, 1, False),
    (256, 256, 1, 14, 3, 1, False),
    (256, 256, 1, 28, 3, 2, False),
    (512, 512, 1, 7, 3, 1, False),
    (16, 96, 1, 112, 1, 1, True),
    (144, 144, 144, 56, 3, 1, True),
    (672, 672, 672, 14, 5, 1, True),
    (96, 96, 96, 56, 7, 1, False),
]
# batch, heads, key heads, queries, keys, width, causal
ATTENTIONS = [
    (8, 12, 12, 128, 128, 32, False),
    (1, 12, 12, 128, 128, 64, True),
    (1, 12, 12, 197, 197, 64, False),
    (1, 6, 6, 1500, 1500, 64, False),
    (1, 9, 3, 1, 2000, 64, False),
]


class ColdWeights:
    """Hands out successive stretches of a pool that is larger than the caches."""

    def __init__(self):
        # Random bfloat16 values are, in pairs, also ordinary float32 values.
        self.pool, self.end = (torch.randn(2**20) / 20).bfloat16().repeat(POOL_BYTES // 2**21), 0

    def like(self, weight):
        count = -(-weight.nbytes // 4096) * 2048
        start = self.end if self.end + count <= len(self.pool) else 0
        self.end = start + count
        return self.pool[start : self.end].view(weight.dtype).as_strided(weight.shape, weight.stride())


def race(contenders, cold):
    """The seconds for each (function, weight). A single thread is timed by its own CPU time."""
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    times = [[] for _ in contenders]
    for _ in range(REPEATS):
        for (run, weight), taken in zip(contenders, times, strict=True):
            given = None if weight is None else cold.like(weight)
            start = clock()
            run(given)
            taken.append(clock() - start)
    return [sorted(taken)[REPEATS // 4] for taken in times]


def matrix(tensor):
    return products.StridedOperand(str(tensor.dtype).removeprefix("torch."), tensor.stride())


def biased(bias, out, activate=False):
    slots = (dense_spec("float32", (0,)), dense_spec(matrix(bias).dtype, (0,)))
    total = slots[0].leaf(0) + slots[1].leaf(1)
    program = Program(slots, slots[1:], (silu(total) if activate else total,))
    return products.BoundEpilogue(products.Epilogue(program, 1), (), [bias.stride(), out.stride()])


def bound(job, x, bias, out):
    launch = JobLaunch(job, [])
    return lambda weight: launch([x, weight, bias], [out])


def matmul(m, k, n, dtype):
    x, bias, out = (torch.randn(shape, dtype=dtype) for shape in ((1, m, k), (n,), (1, m, n)))
    linear, expanded = torch.zeros(n, k, dtype=dtype), bias.expand_as(out)
    weights = products.pack_matmul_weight(linear.T), linear.T[None], linear.T.contiguous()[None]
    for weight in weights:
        group = products.WeightGroup(n, [matrix(weight)], weight is weights[0], biased(expanded, out))
        yield bound(products.matmul_job(1, m, k, matrix(x), [group]), x, bias, out), weight
    yield (lambda weight: F.linear(x, weight, bias)), linear


def convolution(channels, columns, groups, size, kernel, stride, activate):
    pairs = [(value, value) for value in (size, kernel, stride, kernel // 2, 1)]
    shape = products.ConvolutionShape(1, channels, columns, groups, *pairs)
    x, out = (
        torch.randn(1, *hw, c).permute(0, 3, 1, 2)
        for c, hw in ((channels, shape.size), (columns, shape.out_size))
    )
    plain, bias = torch.zeros(columns, channels // groups, kernel, kernel), torch.randn(columns)
    tail = biased(bias[:, None, None].expand_as(out), out, activate)
    for weight in (products.pack_convolution_weight(plain, groups), plain):
        job = products.convolution_job(shape, matrix(x), matrix(weight), weight is not plain, tail)
        yield bound(job, x, bias, out), weight

    def eager(weight):
        y = F.conv2d(x, weight, bias, stride, kernel // 2, 1, groups)
        return F.silu(y, inplace=True) if activate else y

    yield eager, plain.contiguous(memory_format=torch.channels_last)


def attention(batch, heads, key_heads, queries, keys, width, causal):
    shape = products.AttentionShape(batch, heads, key_heads, queries, keys, width, width, width**-0.5, causal)
    sizes = (queries, heads), (keys, key_heads), (keys, key_heads), (queries, heads)
    *inputs, out = (torch.randn(batch, *size, width).transpose(1, 2) for size in sizes)
    launch = JobLaunch(products.attention_job(shape, *map(matrix, inputs), matrix(out), None), [])
    yield (lambda _: launch(inputs, [out])), None
    yield (lambda _: F.scaled_dot_product_attention(*inputs, is_causal=causal, enable_gqa=True)), None


def matmul_rows(cold):
    yield "M, K, N (GFLOP/s)", "Packed", "Stored N x K", "Stored K x N", "torch"
    for dtype, shapes in ((torch.float32, MATMULS), (torch.bfloat16, MATMULS[2:3])):
        for sizes in shapes:
            times = race(list(matmul(*sizes, dtype)), cold)
            yield label(sizes, dtype), *(f"{2 * math.prod(sizes) / t / 1e9:.0f}" for t in times)


def decode_rows(cold):
    yield "M, K, N (GB/s of weights)", "Packed", "Stored N x K", "Stored K x N", "torch"
    for dtype in (torch.float32, torch.bfloat16):
        for sizes in DECODES:
            times = race(list(matmul(*sizes, dtype)), cold)
            yield label(sizes, dtype), *(f"{math.prod(sizes) * dtype.itemsize / t / 1e9:.0f}" for t in times)


def label(sizes, dtype):
    return ", ".join([*map(str, sizes), str(dtype).removeprefix("torch.")])


def convolution_rows(cold):
    yield "Convolution (microseconds)", "Packed", "Unpacked", "torch, channels last"
    for layer in CONVOLUTIONS:
        channels, columns, groups, size, kernel, stride, activate = layer
        notes = ", stride 2" * (stride == 2) + ", depthwise" * (groups > 1) + ", SiLU" * activate
        name = f"{kernel}x{kernel}, {channels} to {columns}, {size}x{size}{notes}"
        yield name, *(f"{t * 1e6:,.0f}" for t in race(list(convolution(*layer)), cold))


def attention_rows(cold):
    yield "Batch, heads, key heads, queries, keys, width (microseconds)", "opcost", "torch"
    for layer in ATTENTIONS:
        name = ", ".join(map(str, layer[:-1])) + ", causal" * layer[-1]
        yield name, *(f"{t * 1e6:,.0f}" for t in race(list(attention(*layer)), cold))


TABLES = {
    "matmul": matmul_rows,
    "decode": decode_rows,
    "convolution": convolution_rows,
    "attention": attention_rows,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", metavar="table", help=f"any of {', '.join(TABLES)}")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"unknown table {unknown.pop()!r}")
    torch.set_num_threads(options.threads)
    cold = ColdWeights()
    for name in options.tables or TABLES:
        for number, row in enumerate(TABLES[name](cold)):
            print(f"| {' | '.join(row)} |" + ("" if number else "\n" + "|---" * len(row) + "|"), flush=True)
        print()


if __name__ == "__main__":
    main()
