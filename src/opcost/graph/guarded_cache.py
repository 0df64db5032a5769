"""The guarded cache, which finds what was worked out for an earlier call that is like this one.

Two calls are alike if they have equal keys and the same gradient mode, and their tensors pass one guard on
types, dtypes, devices, shapes and strides. The key stands for all else that matters, the number of tensors
included. A call under a mode or a transform is like no other, since that has to see each operator.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

from opcost.graph.autograd import picker
from opcost.torch_private.kernels import plain_grad_mode, tensor_guard, transforms_active
from opcost.torch_private.tensor_state import PLAIN_TYPES

T = TypeVar("T")
OptionalTensors = Sequence[Tensor | None]
_MAX_ENTRIES = 8  # in one bucket


@dataclass(frozen=True, slots=True)
class _Entry(Generic[T]):
    key: Hashable
    grad_enabled: bool
    guard: Callable[..., bool]
    value: T


class GuardedCache(Generic[T]):
    """A map from calls to values. Entries lie in buckets, by their key and their first tensor's shape."""

    __slots__ = ("_buckets", "_latest", "_max_buckets")

    def __init__(self, max_buckets: int) -> None:
        """The cache is emptied when it has `max_buckets` buckets."""
        self._max_buckets = max_buckets
        self._buckets: dict[Hashable, tuple[_Entry[T], ...]] = {}
        self._latest: _Entry[T] | None = None
        """The entry that was found last. Trying it first saves reading a shape and hashing the key."""

    def find(self, tensors: OptionalTensors, key: Hashable) -> T | None:
        """Return the value of an earlier call that is like this one, or None."""
        grad_enabled, entry = plain_grad_mode(), self._latest
        if entry and entry.grad_enabled is grad_enabled and entry.key == key and entry.guard(*tensors):
            return entry.value
        if grad_enabled is None:
            return None
        for entry in self._bucket(tensors, key) or ():
            if entry.grad_enabled is grad_enabled and entry.guard(*tensors):
                self._latest = entry
                return entry.value
        return None

    def add(self, tensors: OptionalTensors, key: Hashable, value: T) -> None:
        """Keep a value for later calls like this one, if a guard can tell which those are."""
        grad_enabled = plain_grad_mode()
        if grad_enabled is None or transforms_active():
            return
        bucket = self._bucket(tensors, key)
        if bucket is None or (guard := _guard_for(tensors)) is None:
            return
        if len(self._buckets) >= self._max_buckets:
            self._buckets.clear()
        entry = _Entry(key, grad_enabled, guard, value)
        self._buckets[tensors[0].shape, key] = (entry, *bucket[: _MAX_ENTRIES - 1])  # type: ignore[union-attr]

    def _bucket(self, tensors: OptionalTensors, key: Hashable) -> tuple[_Entry[T], ...] | None:
        """Return the entries that a call may match, or None if the call can't have an entry."""
        first = tensors[0] if tensors else None
        if first is None or type(first) not in PLAIN_TYPES or first.is_nested:
            return None
        try:
            return self._buckets.get((first.shape, key), ())
        except TypeError:  # The key can't be hashed.
            return None


def _guard_for(tensors: OptionalTensors) -> Callable[..., bool] | None:
    """Return a guard that also wants None in the same places, or None unless the tensors suit a guard."""
    present = [tensor for tensor in tensors if tensor is not None]
    if len(set(map(id, present))) < len(present) or not PLAIN_TYPES.issuperset(map(type, present)):
        return None
    guard = tensor_guard(present)
    if len(present) == len(tensors):
        return guard
    pick = picker([at for at, tensor in enumerate(tensors) if tensor is not None])
    gaps = [at for at, tensor in enumerate(tensors) if tensor is None]

    def guard_with_gaps(*given: Tensor | None) -> bool:
        for at in gaps:
            if given[at] is not None:
                return False
        return guard(*pick(given))

    return guard_with_gaps
