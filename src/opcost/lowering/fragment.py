"""The input of lowering: a list of ATen calls on tensors that are described, but not held."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from opcost.lowering.sizes import Size, hint
from opcost.torch_private.dispatch import Args, Kwargs, Operator
from opcost.torch_private.kernels import example_value


class StridedSpec(NamedTuple):
    """A strided tensor's metadata, like a fake tensor's, with sizes that may be symbolic."""

    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: torch.Tensor) -> StridedSpec:
        """Describe a tensor. Each of torch's symbolic sizes becomes the value that it is traced with."""
        shape = tuple(map(example_value, tensor.shape))
        strides = tuple(map(example_value, tensor.stride()))
        return StridedSpec(shape, strides, tensor.dtype, tensor.device)

    @property
    def order(self) -> tuple[int, ...]:
        """The dimensions in memory order, the slowest first. Those of stride 0 count as slowest."""
        steps = [hint(stride) or math.inf for stride in self.strides]
        return tuple(sorted(range(len(steps)), key=lambda at: (-steps[at], self.shape[at] == 1)))

    @property
    def elements(self) -> int:
        """The number of elements, at the traced sizes."""
        return math.prod(map(hint, self.shape))

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill a stretch of memory, with no gap and no overlap."""
        return self.same_layout(self.dense())

    @property
    def has_ambiguous_order(self) -> bool:
        """Whether the stride of a dimension of size 1, which moves no element, may decide a later layout."""
        return 1 in self.shape and not self.same_layout(self.dense(range(len(self.shape))))

    def dense(self, order: Sequence[int] | None = None) -> StridedSpec:
        """Return this spec with dense strides, in the given memory order or else in its own."""
        strides: list[Size] = [0] * len(self.shape)
        step: Size = 1
        for at in reversed(self.order if order is None else order):
            strides[at] = step
            step = step * (self.shape[at] or 1)
        return self._replace(strides=tuple(strides))

    def same_layout(self, other: StridedSpec) -> bool:
        """Return whether both have one shape and equal strides, ignoring dimensions of size 1."""
        steps = zip(self.shape, self.strides, other.strides, strict=False)
        return self.shape == other.shape and all(size == 1 or a == b for size, a, b in steps)


@dataclass(frozen=True, eq=False, slots=True)
class TensorRef:
    """A stand-in for one tensor of a fragment. References are compared by identity."""

    spec: StridedSpec


@dataclass(frozen=True, eq=False, slots=True)
class AtenCall:
    """One call of an ATen operator, with a `TensorRef` in place of each tensor."""

    op: Operator
    args: tuple[Any, ...]
    kwargs: Kwargs
    results: tuple[TensorRef, ...]
    detached: bool = False
    """Whether gradients were off for this call alone."""
    returns_many: bool = False
    """Whether the operator returns a list or a tuple, even one of a single tensor."""
    through_data: bool = False
    """Whether the call writes to its first operand without moving that tensor's version counter."""

    @property
    def operands(self) -> list[TensorRef]:
        return refs_in(self.args, self.kwargs)


class Fragment(NamedTuple):
    """A straight-line function of ATen calls, which is to become one kernel."""

    inputs: Sequence[TensorRef]
    calls: Sequence[AtenCall]
    outputs: Sequence[TensorRef]


def map_leaves(value: object, function: Callable[[Any], Any]) -> Any:
    """Apply a function to each leaf of nested lists, tuples and dicts, and keep their structure."""
    if isinstance(value, list | tuple):
        items = [map_leaves(item, function) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {name: map_leaves(item, function) for name, item in value.items()}
    return function(value)


def leaves(value: object) -> Iterator[Any]:
    """Yield the leaves of nested lists and tuples. A dict counts as a leaf."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def refs_in(args: Args, kwargs: Kwargs) -> list[TensorRef]:
    """Return the tensors among a call's arguments."""
    return [leaf for leaf in leaves((args, tuple(kwargs.values()))) if isinstance(leaf, TensorRef)]


def hashable_key(value: object, function: Callable[[Any], object]) -> object:
    """Return a hashable key for an operator's argument, which keeps apart values that only compare equal.

    Those are 1, 1.0 and True, and 0.0 and -0.0. A list also differs from a tuple, as it does in an index.
    `function` gives the key of each leaf that is neither a number nor None.
    """
    kind = type(value)
    if kind is int or value is None:
        return value
    if kind is float or kind is bool or kind is complex:
        return kind, repr(value)
    if isinstance(value, list | tuple):
        container = list if isinstance(value, list) else tuple
        return container, *[hashable_key(item, function) for item in value]
    if isinstance(value, dict):
        return dict, *[(name, hashable_key(item, function)) for name, item in value.items()]
    if isinstance(value, slice):
        return slice, hashable_key((value.start, value.stop, value.step), function)
    return function(value)
