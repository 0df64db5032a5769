"""Support for torch's `out=` argument."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor


def write_out(out: Tensor, result: Tensor, torch_function: Callable[..., Tensor]) -> Tensor:
    """Copy a kernel's result to `out`, and return `out`.

    If that needs a cast, a gradient or the resizing of a tensor that isn't empty, `torch_function(out=out)`
    runs instead, so that the result, warning or error is torch's.
    """
    usual = (out.dtype, out.device) == (result.dtype, result.device) and not result.requires_grad
    if not usual or out.requires_grad or (out.numel() and out.shape != result.shape):
        return torch_function(out=out)
    if out.shape != result.shape:
        out.resize_(result.shape)
    return out.copy_(result)
