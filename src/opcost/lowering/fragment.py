"""A fragment: some ATen operators and the tensors between them, described but not held."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from opcost.lowering.sizes import Size, hint
from opcost.torch_private.dispatch import Kwargs
from opcost.torch_private.kernels import example_value


class StridedSpec(NamedTuple):
    """All of a dense or strided tensor but its values and its place in memory."""

    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: torch.Tensor) -> StridedSpec:
        """With each of torch's symbolic sizes at the value that it is being traced with."""
        shape, strides = (tuple(map(example_value, sizes)) for sizes in (tensor.shape, tensor.stride()))
        return StridedSpec(shape, strides, tensor.dtype, tensor.device)

    @property
    def order(self) -> tuple[int, ...]:
        """The dimensions in memory, the slowest first. Repeated ones count as slowest."""
        steps = [hint(stride) or math.inf for stride in self.strides]
        return tuple(sorted(range(len(steps)), key=lambda at: (-steps[at], self.shape[at] == 1)))

    @property
    def elements(self) -> int:
        """In the call that was traced."""
        return math.prod(map(hint, self.shape))

    @property
    def is_dense(self) -> bool:
        """Whether its elements fill a stretch of memory, each once."""
        return self.same_layout(self.dense())

    def dense(self, order: Sequence[int] | None = None) -> StridedSpec:
        """As a new tensor would be, with its dimensions in this order or in their own."""
        strides: list[Size] = [0] * len(self.shape)
        step: Size = 1
        for at in reversed(self.order if order is None else order):
            strides[at], step = step, step * (self.shape[at] or 1)
        return self._replace(strides=tuple(strides))

    def same_layout(self, other: StridedSpec) -> bool:
        """Whether both have each element at the same offset. The stride of a size of 1 leads nowhere."""
        steps = zip(self.shape, self.strides, other.strides, strict=False)
        return self.shape == other.shape and all(size == 1 or a == b for size, a, b in steps)


@dataclass(frozen=True, eq=False, slots=True)
class TensorRef:
    """One tensor of a fragment."""

    spec: StridedSpec


@dataclass(frozen=True, eq=False, slots=True)
class AtenCall:
    """One call of an ATen operator, with a `Ref` in place of each tensor."""

    op: Any
    args: tuple[Any, ...]
    kwargs: Kwargs
    results: tuple[TensorRef, ...]
    detached: bool = False
    """Whether gradients were off for this call alone."""
    returns_many: bool = False
    """Whether its results come in a list or a tuple."""

    @property
    def operands(self) -> list[TensorRef]:
        return [
            leaf for leaf in leaves((self.args, tuple(self.kwargs.values()))) if isinstance(leaf, TensorRef)
        ]


class Fragment(NamedTuple):
    inputs: Sequence[TensorRef]
    calls: Sequence[AtenCall]
    outputs: Sequence[TensorRef]


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """An operator's argument with a function applied to each item of its lists, tuples and dicts."""
    if isinstance(value, list | tuple):
        items = [map_leaves(item, function) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {name: map_leaves(item, function) for name, item in value.items()}
    return function(value)


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def hashable_key(value: Any, function: Callable[[Any], Any]) -> Any:
    """An operator's argument in a form that hashes, and keeps 1, 1.0 and True apart, and 0.0 and -0.0."""
    kind = type(value)
    if kind is int or value is None:
        return value
    if kind is float or kind is bool or kind is complex:
        return kind, repr(value)
    if isinstance(value, list | tuple):
        return tuple, *[hashable_key(item, function) for item in value]
    if isinstance(value, dict):
        return dict, *[(name, hashable_key(item, function)) for name, item in value.items()]
    if kind is slice:
        return slice, hashable_key((value.start, value.stop, value.step), function)
    return function(value)
