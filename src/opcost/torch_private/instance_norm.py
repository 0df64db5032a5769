"""The seam in torch's instance norm modules, between checking an input and normalising it."""

from torch import Tensor
from torch.nn.modules.instancenorm import _InstanceNorm


class InstanceNormWith(_InstanceNorm):
    def normalise(self, batch: Tensor) -> Tensor:
        raise NotImplementedError

    def _apply_instance_norm(self, input: Tensor) -> Tensor:
        return self.normalise(input)
