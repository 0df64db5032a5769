"""Finding tensors in nested values, and measuring the elements and bytes of tensors of every layout."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from opcost.torch_private.dispatch import unobserved
from opcost.torch_private.tensor_state import PLAIN_TYPES, has_storage, inner_tensors, is_fake, sparse_parts

_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
# The memory that a tensor covers: its storage offset, its `_runs`, and the bytes of one element.
_Footprint = tuple[int, tuple[tuple[int, int], ...], int]

_OWN_HISTORY = "_opcost_history"


def tensors_in(*values: Any) -> list[Tensor]:
    """Return the tensors among ``values``, looking inside lists and tuples."""
    found = []
    for value in values:
        if type(value) in PLAIN_TYPES:
            found.append(value)
        elif isinstance(value, (list, tuple)):
            if value and type(value[0]) is not int:
                found += tensors_in(*value)
        elif type(value) is not int and isinstance(value, Tensor):  # The slowest test, so the last.
            found.append(value)
    return found


def named_tensors(value: object, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor in nested tuples, lists, mappings and dataclasses, with its outermost key."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from named_tensors(item, name or str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from named_tensors(item, name)
    elif is_dataclass(value) and not isinstance(value, type):
        yield from named_tensors([getattr(value, field.name, None) for field in fields(value)], name)


def is_sparse(tensor: Tensor) -> bool:
    return tensor.layout in _SPARSE


def is_strided(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def has_values(tensor: Tensor) -> bool:
    """Return whether a tensor holds data, as meta and fake tensors don't."""
    return not (tensor.is_meta or is_fake(tensor))


def size(tensor: Tensor) -> int:
    """Return the number of elements. For a sparse tensor, only the stored ones count."""
    return sparse_parts(tensor)[0].numel() if is_sparse(tensor) else tensor.numel()


def slice_count(tensor: Tensor, dim: int) -> int:
    """Return the number of one-dimensional slices along ``dim``, such as the rows of a softmax."""
    if tensor.is_nested:
        return sum(slice_count(part, dim - 1 if dim > 0 else dim) for part in tensor.unbind())
    length = tensor.size(dim) if tensor.dim() else 1
    return min(tensor.numel() // length, size(tensor)) if length else 0


def storages_of(tensor: Tensor) -> list[torch.UntypedStorage]:
    """Return the storages that hold a tensor's data. A sparse tensor or a wrapper subclass has several."""
    if type(tensor) in PLAIN_TYPES:
        try:
            return [tensor.untyped_storage()]
        except RuntimeError:  # The tensor is sparse or opaque, or a transform's wrapper.
            pass
    with unobserved():
        parts = sparse_parts(tensor) if is_sparse(tensor) else inner_tensors(tensor)
    if parts is not None:
        return [storage for part in parts for storage in storages_of(part)]
    return [tensor.untyped_storage()] if has_storage(tensor) else []


def distinct_bytes(*values: object) -> int:
    """Return the bytes of the tensors among ``values``, counting an element that appears twice only once.

    Different views of one storage count no more than the range of it that they span.
    """
    total = 0
    views: dict[int, set[_Footprint]] = {}
    for tensor in {id(tensor): tensor for tensor in _parts(tensors_in(*values))}.values():
        if not (is_strided(tensor) and has_storage(tensor)):
            total += tensor.numel() * tensor.element_size()
        elif tensor.numel():
            view = int(tensor.storage_offset()), _runs(tensor), tensor.element_size()
            views.setdefault(id(tensor.untyped_storage()), set()).add(view)
    for group in views.values():
        apart = sum(math.prod(length for _, length in runs) * width for _, runs, width in group)
        total += apart if len(group) == 1 else min(apart, _span(group))
    return total


def _parts(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    for tensor in tensors:
        if is_sparse(tensor):
            yield from sparse_parts(tensor)
        else:
            yield tensor


def _span(views: set[_Footprint]) -> int:
    """Return the bytes from the first element of any of these views to the last."""
    ends = (
        (start + 1 + sum(stride * (length - 1) for stride, length in runs)) * width
        for start, runs, width in views
    )
    return max(ends) - min(start * width for start, _, width in views)


def _runs(tensor: Tensor) -> tuple[tuple[int, int], ...]:
    """Return (stride, length) pairs that visit each distinct element once.

    Broadcast axes are dropped, and overlapping ones are merged.
    """
    runs: list[tuple[int, int]] = []
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if stride == 0 or length == 1:
            continue
        for index, (step, steps) in enumerate(runs):
            if stride % step == 0 and stride <= step * steps:
                runs[index] = (step, steps + (length - 1) * (stride // step))
                break
        else:
            runs.append((stride, length))
    return tuple(runs)


def with_own_history(tensor: Tensor) -> Tensor:
    """Return a copy whose gradient goes to a new leaf. It is no leaf itself, so a model may write to it."""
    leaf = tensor.detach().requires_grad_()
    with torch.enable_grad():
        twin = leaf.clone()
    setattr(twin, _OWN_HISTORY, (leaf, twin.grad_fn))
    return twin


def restart_history(tensor: Tensor) -> None:
    """Make a tensor from `with_own_history` forget the writes to it, as their graph may be freed."""
    leaf, node = getattr(tensor, _OWN_HISTORY, (None, None))
    if leaf is not None and tensor.grad_fn is not node:
        with torch.enable_grad():
            tensor.detach_().copy_(leaf)
        setattr(tensor, _OWN_HISTORY, (leaf, tensor.grad_fn))


def on_gradient(tensor: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    """Call `register_hook`, which by itself crashes torch on a view whose base has been written to."""
    _ = tensor.grad_fn  # Reading it renews the view's node.
    handle: RemovableHandle = tensor.register_hook(hook)
    return handle
