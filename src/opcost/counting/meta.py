"""Running operators on meta tensors, with a cache for speed and a clear error where values are needed."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opcost.costs import Cost
from opcost.errors import CountError
from opcost.runtime.tensors import is_strided, tensors_in
from opcost.torch_private import dispatch
from opcost.torch_private.dispatch import Args, Kwargs, Operator
from opcost.torch_private.tensor_state import PLAIN_TYPES, VALUE_ERRORS

_SCALARS = frozenset(
    {int, float, bool, complex, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
)
META = torch.device("meta")
_CACHE_SIZE = 512  # A transformer's layer, forward and backward, takes about 100.

ASSUMED_WRONGLY = "it failed on the values assumed for its meta inputs"

# These phrases mark torch's errors for reading the values of a meta or fake tensor.
_NO_VALUES = (
    "cannot be called on meta tensors",
    "Cannot copy out of meta tensor",
    "can't convert meta device type tensor",
    "data-independent implementation does not exist",
    "data-dependent",
    "with Meta tensors, but there was no",
    "with arguments from the 'Meta' backend",
    "cannot repeat_interleave a meta tensor",
    "Cannot access data pointer of Tensor",
    "is not supported for tensor subclasses",
    ASSUMED_WRONGLY,
)


class _MetaLayout(NamedTuple):
    """The shape, strides and dtype from which a cached meta result is rebuilt."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


class _CachedResult(NamedTuple):
    """An operator's cached result and cost. Each item is a new tensor's layout, or the index of an input."""

    container: type | None
    items: tuple[_MetaLayout | int | None, ...]
    cost: Cost | None


class MetaCache:
    """A cache of meta results and their costs, keyed by operator, shapes, strides, dtypes and scalars.

    Most of torch's shape functions are slow Python, and a model's layers repeat the same calls.
    """

    def __init__(self) -> None:
        self._results: dict[Hashable, _CachedResult] = {}

    @staticmethod
    def key(op: Operator, args: Args, kwargs: Kwargs) -> Hashable | None:
        """Return a call's cache key, or None unless its arguments are plain meta tensors and constants."""
        storages: list[int] = []
        try:
            values = _signature((*args, *kwargs.values()), storages)
        except (TypeError, RuntimeError):  # Sparse and nested tensors have no storage or no strides.
            return None
        return (id(op), values, *kwargs, torch.get_default_dtype())

    def replay(self, key: Hashable, inputs: list[Tensor]) -> tuple[Any, Cost | None] | None:
        """Return a rebuilt result and its cost, or None on a cache miss."""
        result = self._results.get(key)
        if result is None:
            return None
        if result.container is None:
            return _rebuild(result.items[0], inputs), result.cost
        return result.container(_rebuild(item, inputs) for item in result.items), result.cost

    def store(self, key: Hashable, inputs: list[Tensor], out: Any, cost: Cost | None) -> None:
        """Cache a result that consists of new meta tensors and inputs written in place, but not views."""
        container = type(out) if type(out) in (tuple, list) else None
        taken = {id(tensor.untyped_storage()) for tensor in inputs}
        positions = {id(tensor): index for index, tensor in enumerate(inputs)}
        items: list[_MetaLayout | int | None] = []
        results = out if container else [out]
        for item in results:
            if item is None or id(item) in positions:
                items.append(positions.get(id(item)))
            elif _is_plain(item) and item.storage_offset() == 0 and id(item.untyped_storage()) not in taken:
                taken.add(id(item.untyped_storage()))
                items.append(_MetaLayout(item.shape, item.stride(), item.dtype))
            else:
                return
        if len(self._results) >= _CACHE_SIZE:  # A learning rate that changes each step would fill any size.
            self._results.clear()
        self._results[key] = _CachedResult(container, tuple(items), cost)


def is_involved(inputs: list[Tensor], kwargs: Kwargs) -> bool:
    """Return whether an operator takes or makes meta tensors."""
    for tensor in inputs:
        if tensor.is_meta:
            return True
    return bool(kwargs) and kwargs.get("device") == META


def run(op: Operator, args: Args, kwargs: Kwargs, inputs: list[Tensor]) -> Any:
    """Run an operator, with our own shape function for `_grouped_mm`, as torch's takes only 16-bit floats."""
    is_grouped = dispatch.schema_of(op).name == "aten._grouped_mm"
    if is_grouped and any(tensor.untyped_storage().device == META for tensor in inputs):
        return _grouped_product(*args, **kwargs)
    return dispatch.run(op, args, kwargs, inputs)


def on_meta(value: Any) -> Any:
    """Replace a tensor or a device by its meta form. A list or a tuple of tensors becomes a list."""
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=META)
    if isinstance(value, torch.device):
        return META
    if isinstance(value, list | tuple) and tensors_in(value):
        return [on_meta(item) for item in value]
    return value


def missing_values(error: BaseException, module: str) -> CountError | None:
    """Return a clearer error if ``error`` comes from reading a meta or fake tensor's values, or else None."""
    if isinstance(error, CountError):
        return None
    if not (isinstance(error, VALUE_ERRORS) or any(words in str(error) for words in _NO_VALUES)):
        return None
    subject = f"module {module!r}" if module else "the model"
    return CountError(
        f"{subject} needs the values of a tensor, and meta and fake "
        "tensors have none. Count it with real weights and inputs on a device such as the CPU (random "
        "weights will do, and fewer layers if it is too big), or choose a code path that doesn't "
        f"depend on values. The cause: {str(error).splitlines()[0][:160]}"
    )


def _grouped_product(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Return an empty tensor with the shape and dtype of a grouped product's result."""
    if a.size(-1) != b.size(-2):
        raise RuntimeError(f"grouped_mm: can't multiply shapes {tuple(a.shape)} and {tuple(b.shape)}")
    groups = []  # Where only one operand is flat, the groups' results lie side by side.
    if a.dim() == b.dim() == 3:
        groups = [a.size(0)]
    elif a.dim() == b.dim():
        if offs is None:
            raise RuntimeError("grouped_mm: two flat operands need offsets")
        groups = [offs.size(0)]
    return a.new_empty((*groups, a.size(-2), b.size(-1)), dtype=out_dtype or a.dtype)


def _rebuild(item: _MetaLayout | int | None, inputs: list[Tensor]) -> Tensor | None:
    if isinstance(item, _MetaLayout):
        return torch.empty_strided(item.shape, item.stride, dtype=item.dtype, device=META)
    return None if item is None else inputs[item]


def _is_plain(value: Any) -> bool:
    if type(value) not in PLAIN_TYPES or not value.is_meta:
        return False
    return is_strided(value) and not (value.is_conj() or value.is_neg())


def _signature(values: Args, storages: list[int]) -> tuple[Any, ...]:
    """Return a hashable description of some arguments, or raise TypeError for one that can't be cached."""
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in PLAIN_TYPES and value.is_meta:
            # The bytes read depend on which arguments share memory.
            storage = id(value.untyped_storage())
            storages.append(storage)
            first = storages.index(storage)
            parts.append((value.shape, value.stride(), value.dtype, value.storage_offset(), first))
        elif kind in _SCALARS:
            parts.append((kind, value))  # The type too, as 1 == 1.0 == True.
        elif kind in (list, tuple):
            parts.append(_signature(value, storages))
        else:
            raise TypeError(kind)
    return tuple(parts)
