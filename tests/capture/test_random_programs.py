"""Seeded programs of views, writes, reductions and products, which share and overwrite memory at random."""

import random

import pytest
import torch
from torch.nn import functional as F

from tests.capture.helpers import Compiled, assert_agrees, assert_close, gradients

# Each line of code works on tensors of shape (n, 4, 4, 4).
COMPUTING = [
    "{0} + {1}",
    "({0} * {1}).tanh()",
    "{0}.sigmoid()",
    "{0} - {1}.mean({dim}, keepdim=True)",
    "{0}.softmax({dim})",
    "F.layer_norm({0}, (4,))",
    "{0}.clone()",
    "{0}.contiguous()",
    "({0} @ w[0, 0]).sin()",
    "({0} @ {1}).sin()",
    "F.conv2d({0}, w[:, :, :3, :3], padding=1).sin()",
    "F.avg_pool2d({0}, 3, 1, 1)",
    "torch.cat([{0}[:, :1], {1}[:, 1:]], 1)",
    "torch.cat([{0}[..., 2:], -{1}[..., :2]], -1)",
    "{0}.cumsum({dim})",
    "{0}.reshape(-1, 16).flip(1).view(-1, 4, 4, 4)",
    "F.dropout({0}, 0.5)",
    "F.scaled_dot_product_attention({0}, {1}, {1})",
]
VIEWS = [
    "{0}.transpose(1, 3)",
    "{0}.permute(0, 2, 3, 1)",
    "{0}.detach()",
    "{0}[:]",
    "{0}.flatten(1).view_as({0})",
]
WRITES = [
    "{0}.mul_(0.5)",
    "{0}.add_({1} * 1)",
    "{0}.relu_()",
    "{0}[:, 1].sub_(1)",
    "{0}[..., :2].copy_({1}[..., 2:] + 0)",
]


def program(seed, writes):
    """Make a random function. `writes` weights the choice of in-place lines. Its source prints on failure."""
    rng, names, lines = random.Random(seed), ["a", "b"], []
    for number in range(rng.randint(4, 16)):
        family = rng.choice([COMPUTING] * 3 + [VIEWS] + [WRITES] * writes)
        code = rng.choice(family).format(*rng.choices(names[-4:], k=2), dim=rng.randrange(4))
        if family is WRITES:
            lines.append(code)
        else:
            lines.append(f"t{number} = {code}")
            names.append(f"t{number}")
    lines.append(f"return {names[-1]}, {rng.choice(names)}")
    namespace = {"torch": torch, "F": F}
    exec(text := "\n    ".join(["def function(a, b, w):", *lines]), namespace)
    print(text)
    return namespace["function"]


def seeds(in_ci):
    return [pytest.param(seed, marks=() if seed in in_ci else pytest.mark.sweep) for seed in range(300)]


def arguments(batch):
    generator = torch.Generator().manual_seed(batch)
    return [torch.randn(size, 4, 4, 4, generator=generator) for size in (batch, batch, 4)]


@pytest.mark.parametrize("seed", seeds(range(24)))
def test_results_and_effects(seed):
    function = program(seed, writes=2)
    compiled = Compiled(function, dynamic=seed % 3 == 0)
    for batch in (3, 5)[: 1 + (seed % 3 == 0)]:
        assert_agrees(function, *arguments(batch), compiled=compiled)


@pytest.mark.parametrize("seed", seeds([*range(10), 63, 263, 293]))  # These three write to a detached input.
def test_gradients(seed):
    function, outcomes = program(seed, writes=seed % 2), []
    for side in (function, Compiled(function)):
        torch.manual_seed(0)
        leaves = [t.requires_grad_() for t in arguments(3)]
        try:
            results = side(*(t.clone() for t in leaves))
            found = gradients(results, leaves)
        except RuntimeError:
            if side is function:
                pytest.skip("eager torch can't differentiate it")
            raise
        outcomes.append(
            (results, [torch.zeros_like(t) if g is None else g for t, g in zip(leaves, found, strict=False)])
        )
    assert_close(*outcomes[::-1], 1e-3)
