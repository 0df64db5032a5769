"""Reading tensor state that is private in torch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import filterfalse
from operator import attrgetter
from typing import Any

import torch
from torch._subclasses import fake_tensor

_C: Any = torch._C

PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})
PARAMETER_MARK = "_is_param"  # What `isinstance(x, nn.Parameter)` reads on a tensor of another class.
VALUE_ERRORS = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, fake_tensor.FakeTensor)


def fake_mode_of(tensors: Iterable[torch.Tensor]) -> AbstractContextManager[Any]:
    """Return the first fake tensor's mode, under which new tensors are fake too, or else a null context."""
    return next((t.fake_mode for t in tensors if isinstance(t, fake_tensor.FakeTensor)), nullcontext())


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor] | None:
    """Return the tensors inside a wrapper such as a jagged tensor or a DTensor, or None for other tensors."""
    flatten = None if type(tensor) in PLAIN_TYPES else getattr(tensor, "__tensor_flatten__", None)
    if flatten is None:
        return None
    parts = (getattr(tensor, name) for name in flatten()[0])
    return [part for part in parts if isinstance(part, torch.Tensor)]


def has_storage(tensor: torch.Tensor) -> bool:
    return bool(_C._has_storage(tensor)) and not _C._functorch.is_functorch_wrapped_tensor(tensor)


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return a sparse tensor's stored values, then its indices."""
    if tensor.layout == torch.sparse_coo:
        return [tensor._values(), tensor._indices()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.values(), tensor.crow_indices(), tensor.col_indices()]
    return [tensor.values(), tensor.ccol_indices(), tensor.row_indices()]


def nested_shapes(tensor: torch.Tensor) -> list[list[int]]:
    """Return the shape of each component of a nested tensor."""
    return tensor._nested_tensor_size().tolist()


def version_of(tensor: torch.Tensor) -> int:
    """Return a tensor's version counter, which counts in-place writes. An inference tensor's is always 0."""
    return 0 if tensor.is_inference() else tensor._version


def total_version(tensors: Sequence[torch.Tensor]) -> int:
    """Sum `version_of` over ``tensors``, with no Python call for each one."""
    try:
        return sum(map(attrgetter("_version"), tensors))
    except RuntimeError:  # An inference tensor has none.
        return sum(map(attrgetter("_version"), filterfalse(torch.Tensor.is_inference, tensors)))


def set_version(tensor: torch.Tensor, version: int) -> None:
    _C._autograd._unsafe_set_version_counter((tensor,), (version,))


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def gradient_hooks(tensor: torch.Tensor) -> list[dict[Any, Any]]:
    """Return a tensor's tables of hooks from ``register_hook`` and ``register_post_accumulate_grad_hook``."""
    tables = (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
    return [table for table in tables if table is not None]


def parametrization_cache() -> dict[Any, Any]:
    """Return the dict in which ``parametrize.cached()`` keeps each computed weight, with its graph."""
    return torch.nn.utils.parametrize._cache


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor that ``tensor`` is a view of, or ``tensor`` itself if it is no view."""
    return tensor if tensor._base is None else tensor._base


def swap_contents(first: torch.Tensor, second: torch.Tensor) -> None:
    """Exchange two tensors' classes and contents. Unlike `swap_tensors`, this allows views and saved uses."""
    _C._swap_tensor_impl(first, second)
    for tensor, kind in ((first, type(second)), (second, type(first))):
        object.__setattr__(tensor, "__class__", kind)
