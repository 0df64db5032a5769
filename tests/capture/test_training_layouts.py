"""The layout of convolutions that need a gradient."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from opcost.graph.nodes import spec_of
from tests.capture.helpers import Compiled, assert_close, gradients


def test_a_convolution_with_a_large_weight_keeps_its_layout():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 256, 3, 3), nn.Tanh(), nn.Conv2d(256, 4, 1)
    )
    compiled, x = Compiled(model), torch.randn(2, 3, 8, 8)
    assert_close(*(gradients(side(x), list(model.parameters())) for side in (compiled, model)))
    calls = [step.nodes[0] for step in compiled.steps if "convolution" in str(step.nodes[0].target)]
    assert [spec_of(call).strides[1] for call in calls[:2]] == [1, 4]


@pytest.mark.parametrize("shape", [(2, 4, -1), None])
def test_a_convolution_before_a_norm_over_its_channels_needs_no_copy(shape):
    def function(x, weight):
        y = F.conv2d(x, weight).view(shape) if shape else F.conv2d(x, weight)
        return (y - y.mean(-1 if shape else 1, keepdim=True)).tanh()

    compiled, args = (
        Compiled(function),
        [torch.randn(size, requires_grad=True) for size in ((2, 3, 8, 8), (8, 3, 3, 3))],
    )
    assert_close(*(gradients(side(*args), args) for side in (compiled, function)))
    assert compiled.regions == ["kernel mean sub tanh"] and list(compiled.left) == ["convolution"]
