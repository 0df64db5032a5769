"""The operator `opcost::dequantize`, which stands in a graph for a weight that is stored as scaled integers.

A product's kernel reads the integers in place, so the operator itself runs only where no kernel does.
"""

from __future__ import annotations

import torch
from torch import Tensor

DEQUANTIZE = "opcost.dequantize"


def _dequantize(integers: Tensor, scales: Tensor, zeros: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return `(integers - zeros) * scales`, where each row is cut into as many groups as it has scales."""
    groups = integers.unflatten(1, (scales.size(1), -1)).float()
    if zeros is not None:
        groups = groups - zeros[..., None]
    return torch.mul(groups, scales[..., None]).flatten(1).to(dtype).contiguous()


def _result(integers: Tensor, scales: Tensor, zeros: Tensor | None, dtype: torch.dtype) -> Tensor:
    return integers.new_empty(integers.shape, dtype=dtype)


_library = torch.library.Library("opcost", "FRAGMENT")
_library.define("dequantize(Tensor integers, Tensor scales, Tensor? zeros, ScalarType dtype) -> Tensor")
_library.impl("dequantize", _dequantize, "CPU")
_library.impl("dequantize", _result, "Meta")
