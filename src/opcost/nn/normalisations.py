"""Normalisation modules."""

from __future__ import annotations

from torch import Tensor, nn

from opcost import functional
from opcost.torch_private.instance_norm import InstanceNormWith


class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:
        return functional.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class _InstanceNorm(InstanceNormWith):
    def normalise(self, batch: Tensor) -> Tensor:
        own_statistics = self.training or not self.track_running_stats
        statistics, affine = (self.running_mean, self.running_var), (self.weight, self.bias)
        return functional.instance_norm(
            batch, *statistics, *affine, own_statistics, self.momentum or 0.0, self.eps
        )


class InstanceNorm1d(_InstanceNorm, nn.InstanceNorm1d):
    pass


class InstanceNorm2d(_InstanceNorm, nn.InstanceNorm2d):
    pass


class InstanceNorm3d(_InstanceNorm, nn.InstanceNorm3d):
    pass
