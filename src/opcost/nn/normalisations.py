"""Normalisation modules. Under TorchScript, which can't compile our kernels, each runs torch's function."""

from __future__ import annotations

from torch import Tensor, nn
from torch.jit import is_scripting  # type: ignore[attr-defined]
from torch.nn import functional as F

from opcost import functional
from opcost.torch_private.norm_modules import BatchNormBase, InstanceNormBase


class LayerNorm(nn.LayerNorm):
    """A `torch.nn.LayerNorm` that runs `opcost.functional.layer_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        if is_scripting():
            return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(nn.RMSNorm):
    """A `torch.nn.RMSNorm` that runs `opcost.functional.rms_norm`."""

    def forward(self, x: Tensor) -> Tensor:
        if is_scripting():
            return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)
        return functional.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(nn.GroupNorm):
    """A `torch.nn.GroupNorm` that runs `opcost.functional.group_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        if is_scripting():
            return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)
        return functional.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class _InstanceNorm(InstanceNormBase):
    """The base of the instance norms: torch checks the input, and our kernel normalises it."""

    def normalise(self, batch: Tensor) -> Tensor:
        """Normalise a batch with its own statistics, or in evaluation with the running ones if kept."""
        own_statistics = self.training or not self.track_running_stats
        mean, var = self.running_mean, self.running_var
        momentum = 0.0 if self.momentum is None else float(self.momentum)
        if is_scripting():
            return F.instance_norm(
                batch, mean, var, self.weight, self.bias, own_statistics, momentum, self.eps
            )
        return functional.instance_norm(
            batch, mean, var, self.weight, self.bias, own_statistics, momentum, self.eps
        )


class InstanceNorm1d(_InstanceNorm, nn.InstanceNorm1d):
    """A `torch.nn.InstanceNorm1d` that runs `opcost.functional.instance_norm`."""


class InstanceNorm2d(_InstanceNorm, nn.InstanceNorm2d):
    """A `torch.nn.InstanceNorm2d` that runs `opcost.functional.instance_norm`."""


class InstanceNorm3d(_InstanceNorm, nn.InstanceNorm3d):
    """A `torch.nn.InstanceNorm3d` that runs `opcost.functional.instance_norm`."""


class _BatchNorm(BatchNormBase):
    """The base of the batch norms: the base class picks the statistics, and our kernel normalises."""

    def normalise(
        self, batch: Tensor, mean: Tensor | None, var: Tensor | None, own_statistics: bool, momentum: float
    ) -> Tensor:
        if is_scripting():
            return F.batch_norm(batch, mean, var, self.weight, self.bias, own_statistics, momentum, self.eps)
        return functional.batch_norm(
            batch, mean, var, self.weight, self.bias, own_statistics, momentum, self.eps
        )


class BatchNorm1d(_BatchNorm, nn.BatchNorm1d):
    """A `torch.nn.BatchNorm1d` that runs `opcost.functional.batch_norm`."""


class BatchNorm2d(_BatchNorm, nn.BatchNorm2d):
    """A `torch.nn.BatchNorm2d` that runs `opcost.functional.batch_norm`."""


class BatchNorm3d(_BatchNorm, nn.BatchNorm3d):
    """A `torch.nn.BatchNorm3d` that runs `opcost.functional.batch_norm`."""
