"""Lazy expressions for the values of meta tensors, which are evaluated on the CPU only when needed."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from opcost.runtime.tensors import tensors_in
from opcost.torch_private.dispatch import Args, Kwargs, Operator

CPU = torch.device("cpu")
LARGEST_BYTES = 1 << 28


class ValuesUnavailable(Exception):
    """A meta tensor's values are unknown, are too large to evaluate, or can't be computed on the CPU."""


@dataclass(slots=True, eq=False)
class LazyView:
    """A tensor as a view of a `LazyStorage`. With no ``contents``, only its shape and dtype matter."""

    contents: LazyStorage | None
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor, contents: LazyStorage | None = None) -> LazyView:
        return LazyView(
            contents, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype
        )

    def evaluate(self) -> Tensor:
        """Compute the tensor on the CPU. A view with no ``contents`` gives zeros."""
        if self.contents is None:
            return torch.zeros((), dtype=self.dtype, device=CPU).expand(self.shape)
        return self.over(self.contents.evaluate())

    def over(self, storage: torch.UntypedStorage) -> Tensor:
        """Return a CPU tensor that views ``storage`` with this shape, strides and offset."""
        return torch.empty(0, dtype=self.dtype, device=CPU).set_(
            storage, self.offset, self.shape, self.stride
        )


@dataclass(slots=True, eq=False)
class LazyStorage:
    """The values of one storage at one moment, as the operator call that produced them.

    The values are result number ``index`` of the call or, for an in-place operator, its first argument
    afterwards.
    """

    size: int  # Bytes.
    layout: LazyView  # How the result lies in the storage.
    op: Operator
    args: Args = ()  # Each meta tensor is replaced by a LazyView.
    kwargs: Kwargs = field(default_factory=dict)
    index: int | None = 0  # None: the operator writes in place.
    depth: int = 0  # The longest chain of operators behind these values.
    widest: int = 0  # The bytes of the largest value that it is computed from.
    assumptions: frozenset[str] = frozenset()
    answers: dict[Hashable, Any] = field(default_factory=dict)  # Cached results of `mask_tiles.count_above`.
    _storage: torch.UntypedStorage | None = None

    def evaluate(self) -> torch.UntypedStorage:
        """Compute the values once, or raise `ValuesUnavailable`."""
        if self._storage is None:
            if self.size > LARGEST_BYTES:
                raise ValuesUnavailable
            try:
                self._storage = self._compute()
            except (RuntimeError, IndexError) as error:
                raise ValuesUnavailable from error
        return self._storage

    def freeze(self) -> None:
        """Compute the values now, and drop the expression so that chains of expressions stay short."""
        self.evaluate()
        self.op, self.args, self.kwargs, self.depth, self.widest = _frozen, (), {}, 0, 0

    def run(self, value_of: Callable[[LazyView], Any], first: Tensor | None = None) -> Any:
        """Call the operator on the CPU. ``value_of`` makes each tensor; ``first`` replaces the first one."""
        if first is None:
            args = substituted(self.args, value_of)
        else:
            args = [first, *substituted(self.args[1:], value_of)]
        return self.op(*args, **{key: substituted(value, value_of) for key, value in self.kwargs.items()})

    def _compute(self) -> torch.UntypedStorage:
        storage = torch.zeros(self.size, dtype=torch.uint8, device=CPU).untyped_storage()
        if self.index is not None:
            self.layout.over(storage).copy_(tensors_in(self.run(LazyView.evaluate))[self.index])
            return storage
        if (before := self.args[0].contents) is not None:
            storage.copy_(before.evaluate())
        self.run(LazyView.evaluate, self.layout.over(storage))
        return storage


def substituted(value: Any, value_of: Callable[[LazyView], Any]) -> Any:
    """Convert an operator's argument for the CPU, using ``value_of`` to make a tensor from each lazy view."""
    if isinstance(value, LazyView):
        return value_of(value)
    if isinstance(value, list | tuple):
        return [substituted(item, value_of) for item in value]
    return CPU if isinstance(value, torch.device) else value


def _frozen() -> None:
    """Do nothing. This replaces the operator of a storage whose values are already computed."""
