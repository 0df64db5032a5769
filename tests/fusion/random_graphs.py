"""Random functions, shapes and strides, fused and held to torch in float64, values and gradients."""

import random

import torch
from torch.nn import functional as F

import opcost

# Each is well conditioned on ordinary values, so that a wrong result can't hide behind rounding.
UNARY = [
    torch.sigmoid,
    torch.tanh,
    torch.erf,
    torch.neg,
    F.silu,
    F.gelu,
    F.mish,
    F.softplus,
    F.logsigmoid,
    F.elu,
    F.softsign,
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: x.tanh().exp(),
    lambda x: torch.expm1(-x * x),
    lambda x: (x * x + 1).log(),
    lambda x: torch.log1p(x.square()),
    lambda x: (x**2 + 0.5).sqrt(),
    lambda x: torch.rsqrt(x * x + 2),
    lambda x: (x * x + 1) ** -0.3,
    lambda x: 1.5 - x / 3,
    lambda x: x * torch.sigmoid(1.702 * x),
    lambda x: x.clamp(-1.2345, 0.789),
]
BINARY = [
    torch.add,
    torch.mul,
    lambda x, y: x - y,
    lambda x, y: x / (y * y + 1),
    lambda x, y: torch.where(x > 0.123, x, y),
    lambda x, y: torch.maximum(x, y + 0.0371),
    lambda x, y: torch.lerp(x, y, 0.3),
]
REDUCING = [
    lambda x, dims: x.sum(dims, keepdim=True) / 8,
    lambda x, dims: x - x.mean(dims, keepdim=True),
    lambda x, dims: x.var(dims, correction=0, keepdim=True),
    lambda x, dims: (x + 1).square().mean(dims, keepdim=True),
    lambda x, dims: torch.sub(*torch.var_mean(x, dims, correction=0, keepdim=True)),
    lambda x, dims: torch.linalg.vector_norm(x.exp2().tanh(), dim=dims, keepdim=True) / 4,
    lambda x, dims: x - x.logsumexp(dims, keepdim=True),
    lambda x, dims: x.softmax(dims[0]) if len(dims) == 1 else x,
    lambda x, dims: x.log_softmax(dims[0]) if len(dims) == 1 else x,
]
# Rounding can move a maximum of computed values to another element, so these see only inputs.
EXTREMES = [torch.amax, torch.amin]


def random_tensor(rng, shape, generator):
    """With its dimensions in any order in memory, and sometimes with gaps or an offset."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.5 else list(range(len(shape)))
    steps = [rng.choice([1, 1, 1, 1, 2]) for _ in shape]
    offset = rng.choice([0, 0, 1])
    room = torch.randn(
        [shape[at] * steps[at] + offset for at in order], generator=generator, dtype=torch.float64
    )
    back = [order.index(at) for at in range(len(shape))]
    cut = tuple(slice(offset, None, step) for step in steps)
    return lambda dtype, device: room.float().to(device, dtype).permute(back)[cut]


def random_function(rng, inputs, dims):
    steps = []
    for count in range(inputs, inputs + rng.randint(2, 7)):
        kind = rng.choice(
            ["unary", "binary", "binary", "reducing", "reducing", "extreme"][: 6 if dims else 3]
        )
        table = {"unary": UNARY, "binary": BINARY, "reducing": REDUCING, "extreme": EXTREMES}[kind]
        steps.append((kind, rng.choice(table), count - 1 if rng.random() < 0.7 else 0, rng.randrange(count)))
    extra = rng.randrange(inputs, inputs + len(steps)) if rng.random() < 0.4 else None

    def function(*tensors):
        values = list(tensors)
        for kind, step, first, second in steps:
            a, b = values[first], values[second]
            if kind == "reducing":
                values.append(step(a + tensors[0] / 2, dims))
            elif kind == "extreme":
                values.append(a + step(tensors[0], dims, keepdim=True))
            else:
                values.append(step(a) if kind == "unary" else step(a, b))
        last = values[-1] + sum(tensor * tensors[0] for tensor in tensors[1:])
        return (last,) if extra is None else (last, values[extra] * 2)

    return function


def check(seed, device):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape = [rng.choice([1, 2, 3, 5, 8]) for _ in range(rng.randint(1, 4))]
    shape[rng.randrange(len(shape))] = rng.choice([7, 16, 33, 70, 131])
    dims = tuple(at for at in range(len(shape)) if rng.random() < 0.5)
    shapes = [shape]
    for _ in range(rng.randint(0, 2)):
        shapes.append([size if rng.random() < 0.6 else 1 for size in shape][rng.randint(0, len(shape)) :])
    makers = [random_tensor(rng, shape, generator) for shape in shapes]
    function = random_function(rng, len(makers), dims)
    dtype = rng.choice([torch.float32, torch.float32, torch.float64])
    wanted = [at == 0 or rng.random() < 0.8 for at in range(len(makers))]
    incoming = []

    def run(function, dtype, device):
        tensors = [
            make(dtype, device).requires_grad_(flag) for make, flag in zip(makers, wanted, strict=True)
        ]
        results = function(*tensors)
        if not incoming:
            incoming.extend(random_tensor(rng, result.shape, generator) for result in results)
        pairs = [
            (y, make(dtype, device)) for y, make in zip(results, incoming, strict=True) if y.requires_grad
        ]
        leaves = [tensor for tensor in tensors if tensor.requires_grad]
        grads = torch.autograd.grad(
            [y for y, _ in pairs], leaves, [g for _, g in pairs], materialize_grads=True
        )
        return [tensor.detach().cpu() for tensor in (*results, *grads)]

    truth, eager = run(function, torch.float64, "cpu"), run(function, dtype, "cpu")
    for found, true, torchs in zip(run(opcost.fuse(function), dtype, device), truth, eager, strict=True):
        assert (found.shape, found.dtype) == (torchs.shape, torchs.dtype)
        floor = (4e-6 if dtype == torch.float32 else 1e-12) * max(1, true.abs().max())
        assert (found - true).abs().max() <= max(floor, 2 * (torchs - true).abs().max())
