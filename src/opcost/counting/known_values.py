"""Computing the values of those meta tensors that don't depend on weights.

Many models branch on their masks, positions or token ids. On the meta device that fails, and on fake tensors
transformers takes other code paths. So we record how each such tensor was made, and compute it on the CPU
when the model or a cost rule needs its values. The model then takes the same path as in a real run.

A tensor whose values the model asks for can be at most 268 MB. That limit doesn't apply to a mask that only
attention reads, if it is an elementwise function of positions (see mask_tiles.py).
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from opcost.counting import assumptions, meta
from opcost.counting.assumptions import Assumption
from opcost.counting.lazy_values import (
    CPU,
    LARGEST_BYTES,
    LazyStorage,
    LazyView,
    ValuesUnavailable,
    substituted,
)
from opcost.counting.literals import LiteralRecorder
from opcost.runtime.tensors import has_values, is_strided, tensors_in
from opcost.torch_private import dispatch
from opcost.torch_private.dispatch import Args, Kwargs, Operator, Schema, schema_of
from opcost.torch_private.tensor_state import PLAIN_TYPES, has_storage

NOT_RUN = object()

_NEEDS_VALUES = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
_OVERWRITING = ("aten.fill_", "aten.zero_", "aten.copy_")
_MAX_DEPTH = 48  # An expression is evaluated by recursion.
# An expression that is too deep is evaluated at once if it is this small, and otherwise forgotten.
_LARGEST_EAGER_BYTES = 1 << 20
# A real floating-point tensor with more elements than this is taken for a weight, and not copied.
_LARGEST_COPIED = 1 << 22

_StorageTable = WeakKeyDictionary[torch.UntypedStorage, LazyStorage | None]
_persistent: _StorageTable = WeakKeyDictionary()  # Filled by `known_values`, and read by every later count.


class _ActiveTables(threading.local):
    """The `KnownValues` of the counts that are running in this thread, outermost first."""

    def __init__(self) -> None:
        self.stores: list[KnownValues] = []


_active = _ActiveTables()


@contextmanager
def known_values() -> Iterator[None]:
    """Remember the values of meta tensors made inside, such as buffers and inputs, for later counts."""
    values = KnownValues(_persistent)
    with _ValueRecorder(values).pushed(), LiteralRecorder(values.learn):
        yield


def note(text: str) -> None:
    """Add a note to the report of each running count, to say what a rule had to assume."""
    for store in _active.stores:
        store.notes[text] = None


def expression_of(tensor: Tensor) -> LazyView | None:
    """Return the lazy expression for a meta tensor's values, if the running count knows them."""
    view = _active.stores[-1].view(tensor) if _active.stores else None
    if view is not None and view.contents is not None:
        for text in view.contents.assumptions:
            note(text)
    return view


def values_of(tensor: Tensor) -> Tensor | None:
    """Return a real tensor itself, or a meta tensor's values on the CPU, or None if they aren't known."""
    if has_values(tensor):
        return tensor
    with suppress(ValuesUnavailable), evaluating():
        if (view := expression_of(tensor)) is not None:
            return view.evaluate()
    return None


