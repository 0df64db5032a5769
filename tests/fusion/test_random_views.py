"""Random chains of views, cuts and reductions either raise `FuseError` or give torch's result."""

import random
from operator import itemgetter, methodcaller

import pytest
import torch

import opcost
from tests.functional.contract import randn
from tests.fusion.helpers import assert_fuses


def random_step(rng, x, dim):
    """A step that suits a tensor of this shape. Most work along `dim`."""
    size, other, lead = x.shape[dim], rng.randrange(x.dim()), (slice(None),) * dim
    weight = randn(*x.shape[other:], seed=rng.randrange(9)).float()
    start = rng.randrange(size)
    return rng.choice(
        [
            methodcaller("transpose", dim, other),
            methodcaller("unsqueeze", dim),
            methodcaller("flatten", *sorted((dim, other))),
            methodcaller("unflatten", dim, (2 if size % 2 == 0 else 1, -1)),
            methodcaller("repeat", [1 + (at == dim) for at in range(x.dim())]),
            methodcaller("select", dim, start),
            itemgetter((*lead, slice(start, None, rng.choice([1, 2])))),
            lambda x: sum(part.tanh() * (k + 1) for k, part in enumerate(x.chunk(2 - size % 2, dim))),
            lambda x: x * weight.to(x.dtype) + 1,
            lambda x: x * weight.to(x.dtype) + 1,
            lambda x: x - x.mean(dim, keepdim=True) / 2,
            lambda x: x.max(dim).values,
            methodcaller("sum", dim),
            methodcaller("softmax", dim),
        ]
    )


def fuses(seed):
    rng = random.Random(seed)
    x = randn(*(rng.choice([1, 2, 4, 4, 6]) for _ in range(rng.randint(2, 4))), seed=seed)
    steps, y = [torch.square], x
    while len(steps) < 5 and y.dim():
        steps.append(random_step(rng, y, rng.randrange(y.dim())))
        y = steps[-1](y)

    def function(x):
        for step in steps:
            x = step(x)
        return x

    try:
        assert_fuses(function, x)
    except opcost.FuseError:
        return False
    return True


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 600), marks=pytest.mark.sweep)])
def test_random_views(seeds):
    assert sum(map(fuses, seeds)) > len(seeds) * 0.6
