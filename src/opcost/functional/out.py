"""torch's `out=` argument."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor


def into(out: Tensor, result: Tensor, torchs: Callable[..., Tensor]) -> Tensor:
    """Put a result in `out`. A cast, a new shape or an error is left to `torchs(out=out)`."""
    usual = (out.dtype, out.device) == (result.dtype, result.device) and not result.requires_grad
    if not usual or out.requires_grad or (out.numel() and out.shape != result.shape):
        return torchs(out=out)
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