@contextmanager
def evaluating() -> Iterator[None]:
    """Hide the block's work from dispatch modes and autograd, and restore the random state afterwards."""
    with dispatch.unobserved(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        yield


class KnownValues:
    """A table of lazy expressions for meta storages that depend only on constants, inputs and assumptions."""

    def __init__(self, table: _StorageTable | None = None) -> None:
        self.notes: dict[str, None] = {}  # A dict serves as an ordered set.
        self._table: _StorageTable = WeakKeyDictionary() if table is None else table

    @contextmanager
    def visible_to_rules(self) -> Iterator[None]:
        """Make this the table that cost rules read through `values_of` and `expression_of` in the block."""
        _active.stores.append(self)
        try:
            yield
        finally:
            _active.stores.remove(self)

    def view(self, tensor: Tensor) -> LazyView | None:
        """Return the lazy expression for a meta tensor's values, or None if they aren't known."""
        contents = self._contents(tensor)
        return None if contents is None else LazyView.of(tensor, contents)

    def assume_input(self, name: str, tensor: Tensor) -> None:
        """Assume values for a meta input whose values are unknown, if its name suggests some."""
        if _is_plain_meta(tensor) and self._contents(tensor) is None:
            self._assume(tensor, assumptions.for_input(name, tensor))

    def learn(self, tensor: Tensor, values: Tensor) -> None:
        """Record that a new meta tensor has these values."""
        if _is_plain_meta(tensor):
            size = tensor.untyped_storage().nbytes()
            self._set(tensor, LazyStorage(size, LazyView.of(tensor), lambda: values))

    def run_on_values(self, op: Operator, args: Args, kwargs: Kwargs, inputs: list[Tensor]) -> Any:
        """Run an operator that reads its meta inputs, such as ``item`` or ``nonzero``, on the known values.

        Return NOT_RUN if the operator doesn't need values, or if they aren't known.
        """
        name = schema_of(op).name
        is_copy_out = kwargs.get("device") == CPU or (name == "aten.copy_" and not args[0].is_meta)
        if not (_needs_values(op) or (is_copy_out and name in ("aten._to_copy", "aten.copy_"))):
            return NOT_RUN
        with suppress(ValuesUnavailable):
            if name == "aten.index":  # Only a mask decides the result's shape.
                if not any(index is not None and index.dtype == torch.bool for index in args[1]):
                    return NOT_RUN
                indices = [self._read(i) if i is not None and i.dtype == torch.bool else i for i in args[1]]
                out = op(args[0], indices)
                self.record(op, args, kwargs, inputs, out)
                return out
            real_args = self._read(args)
            real_kwargs = {key: self._read(value) for key, value in kwargs.items()}
            with evaluating():
                real = op(*real_args, **real_kwargs)
                if is_copy_out:
                    return real
                out = meta.on_meta(real)
            for meta_tensor, values in zip(tensors_in(out), tensors_in(real), strict=True):
                self.learn(meta_tensor, values)
            return tuple(out) if isinstance(real, tuple) else out
        return NOT_RUN

    def record(self, op: Operator, args: Args, kwargs: Kwargs, inputs: list[Tensor], out: Any) -> None:
        """Update the table after an operator has run on meta tensors."""
        schema = schema_of(op)
        if schema.is_view or "empty" in schema.name:
            return
        if schema.name in assumptions.JOINERS and not schema.writes:
            makers = {contents.op if (contents := self._contents(arg)) else None for arg in args}
            if joined := assumptions.for_joined_tests(makers):
                self._assume(out, joined)
                return
        read = inputs[1:] if _ignores_first(schema.name) else inputs
        if all(map(self._knows, read)):
            self._record_known(schema, op, args, kwargs, inputs, out)
        elif schema.writes:
            self._forget_written(schema, args, kwargs)
        elif (at := assumptions.CHOOSERS.get(schema.name)) is not None:
            for indices in filter(_is_plain_meta, tensors_in(out)[at : at + 1]):
                self._assume(indices, assumptions.for_choice(schema, args, kwargs, indices))
        elif _is_plain_meta(out):
            self._assume(out, assumptions.for_finite_test(schema.name, args))

    def _record_known(
        self, schema: Schema, op: Operator, args: Args, kwargs: Kwargs, inputs: list[Tensor], out: Any
    ) -> None:
        """Record expressions for the results of an operator whose inputs are all known."""
        sources = [contents for tensor in inputs if (contents := self._contents(tensor)) is not None]
        assumed = frozenset().union(*(contents.assumptions for contents in sources))
        depth = 1 + max((contents.depth for contents in sources), default=0)
        widest = max((max(contents.size, contents.widest) for contents in sources), default=0)
        captured = self._captured(args), {key: self._captured(value) for key, value in kwargs.items()}
        results: list[tuple[int | None, Tensor]]
        if schema.writes:
            writes_one = schema.writes_first and len(schema.written(args, kwargs)) == 1
            is_simple = writes_one and _is_plain_meta(args[0])
            is_whole = is_simple and (
                self._knows(args[0]) or args[0].nbytes == args[0].untyped_storage().nbytes()
            )
            self._forget_written(schema, args, kwargs)
            results = [(None, args[0])] if is_whole else []
        else:
            old = {id(tensor.untyped_storage()) for tensor in inputs if _is_plain_meta(tensor)}
            made = enumerate(tensors_in(out))
            results = [(at, t) for at, t in made if _is_plain_meta(t) and id(t.untyped_storage()) not in old]
        for index, tensor in results:
            size = tensor.untyped_storage().nbytes()
            contents = LazyStorage(size, LazyView.of(tensor), op, *captured, index, depth, widest, assumed)
            with suppress(ValuesUnavailable):
                if depth > _MAX_DEPTH:
                    if max(size, widest) > _LARGEST_EAGER_BYTES:
                        continue
                    with evaluating():
                        contents.freeze()
                self._set(tensor, contents)

    def _forget_written(self, schema: Schema, args: Args, kwargs: Kwargs) -> None:
        """Mark the tensors that an operator has written to as unknown."""
        for tensor in tensors_in(schema.written(args, kwargs)):
            if self._contents(tensor) is not None:
                self._set(tensor, None)

    def _assume(self, tensor: Tensor, assumption: Assumption | None) -> None:
        if assumption is None:
            return
        make_values, text = assumption
        layout = LazyView.of(tensor)
        layout.shape = tuple(n if step else 1 for n, step in zip(layout.shape, layout.stride, strict=True))
        size = tensor.untyped_storage().nbytes()
        self._set(tensor, LazyStorage(size, layout, make_values, assumptions=frozenset([text])))

    def _set(self, tensor: Tensor, contents: LazyStorage | None) -> None:
        self._table[tensor.untyped_storage()] = contents

    def _contents(self, tensor: Tensor) -> LazyStorage | None:
        if type(tensor) not in PLAIN_TYPES or not tensor.is_meta:
            return None
        try:
            storage = tensor.untyped_storage()
        except RuntimeError:  # The tensor is sparse, or a transform's wrapper.
            return None
        return self._table.get(storage, _persistent.get(storage) if _persistent else None)

    def _knows(self, tensor: Tensor) -> bool:
        """Return whether a meta tensor's values are known, or a real tensor is small enough to copy."""
        if tensor.is_meta or type(tensor) is not Tensor or not is_strided(tensor):
            return self._contents(tensor) is not None
        if tensor.is_floating_point():
            return tensor.numel() <= _LARGEST_COPIED
        return tensor.nbytes <= LARGEST_BYTES

    def _captured(self, value: Any) -> Any:
        """Capture an argument's present value for an expression, keeping no tensor of the model's alive."""
        if isinstance(value, Tensor):
            if value.is_meta or not self._knows(value):
                return LazyView.of(value, self._contents(value))
            with dispatch.unobserved():
                return value.detach().to(CPU, copy=True)
        return [self._captured(item) for item in value] if isinstance(value, list | tuple) else value

    def _read(self, value: Any) -> Any:
        """Return an argument with its meta tensors evaluated on the CPU, or raise `ValuesUnavailable`."""
        if isinstance(value, list | tuple):
            return [self._read(item) for item in value]
        if not (isinstance(value, Tensor) and value.is_meta):
            return substituted(value, LazyView.evaluate)
        if (contents := self._contents(value)) is None:
            raise ValuesUnavailable
        with evaluating():
            values = LazyView.of(value, contents).evaluate()
        self.notes.update(dict.fromkeys(sorted(contents.assumptions)))
        return values


class _ValueRecorder(dispatch.Mode):
    """A dispatch mode that records known values while no count is running, as when a model is built."""

    def __init__(self, values: KnownValues) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._values = values

    def dispatch(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        inputs = tensors_in(*args, *kwargs.values())
        if not meta.is_involved(inputs, kwargs):
            return dispatch.run(op, args, kwargs, inputs)
        if (out := self._values.run_on_values(op, args, kwargs, inputs)) is NOT_RUN:
            out = meta.run(op, args, kwargs, inputs)
            self._values.record(op, args, kwargs, inputs, out)
        return out


@cache
def _needs_values(op: Operator) -> bool:
    return any(tag in _NEEDS_VALUES for tag in getattr(op, "tags", ())) and not schema_of(op).writes


@cache
def _ignores_first(name: str) -> bool:
    """Return whether an operator uses only the shape and dtype of its first argument."""
    return name.endswith("_like") or name.startswith("aten.new_") or name in _OVERWRITING


def _is_plain_meta(value: Any) -> bool:
    return type(value) in PLAIN_TYPES and value.is_meta and is_strided(value) and has_storage(value)
