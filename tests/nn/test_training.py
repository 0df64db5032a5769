"""Tiny models learn the same with our modules as with torch's."""

import pytest
import torch
from torch import nn

import opcost


class Block(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.first, self.second, self.softmax = space.LayerNorm(16), space.RMSNorm(16), space.Softmax(-1)
        self.qkv = nn.Linear(16, 48, bias=False)
        self.mlp = nn.Sequential(nn.Linear(16, 32), space.GELU(), nn.Linear(32, 16))

    def forward(self, x):
        q, k, v = self.qkv(self.first(x)).chunk(3, -1)
        future = torch.full((x.shape[1],) * 2, -torch.inf).triu(1)
        x = x + self.softmax(q @ k.mT / 4 + future) @ v
        return x + self.mlp(self.second(x))


def transformer(space):
    layers = nn.Embedding(11, 16), Block(space), Block(space), nn.Linear(16, 11), space.LogSoftmax(-1)
    tokens = (torch.randint(11, (8, 1)) + 3 * torch.arange(9)) % 11
    return nn.Sequential(*layers, nn.Flatten(0, 1)), tokens[:, :-1], tokens[:, 1:].flatten()


def cnn(space):
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), space.GroupNorm(2, 8), space.SiLU(inplace=True)),
        *(nn.Conv2d(8, 8, 3), space.InstanceNorm2d(8, affine=True), space.Mish()),
        *(nn.Flatten(), nn.Linear(128, 4), space.LogSoftmax(1)),
    )
    return model, torch.randn(16, 3, 8, 8).to(memory_format=torch.channels_last), torch.randint(4, (16,))


def losses(build, space):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model, inputs, targets = build(space)
    curve = []
    for _ in range(30):
        loss = nn.functional.nll_loss(model(inputs), targets)
        with torch.no_grad():
            for parameter, gradient in zip(
                model.parameters(), torch.autograd.grad(loss, [*model.parameters()]), strict=True
            ):
                parameter -= 0.1 * gradient
        curve.append(loss.item())
    return curve


@pytest.mark.parametrize("build", [transformer, cnn])
def test_the_loss_curve_is_torchs(build):
    found, expected = losses(build, opcost.nn), losses(build, nn)
    assert expected[-1] < expected[0] / 3
    assert found == pytest.approx(expected, rel=1e-4)
