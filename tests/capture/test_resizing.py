"""Interpolation and transposed convolutions run as regions, and agree with eager torch."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.capture.helpers import Compiled, assert_agrees

pytestmark = pytest.mark.usefixtures("no_gradients")
SIZES = [{"scale_factor": 2}, {"scale_factor": (3, 1)}, {"scale_factor": 0.3}, {"size": (23, 4)}, {"size": 1}]


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("mode", "align_corners"), [("nearest", None), ("bilinear", False), ("bilinear", True)]
)
def test_interpolation(mode, align_corners, memory_format):
    def function(x):
        return [F.interpolate(x, mode=mode, align_corners=align_corners, **size) for size in SIZES]

    compiled = Compiled(function)
    for shape in ((2, 37, 7, 10), (3, 5, 14, 41)):
        assert_agrees(function, torch.randn(shape).contiguous(memory_format=memory_format), compiled=compiled)
    assert sum(region.startswith("interpolation") for region in compiled.regions) == 2 * len(SIZES)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_interpolation_in_16_bits_and_of_infinities(mode):
    x = torch.randn(1, 20, 5, 6)
    x[0, 0, 2, 2] = torch.inf
    function = partial(F.interpolate, scale_factor=2, mode=mode)
    assert assert_agrees(lambda x: (function(x), function(x.bfloat16())), x).regions


def test_a_fractional_scale_is_left_to_torch():
    compiled = assert_agrees(lambda x: F.interpolate(x, scale_factor=2.1) + 1, torch.randn(1, 4, 4, 4))
    assert "upsample_nearest2d" in compiled.left


@pytest.mark.parametrize("freeze", [False, True])
def test_a_decoder_is_all_regions_at_any_size(freeze):
    model = nn.Sequential(
        nn.ConvTranspose2d(8, 32, 4, 2, 1),
        nn.ReLU(),
        nn.Upsample(scale_factor=2),
        nn.ConvTranspose2d(32, 32, 3, 2, 1, output_padding=1, groups=32),
        nn.UpsamplingBilinear2d(scale_factor=2),
        nn.ConvTranspose2d(32, 3, 2, 2),
    )
    compiled = Compiled(model, freeze=freeze)
    for shape in ((2, 8, 5, 3), (2, 8, 4, 7)):
        assert_agrees(model, torch.randn(shape), compiled=compiled)
    assert not compiled.left


@pytest.mark.parametrize("freeze", [False, True])
def test_a_transposed_convolution_in_one_dimension(freeze):
    assert assert_agrees(nn.ConvTranspose1d(24, 12, 16, 8, 4), torch.randn(1, 24, 9), freeze=freeze).regions


@pytest.mark.parametrize("options", [{"kernel_size": 1, "stride": 2}, {"dilation": 2}, {"groups": 2}])
def test_other_transposed_convolutions_are_left_to_torch(options):
    layer = nn.ConvTranspose2d(4, 4, **{"kernel_size": 3} | options)
    assert "convolution" in assert_agrees(layer, torch.randn(1, 4, 5, 5)).left


@pytest.mark.parametrize("freeze", [False, True])
def test_convolutions_in_three_dimensions_are_regions_at_any_size(freeze):
    model = nn.Sequential(
        nn.Conv3d(3, 16, (3, 5, 5), (1, 2, 2), (1, 2, 2)),
        nn.BatchNorm3d(16).eval(),
        nn.MaxPool3d(2),
        nn.Conv3d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.Conv3d(32, 5, (2, 2, 1), 2, (0, 1, 0), (1, 2, 1)),
    )
    compiled = Compiled(model, freeze=freeze)
    for shape in ((2, 3, 8, 30, 28), (3, 3, 11, 25, 40)):
        assert_agrees(model, torch.randn(shape), compiled=compiled)
    assert list(compiled.left) == ["max_pool3d_with_indices"]


@pytest.mark.parametrize("options", [{"padding": 3}, {"dilation": 2}, {"groups": 2}])
def test_other_convolutions_in_three_dimensions_are_left_to_torch(options):
    assert "convolution" in assert_agrees(nn.Conv3d(4, 4, 3, **options), torch.randn(1, 4, 5, 5, 5)).left
