"""Loss modules."""

from __future__ import annotations

from torch import Tensor, nn
from torch.jit import is_scripting  # type: ignore[attr-defined]
from torch.nn import functional as F

from opcost import functional


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """A `torch.nn.CrossEntropyLoss` that runs `opcost.functional.cross_entropy`."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        ignored, reduction, smoothing = self.ignore_index, self.reduction, self.label_smoothing
        if is_scripting():
            return F.cross_entropy(input, target, self.weight, None, ignored, None, reduction, smoothing)
        return functional.cross_entropy(input, target, self.weight, None, ignored, None, reduction, smoothing)
