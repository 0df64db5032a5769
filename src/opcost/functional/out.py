"""torch's `out=` argument."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor


def into(out: Tensor, result: Tensor, torchs: Callable[..., Tensor]) -> Tensor:
    """Put a result in `out`. Where that takes a cast, a new shape or an error, `torchs(out=out)` does the work."""
    usual = (out.dtype, out.device) == (result.dtype, result.device) and not result.requires_grad
    if not usual or out.requires_grad or (out.numel() and out.shape != result.shape):
        return torchs(out=out)
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
