"""Tensors with a shape and no memory, and keeping `real.data = such_a_tensor` from crashing the process.

That assignment calls no `__torch_function__` of its value, and leaves the target with a null pointer. It does
ask an operator whether the two tensors are compatible. So these tensors carry a dispatch key on which we
answer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NoReturn, TypeVar

import torch

from opcost.torch_private.dispatch import Args, Kwargs, Operator
from opcost.torch_private.interception import BELOW_FUSION

T = TypeVar("T", bound=torch.Tensor)
_C: Any = torch._C
_refusals: list[Callable[[], NoReturn]] = []


def without_data(
    kind: type[T], shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> T:
    """Make an instance of the tensor subclass ``kind``. Call `refuse_as_data` first."""
    _watch_assignments()
    keys = None if device.type == "meta" else BELOW_FUSION.keys  # The key would turn on meta's autocast.
    return torch.Tensor._make_wrapper_subclass(
        kind, shape, strides=strides, dtype=dtype, device=device, _extra_dispatch_keys=keys
    )


def refuse_as_data(refuse: Callable[[], NoReturn]) -> None:
    """Call ``refuse`` whenever a tensor from `without_data` is about to become another's ``.data``."""
    _refusals.append(refuse)


@cache
def _watch_assignments() -> None:
    """Register our answer with the first tensor, so that a process that fuses nothing is left alone."""
    BELOW_FUSION.register([torch.ops.aten._has_compatible_shallow_copy_type.default], _check_assignment)


def _check_assignment(op: Operator, args: Args, kwargs: Kwargs) -> Any:
    keys = _C._dispatch_keys(args[1])
    if keys - BELOW_FUSION.keys != keys:
        for refuse in _refusals:
            refuse()
    return op(*args, **kwargs)
