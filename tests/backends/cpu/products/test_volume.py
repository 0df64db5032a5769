import math

import pytest
import torch
import torch.nn.functional as F

from opcost.backends.cpu.products import ConvolutionShape, volume
from tests.backends.cpu.products.harness import FORMULAS, Bound, Draw, matrix, run

CHANNELS_LAST, CONTIGUOUS = (0, 2, 3, 4, 1), (0, 1, 2, 3, 4)


@pytest.mark.parametrize("seed", range(20))
def test_convolution_in_three_dimensions(seed, monkeypatch):
    draw = Draw(seed)
    if seed % 3 == 0:
        monkeypatch.setattr(volume, "MOST_SCRATCH_BYTES", draw.choice((1, 2**14)))
    kernel = draw.choice(((3, 3, 3), (3, 3, 3), (1, 3, 3), (3, 1, 1), (2, 4, 1), (1, 1, 1)))
    stride = draw.choice(((1, 1, 1), (1, 1, 1), (2, 1, 1), (3, 2, 2)))
    padding, size = tuple(map(draw.randrange, kernel)), tuple(k + draw.choice((0, 5, 8)) for k in kernel)
    channels, columns = draw.choice(((1, 1), (3, 20), (16, 32), (37, 70)))
    dtype, packed = draw.choice((torch.float32, torch.float32, torch.bfloat16)), seed % 2 == 0
    x = draw.tensor((draw.choice((1, 2)), channels, *size), dtype, draw.choice((CHANNELS_LAST, CONTIGUOUS)))
    weight = torch.randn((columns, channels, *kernel), generator=draw.generator).to(dtype)
    weight = draw.moved(weight / math.sqrt(weight[0].numel()))

    def expected(dtype):
        return [F.conv3d(x.to(dtype), weight.to(dtype), None, stride, padding)]

    formula = FORMULAS[draw.choice(("plain", "residual"))]
    bound = Bound(draw, formula, expected(torch.float32)[0].shape, 1, CHANNELS_LAST)
    given = draw.moved(volume.pack_volume_weight(weight, True)) if packed else weight
    sizes = size, kernel, stride, padding
    shape = ConvolutionShape(len(x), channels, columns, 1, *(triple[1:] for triple in sizes), (1, 1))
    depth = volume.DepthWindow(*(triple[0] for triple in sizes))
    job = volume.volume_convolution_job(shape, depth, matrix(x), matrix(given), packed, bound.tail)
    run(draw, job, [x, given, *bound.tensors], bound.outputs)
    bound.check(expected)
