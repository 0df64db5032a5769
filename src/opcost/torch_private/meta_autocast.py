"""Autocast for meta tensors, which torch's own autocast ignores.

torch doesn't publish which dtype each operator runs in. So we try each call once on fake tensors of the
device that autocast is on for, and cast the meta arguments to the dtype of its result.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

from opcost.torch_private.dispatch import Args, Kwargs, Operator, overloads_of, unobserved
from opcost.torch_private.interception import BELOW_FUSION
from opcost.torch_private.patching import patched

_C: Any = torch._C
_KEYS = {"cuda": "AutocastCUDA", "cpu": "AutocastCPU"}
_dtypes: dict[Hashable, torch.dtype | None] = {}


class _CastCache(threading.local):
    """Each thread's casts of weights, by id. Like torch, we cast a weight once in an autocast block."""

    def __init__(self) -> None:
        self.casts: dict[int, tuple[Tensor, Tensor]] = {}


_cast_cache = _CastCache()


@contextmanager
def autocast_on_meta() -> Iterator[None]:
    """Make this thread's ``torch.autocast`` blocks apply to meta tensors too."""
    try:
        with BELOW_FUSION.handling(_autocast_operators(), _run), BELOW_FUSION.active():
            yield
    finally:
        _cast_cache.casts.clear()


@contextmanager
def accepting_meta_as_device_type() -> Iterator[None]:
    """Let ``torch.autocast(x.device.type, ...)`` accept "meta", meaning the device that autocast is on for.

    torch raises for "meta" even with ``enabled=False``, which is how transformers 4 and much code on the hub
    keep rotary embeddings in float32.
    """
    original = torch.autocast.__init__

    def initialise(self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        if device_type == "meta":
            device_type = _autocast_device() or "cpu"
        original(self, device_type, *args, **kwargs)

    with patched(torch.autocast, "__init__", initialise):
        yield


def release_casts() -> None:
    """Drop the cached casts of weights, if the outermost autocast block has ended."""
    if _cast_cache.casts:
        torch.autocast_increment_nesting()
        if not torch.autocast_decrement_nesting():
            _cast_cache.casts.clear()


def cast_arguments(op: Operator, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Return an operator's arguments with their meta tensors cast as autocast would cast real ones."""
    device = _autocast_device()
    if device is None:
        return args, kwargs
    leaves = tree_leaves((args, kwargs))
    if not any(map(_is_eligible, leaves)):
        return args, kwargs
    dtypes = tuple(getattr(x, "dtype", x) for x in leaves if isinstance(x, Tensor | torch.dtype))
    key = (op, device, torch.get_autocast_dtype(device), dtypes)
    if key not in _dtypes:
        _dtypes[key] = _result_dtype(op, args, kwargs, device)
    if (dtype := _dtypes[key]) is None:
        return args, kwargs
    release_casts()
    cast: tuple[Args, Kwargs] = tree_map_only(Tensor, lambda x: _cast(x, dtype), (args, kwargs))
    return cast


def _autocast_device() -> str | None:
    """Return the type of the device that autocast is on for, if it is on."""
    return next(filter(torch.is_autocast_enabled, _KEYS), None)


@cache
def _autocast_operators() -> list[Operator]:
    """Return every operator that has an autocast kernel."""
    names = {name for key in _KEYS.values() for name in _C._dispatch_get_registrations_for_dispatch_key(key)}
    ops = []
    for name in sorted(names):
        with_overload = name if "." in name else f"{name}.default"
        ops += overloads_of(with_overload.replace("::", "."))
    return ops


def _run(op: Operator, args: Args, kwargs: Kwargs) -> Any:
    args, kwargs = cast_arguments(op, args, kwargs)
    return op(*args, **kwargs)


def _is_eligible(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_meta and x.is_floating_point() and x.dtype != torch.float64


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a meta tensor to ``dtype``. A weight's cast is cached, as in torch's autocast."""
    if not _is_eligible(x) or x.dtype == dtype:
        return x
    is_weight = x.dtype == torch.float32 and x.requires_grad and x.is_leaf and not x._is_view()
    if not (is_weight and torch.is_autocast_cache_enabled()) or torch.is_inference_mode_enabled():
        return x.to(dtype)
    if id(x) not in _cast_cache.casts or _cast_cache.casts[id(x)][1].dtype != dtype:
        with torch.enable_grad():
            _cast_cache.casts[id(x)] = x, x.to(dtype)
    return _cast_cache.casts[id(x)][1]


def _result_dtype(op: Any, args: Args, kwargs: Kwargs, device: str) -> torch.dtype | None:
    """Find the dtype in which autocast runs an operator, by trying it on fake tensors. None means no cast."""
    if not _C._dispatch_has_kernel_for_dispatch_key(op.name(), _KEYS[device]):
        return None
    with unobserved(), torch.no_grad(), _C.DisableTorchFunction(), FakeTensorMode():
        fakes, named = tree_map_only(
            Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device=device), (args, kwargs)
        )
        try:
            out = op(*fakes, **named)
        except RuntimeError:  # The real call says what is wrong.
            return None
    return next((x.dtype for x in tree_leaves(out) if isinstance(x, Tensor) and x.is_floating_point()), None)
