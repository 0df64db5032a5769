"""Detecting whether an autograd Function did work that no operator showed, as a C extension's would."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from opcost.runtime.tensors import has_values, storages_of, tensors_in
from opcost.torch_private.dispatch import Args, Kwargs, Schema, unobserved

_EMPTY = frozenset(
    {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
)
_ZEROS = frozenset({"zeros", "zeros_like", "new_zeros"})


class HiddenWorkDetector:
    """A tracker of where the values in one call of a Function's ``forward`` or ``backward`` come from.

    Work was hidden if a tensor got its values from no operator: uninitialised memory is read or returned,
    zeros are no longer zero, or a result came from NumPy or from Python numbers.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self._hid_work = False
        self._inputs = WeakSet(storage for tensor in inputs for storage in storages_of(tensor))
        self._empty: WeakSet[torch.UntypedStorage] = WeakSet()
        self._zeros: WeakSet[torch.UntypedStorage] = WeakSet()
        self._imported: WeakSet[torch.UntypedStorage] = WeakSet()
        self._written: WeakSet[torch.UntypedStorage] = WeakSet()

    def see(self, schema: Schema, args: Args, kwargs: Kwargs, inputs: list[Tensor], out: Any) -> None:
        """Record an operator that has run inside the call."""
        name = schema.name.removeprefix("aten.")
        results = [storage for tensor in tensors_in(out) for storage in storages_of(tensor)]
        if name in _EMPTY:
            self._empty.update(results)
        elif name in _ZEROS:
            self._zeros.update(results)
        elif name.startswith("lift_fresh"):
            self._imported.update(results)
            if any(storage.nbytes() and not storage.resizable() for storage in results):  # NumPy's memory.
                self._hid_work = True
        elif not (schema.is_view or name.endswith("_like") or name.startswith("new_")):
            self._see_work(schema, args, kwargs, inputs, results)

    def see_call(self, arguments: list[Tensor], *, is_accounted_for: bool = True) -> None:
        """Record a Triton launch or another Function's call, which may write to any of ``arguments``."""
        if not is_accounted_for:
            self._hid_work = True
        for storage in (storage for tensor in arguments for storage in storages_of(tensor)):
            self._explain(storage)

    def hid_work(self, out: Any, dirty: Sequence[Tensor], is_known: Callable[[Tensor], bool]) -> bool:
        """Return whether the call hid work, given its result and the ``dirty`` inputs it says it changed.

        ``is_known`` says whether an operator has made or read a tensor.
        """
        for tensor in tensors_in(out):
            if not tensor.numel():
                continue
            is_imported = _is_in(tensor, self._imported) and tensor.is_floating_point()
            is_seen = _is_in(tensor, self._inputs) or is_known(tensor)
            if self._is_unexplained(tensor) or is_imported or not is_seen:
                return True
        return self._hid_work or not all(_is_in(tensor, self._written) for tensor in dirty)

    def _see_work(
        self,
        schema: Schema,
        args: Args,
        kwargs: Kwargs,
        inputs: list[Tensor],
        results: list[torch.UntypedStorage],
    ) -> None:
        """Check that an operator reads no unexplained values, and mark what it writes as explained."""
        # Collectives and other libraries' operators write to arguments without declaring it.
        is_aten = schema.name.startswith("aten.")
        written = tensors_in(schema.all_written(args, kwargs)) if is_aten else inputs
        read = [tensor for tensor in inputs if not any(tensor is other for other in written)]
        self._hid_work = self._hid_work or any(map(self._is_unexplained, read))
        targets = [storage for tensor in written for storage in storages_of(tensor)]
        is_copy = schema.name in ("aten._to_copy", "aten.clone", "aten.copy_")
        for storage in (*targets, *results):
            self._explain(storage)
            if is_copy and read and _is_in(read[0], self._imported):
                self._imported.add(storage)

    def _explain(self, storage: torch.UntypedStorage) -> None:
        """Record that a visible call has written to a storage."""
        for unexplained in (self._empty, self._zeros, self._imported):
            unexplained.discard(storage)
        self._written.add(storage)

    def _is_unexplained(self, tensor: Tensor) -> bool:
        """Return whether no operator has written to an empty tensor, or a tensor of zeros has changed."""
        if _is_in(tensor, self._zeros) and has_values(tensor):
            with unobserved():
                return bool(tensor.any())
        return tensor.numel() > 0 and _is_in(tensor, self._empty)


def _is_in(tensor: Tensor, storages: WeakSet[torch.UntypedStorage]) -> bool:
    return any(storage in storages for storage in storages_of(tensor))
