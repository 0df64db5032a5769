import pytest
import torch
from torch import nn
from torchvision import ops

from tests.counting.helpers import count, leaf

REGIONS = torch.tensor([[0, 0, 0, 4, 4.0], [0, 1, 1, 7, 3]])  # 2 x 2 bins span 2 x 2 and 3 x 1 cells.


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("needs", [False, True])
def test_a_deformable_convolution_has_the_macs_of_a_plain_one(needs, device):
    x = torch.randn(1, 4, 8, 8, device=device, requires_grad=needs)
    offsets = torch.zeros(1, 18, 6, 6, device=device)
    deformable = count(ops.DeformConv2d(4, 6, 3, groups=2).to(device), x, offsets, backward=True)
    plain = count(nn.Conv2d(4, 6, 3, groups=2, device=device), x, backward=True)
    assert deformable.backward.macs == plain.backward.macs
    assert deformable.forward.flops == plain.forward.flops + 7 * 36 * 4 * 9


@pytest.mark.parametrize(
    ("pooling", "results", "forward", "backward"),
    [
        (ops.RoIAlign(2, 1, sampling_ratio=2), 32, 32 * 4 * 8, 32 + 32 * 4 * 8),
        (ops.RoIAlign(2, 1, sampling_ratio=-1), 32, 16 * (4 + 3) * 8, 32 + 16 * (4 + 3) * 8),
        (ops.PSRoIAlign(2, 1, sampling_ratio=1), 8, 8 * 8, 8 + 8 * 8),
        (ops.RoIPool(2, 1), 32, 16 * (4 + 3), 32),
        (ops.PSRoIPool(2, 1), 8, 4 * (4 + 3), 4 * (4 + 3)),
    ],
)
def test_pooling_over_regions(pooling, results, forward, backward):
    x = leaf(1, 4, 8, 8)
    assert pooling(x, REGIONS).numel() == results
    report = count(pooling, x, REGIONS, backward=True)
    assert (report.forward.flops, report.backward.flops) == (forward, backward)


def test_suppression():
    assert count(ops.nms, torch.rand(4, 4), torch.rand(4), 0.5).flops == 4 * (2 + 3) + 13 * 6
