"""The operator `opcost::require`, which raises an error when a condition is false.

A kernel can't raise. So it computes a condition, such as that indices are in range, and this operator tests
it.
"""

from __future__ import annotations

import torch
from torch import Tensor

from opcost.torch_private.kernels import assert_on_device
from opcost.torch_private.tensor_state import is_fake

_ERRORS = {error.__name__: error for error in (IndexError, RuntimeError, ValueError)}


def _require(holds: Tensor, error: str, message: str) -> None:
    if holds.is_meta or is_fake(holds):
        return
    if not holds.is_cpu:  # As with torch's own checks, the host doesn't wait for the device.
        assert_on_device(holds.all(), message)
    elif not (holds.all() if holds.dim() else holds):
        raise _ERRORS[error](message)


def _require_of_batch(
    info: object, dims: object, holds: Tensor, error: str, message: str
) -> tuple[None, None]:
    """Check a whole batch at once. This is the operator's rule for vmap."""
    _require(holds, error, message)
    return None, None


def require(holds: Tensor, error: type[Exception], message: str) -> None:
    """Raise `error(message)` unless every element of `holds` is true."""
    torch.ops.opcost.require.default(holds, error.__name__, message)


_library = torch.library.Library("opcost", "FRAGMENT")
_library.define("require(Tensor holds, str error, str message) -> ()")
_library.impl("require", _require, "CompositeExplicitAutograd")
torch.library.register_vmap("opcost::require", _require_of_batch, lib=_library)
