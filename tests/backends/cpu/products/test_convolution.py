import math

import pytest
import torch
import torch.nn.functional as F

from opcost.backends.cpu.products import ConvolutionShape, convolution_job, pack_convolution_weight, pool_job
from tests.backends.cpu.products.harness import FORMULAS, Bound, Draw, assert_accurate, matrix, run

CHANNELS_LAST, CONTIGUOUS = (0, 2, 3, 1), (0, 1, 2, 3)
SINGLE = [formula for formula in FORMULAS.values() if formula.accumulators == 1]


def random_shape(draw, in_channels, out_channels, groups, kernels):
    kernel = draw.choice(kernels)
    stride, dilation = (
        (draw.choice(options), draw.choice(options)) for options in ((1, 1, 2, 3), (1, 1, 1, 2))
    )
    padding = tuple(draw.choice((0, size // 2, size)) for size in kernel)
    extra = draw.choice(((0, 0), (6, 6), (13, 20), (0, 150), (37, 2)))
    size = tuple(d * (k - 1) + 1 + more for k, d, more in zip(kernel, dilation, extra, strict=True))
    batch = draw.choice((1, 2))
    return ConvolutionShape(batch, in_channels, out_channels, groups, size, kernel, stride, padding, dilation)


def check(draw, shape, packed, dtypes=None):
    x_dtype, weight_dtype = dtypes or (draw.dtype(), draw.dtype())
    order = draw.choice((CHANNELS_LAST, CHANNELS_LAST, CONTIGUOUS))
    x = draw.tensor((shape.batch, shape.in_channels, *shape.size), x_dtype, order)
    sizes = (shape.out_channels, shape.in_channels // shape.groups, *shape.kernel)
    order = draw.choice((CHANNELS_LAST, CONTIGUOUS, CONTIGUOUS))
    weight = draw.tensor(sizes, weight_dtype, order, math.prod(sizes[1:]) ** -0.5)
    given = draw.moved(pack_convolution_weight(weight, shape.groups)) if packed else weight
    bound = Bound(
        draw, draw.choice(SINGLE), (shape.batch, shape.out_channels, *shape.out_size), 1, CHANNELS_LAST
    )
    job = convolution_job(shape, matrix(x), matrix(given), packed, bound.tail)
    run(draw, job, [x, given, *bound.tensors], bound.outputs)
    options = shape.stride, shape.padding, shape.dilation, shape.groups
    bound.check(lambda dtype: [F.conv2d(x.to(dtype), weight.to(dtype), None, *options)])


@pytest.mark.parametrize("seed", range(14))
def test_dense_and_grouped(machine, seed):
    draw = Draw(seed)
    groups = draw.choice((1, 1, 1, 3))
    channels = groups * draw.choice((1, 3, 16, 37, 70)), groups * draw.choice((2, 24, 70))
    kernels = (1, 1), (1, 1), (3, 3), (3, 3), (1, 3), (2, 4), (7, 7)
    check(draw, random_shape(draw, *channels, groups, kernels), packed=seed % 3 == 0)


@pytest.mark.parametrize("seed", range(7))
def test_depthwise(machine, seed):
    draw = Draw(seed)
    channels, kernels = draw.choice((1, 5, 32, 70, 144)), ((3, 3), (5, 5), (7, 7), (1, 9), (2, 1))
    check(draw, random_shape(draw, channels, channels, channels, kernels), packed=seed % 3 == 0)


@pytest.mark.parametrize("channels", [3, 16, 17, 72, 81, 161, 256])
def test_depthwise_in_float32_reads_no_channel_beyond_the_last(machine, channels):
    for seed in range(4):
        draw = Draw(channels + seed)
        shape = random_shape(draw, channels, channels, channels, ((3, 3),))
        check(draw, shape._replace(stride=(1, 1), dilation=(1, 1)), seed % 2 == 0, (torch.float32,) * 2)


@pytest.mark.parametrize("seed", range(6))
def test_narrow_groups(machine, seed):
    draw = Draw(seed)
    width, groups = (2, 4, 8, 8, 16, 4)[seed], draw.choice((2, 5, 13))
    shape = random_shape(draw, width * groups, width * groups, groups, ((3, 3), (3, 3), (1, 5)))
    check(draw, shape, packed=seed % 2 == 0)


@pytest.mark.parametrize("seed", range(6))
def test_winograd(machine, seed):
    draw = Draw(seed)
    channels = draw.choice((32, 48, 208)), draw.choice((32, 41, 150))
    size, padding = draw.choice(((15, 15), (12, 31), (6, 150))), draw.choice(((1, 1), (1, 1), (0, 2)))
    shape = ConvolutionShape(draw.choice((1, 2)), *channels, 1, size, (3, 3), (1, 1), padding, (1, 1))
    check(draw, shape, packed=seed % 2 == 0)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("channels", "kernel", "stride"), [(300, 3, 1), (500, 1, 2), (3, 16, 16)])
def test_long_sums(channels, kernel, stride, packed):
    pairs = [(size, size) for size in (7 * stride, kernel, stride, int(kernel == 3), 1)]
    check(Draw(channels), ConvolutionShape(1, channels, 96, 1, *pairs), packed, (torch.float32,) * 2)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kind", ["max", "avg"])
def test_pooling(kind, seed):
    draw = Draw(seed)
    channels, ceil_mode, counts_padding = draw.choice((1, 7, 40, 300)), seed % 2 == 0, seed % 4 < 2
    shape = random_shape(draw, channels, channels, channels, ((2, 2), (3, 3), (1, 4), (7, 7)))
    padding = tuple(min(pad, size // 2) for pad, size in zip(shape.padding, shape.kernel, strict=True))
    shape = shape._replace(padding=padding, dilation=shape.dilation if kind == "max" else (1, 1))
    x = draw.tensor((shape.batch, channels, *shape.size), draw.dtype(), CHANNELS_LAST)

    def pool(x):
        if kind == "max":
            return F.max_pool2d(x, shape.kernel, shape.stride, padding, shape.dilation, ceil_mode)
        return F.avg_pool2d(x, shape.kernel, shape.stride, padding, ceil_mode, counts_padding)

    if kind == "max":
        x[:, 0, 0, 0], x[:, -1, -1, -1] = math.nan, -math.inf
    exact = pool(x.double())
    out = draw.empty(exact.shape, x.dtype, CHANNELS_LAST)
    run(draw, pool_job(kind, shape, exact.shape[2:], counts_padding, matrix(x), matrix(out)), [x, out], [out])
    if kind == "max":
        torch.testing.assert_close(out.double(), exact, rtol=0, atol=0, equal_nan=True)
    else:
        assert_accurate(out, pool(x.float()), exact)
