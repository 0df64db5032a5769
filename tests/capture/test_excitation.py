"""Squeeze-and-excitation's mean and gate are folded into the convolutions beside them."""

import copy

import pytest
import torch
from torch import nn

from tests.backends.cpu.products.harness import assert_accurate
from tests.capture.helpers import Compiled, assert_agrees

pytestmark = pytest.mark.usefixtures("no_gradients")


class Block(nn.Module):
    """Expand, depthwise, squeeze and excite, and project. `also` gives more results."""

    def __init__(self, channels, width=1, stride=1, also=lambda **tensors: ()):
        super().__init__()
        self.expand, self.project = nn.Conv2d(5, channels, 1), nn.Conv2d(channels, 19, 1)
        self.depthwise = nn.Conv2d(channels, channels, 3, stride, 1, groups=channels // width)
        self.excite, self.also = nn.Linear(channels, channels), also

    def forward(self, x):
        images = self.depthwise(self.expand(x)).relu()
        mean = images.mean((2, 3))
        gated = images * self.excite(mean).sigmoid()[:, :, None, None]
        return self.project(gated), mean, *self.also(images=images, gated=gated)


def folded(compiled):
    """Return which of the two operators a convolution has taken."""
    regions = [region.split() for region in compiled.regions if region.startswith("convolution")]
    return {name.split(".")[0] for region in regions for name in region} & {"mean", "mul"}


def on_threads(count, function, x):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        return function(x)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("channels", "width", "stride", "freeze"), [(3, 1, 1, False), (211, 1, 2, True), (84, 4, 1, True)]
)
def test_a_block_is_as_accurate_as_eager_and_has_the_same_bits_on_any_threads(
    channels, width, stride, freeze
):
    model = Block(channels, width, stride)
    exact, compiled = copy.deepcopy(model).double(), Compiled(model, freeze=freeze, dynamic=True)
    for batch, height, across in ((3, 7, 9), (2, 37, 131), (4, 3, 3), (9, 5, 4)):
        x = torch.randn(batch, 5, height, across)
        results = compiled(x)
        for triple in zip(results, model(x), exact(x.double()), strict=True):
            assert_accurate(*triple)
        for count in (1, 3):
            assert all(map(torch.equal, on_threads(count, compiled, x), results))
    assert folded(compiled) == {"mean", "mul"}


@pytest.mark.parametrize(
    ("also", "expected"),
    [
        (lambda images, gated: [images.amax(1)], {"mean", "mul"}),
        (lambda images, gated: [gated], {"mean"}),
        (lambda images, gated: [gated.amax(1)], {"mean"}),
        (lambda images, gated: [images], set()),
    ],
)
def test_other_users_of_the_intermediates(also, expected):
    assert folded(assert_agrees(Block(24, also=also), torch.randn(2, 5, 9, 6))) == expected


def test_images_that_change_before_the_convolution_are_gated_first():
    def function(x, gate, weight):
        gated = x * gate
        x.add_(1)
        return torch.conv2d(gated, weight)

    x = torch.randn(2, 8, 5, 5).contiguous(memory_format=torch.channels_last)
    assert_agrees(function, x, torch.randn(2, 8, 1, 1), torch.randn(4, 8, 1, 1))


@pytest.mark.parametrize(
    ("gate", "options", "is_folded"),
    [
        ((1, 20, 1, 1), {"stride": 2}, True),
        ((3, 20, 1, 1), {"padding": 1}, False),
        ((3, 20, 1, 1), {"groups": 2}, False),
        ((3, 1, 1, 1), {}, False),
        ((3, 20, 5, 1), {}, False),
    ],
)
def test_gates_of_any_shape_and_value(gate, options, is_folded):
    layer, gate = nn.Conv2d(20, 6, 1, **options), torch.randn(gate)
    x = torch.randn(3, 20, 5, 7).contiguous(memory_format=torch.channels_last)
    gate.view(-1)[-1] = torch.inf
    assert bool(folded(assert_agrees(lambda x, gate: layer(gate * x), x, gate))) == is_folded


@pytest.mark.parametrize(("dims", "is_folded"), [((-1, -2), True), ((0, 2, 3), False), ((3,), False)])
def test_a_mean_of_whole_numbers_is_exact(dims, is_folded):
    def function(x, weight):
        return torch.conv2d(x, weight, groups=20).mean(dims, keepdim=True)

    compiled = Compiled(function)
    assert compiled(torch.ones(2, 20, 47, 79), torch.ones(20, 1, 3, 3)).unique().tolist() == [9]
    assert bool(folded(compiled)) == is_folded


def test_a_block_in_one_dimension():
    depthwise, project = nn.Conv1d(33, 33, 5, groups=33), nn.Conv1d(33, 7, 1)

    def function(x):
        images = depthwise(x)
        return project(images * images.mean(2, keepdim=True).tanh().cumsum(1))

    assert "mul" in folded(assert_agrees(function, torch.randn(3, 33, 150)))


@pytest.mark.parametrize("dims", [(1, 2), (0, 1), (1, 3)])
def test_the_mean_of_a_transposed_result_whose_sizes_are_equal(dims):
    depthwise, project = nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Conv2d(8, 3, 1)

    def function(x):
        images = depthwise(x).transpose(*dims).clone(memory_format=torch.channels_last)
        return images.mean((2, 3)), project(images)

    assert_agrees(function, torch.randn(8, 8, 8, 8))
