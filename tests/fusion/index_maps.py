"""Seeded random uses of pad, roll, flip, cat, gather, pools and cumsum, with other work before and after."""

import random

import torch
from torch.nn import functional as F

import opcost
from tests.functional.contract import randn
from tests.fusion.helpers import assert_fuses

INDEX = torch.tensor([[0, 4, 4], [2, 1, 0], [3, 3, 3], [1, 0, 4]])
EACH = {
    "pad": lambda x: F.pad(x, (2, -1, 0, 1), value=0.5).sin(),
    "reflect": lambda x: F.pad(x, (2, 3), "reflect").sin(),
    "replicate": lambda x: F.pad(x, (2, 3), "replicate").sin(),
    "roll": lambda x: x.roll((1, -2), (0, 1)) * x,
    "flip": lambda x: x.flip(1).exp() * x,
    "halves": lambda x: x * 2 + torch.cat([-x[2:], x[:2]]).sin(),
    "cat": lambda x: torch.cat([x, x[:, :2]], 1).sin(),
    "gather": lambda x: x.gather(1, INDEX.to(x.device)).sin(),
    "pool": lambda x: F.avg_pool1d(x, 3, 2, 1, count_include_pad=False).sin(),
    "cumsum": lambda x: x.sin().cumsum(1),
}
"""One use of each, for a tensor of 4 rows and at least 5 columns."""


def pad(rng, shape):
    mode = rng.choice(["constant", "constant", "reflect", "replicate", "circular"])
    count = rng.randint(1, 4) if mode == "constant" else 2
    sizes = [rng.randint(0, min(shape[-back] - 1, 9)) for back in range(1, count + 1) for _ in "lr"]
    if mode == "constant":
        sizes[0] = rng.choice([sizes[0], 40, -(shape[-1] // 2)])
        value = rng.choice([0.0, -1.3])
        return lambda x, y: F.pad(x, sizes, value=value)
    sizes[1] += not any(sizes) and mode != "reflect"
    return lambda x, y: F.pad(x.contiguous() if mode == "circular" else x, sizes, mode)


def roll(rng, shape):
    dims = rng.sample(range(-4, 0), rng.randint(1, 3))
    shifts = [rng.randint(-70, 70) for _ in dims]
    return lambda x, y: x.roll(shifts, dims) - x * y


def flip(rng, shape):
    dims = rng.sample(range(4), rng.randint(1, 3))
    choices = (
        lambda x, y: x.flip(dims) * y,
        lambda x, y: ((x * y).sin().flip(dims) + x).flip(dims[0]),
        lambda x, y: x.softmax(1).flip(dims) * y[:1, :, :1].flip(dims),
        lambda x, y: (x - x.mean(1, keepdim=True).flip(dims)) * F.pad(y, (1, -1)).flip(dims),
    )
    return rng.choice(choices)


def cat(rng, shape):
    dim = rng.randrange(4)
    length = rng.randint(1, shape[dim])
    return lambda x, y: torch.cat([x, y.narrow(dim, 0, length), x.narrow(dim, shape[dim] - 1, 1)], dim)


def gather(rng, shape):
    dim = rng.randrange(4)
    wanted = [rng.choice([size, 1]) if at != dim else rng.randint(2, 40) for at, size in enumerate(shape)]
    index = torch.randint(shape[dim], wanted, generator=torch.Generator().manual_seed(rng.randrange(99)))
    if rng.random() < 0.7:
        index = index.expand([-1 if at == dim else size for at, size in enumerate(shape)])
    return lambda x, y: x.gather(dim, index.to(x.device))


def pool(rng, shape):
    kernel = [rng.randint(1, min(size, 4)) for size in shape[2:]]
    stride, padding = [rng.randint(1, 3) for _ in kernel], [rng.randint(0, size // 2) for size in kernel]
    options = rng.random() < 0.4, rng.random() < 0.5, rng.choice([None, None, 3])
    return lambda x, y: F.avg_pool2d(x, kernel, stride, padding, *options)


def cumsum(rng, shape):
    dim, with_softmax = rng.randrange(4), rng.random() < 0.3
    return lambda x, y: ((x * y).softmax(dim) if with_softmax else x * y).cumsum(dim)


MOVES = pad, roll, flip, cat, gather, pool, cumsum
AFTER = (
    lambda z: z,
    lambda z: z.tanh() * 3,
    lambda z: z.tanh().flatten(1, 2).transpose(0, 1),
    lambda z: z.sin().sum(-1),
    lambda z: z.softmax(1),
    lambda z: z - z.var((1, 2, 3), correction=0, keepdim=True),
    lambda z: z[:, :, -1] * 2,
)


def check(seed, device="cpu"):
    """Results and gradients agree with float64's, and torch runs nothing between the kernels."""
    rng = random.Random(seed)
    shape = [rng.choice(sizes) for sizes in ([1, 2], [1, 3, 12], [1, 2, 7], [1, 5, 37, 70])]
    move, after = MOVES[seed % len(MOVES)](rng, shape), rng.choice(AFTER)
    layout = rng.choice([torch.contiguous_format, torch.channels_last])
    x, y = (randn(*shape, seed=seed + at).to(device, memory_format=layout) for at in range(2))
    dtype = rng.choice([torch.float32, torch.float32, torch.float64, torch.bfloat16])

    def function(x, y):
        return after(move(x, y))

    assert_fuses(function, x, y, dtype=dtype)
    assert "plain torch" not in opcost.fuse(function).explain(x, y)
