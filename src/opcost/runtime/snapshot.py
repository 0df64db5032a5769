"""Saving and restoring whatever running a model changes."""

from __future__ import annotations

import random
import warnings
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from opcost.runtime.call import Call
from opcost.runtime.interrupts import safe_interrupts, uninterrupted
from opcost.runtime.object_state import ObjectState, Undo
from opcost.runtime.tensors import (
    distinct_bytes,
    has_values,
    is_strided,
    restart_history,
    storages_of,
    tensors_in,
)
from opcost.torch_private import dispatch
from opcost.torch_private.dispatch import Args, Kwargs, Operator, Schema
from opcost.torch_private.tensor_state import (
    base_of,
    gradient_hooks,
    inner_tensors,
    is_view,
    parametrization_cache,
    set_version,
    version_of,
)

_BYTES_COPIED_AT_ONCE = 16 << 20


class _Copy(NamedTuple):
    target: Tensor
    values: Tensor
    version: int


class Snapshot:
    """The saved state of a call's model, its arguments and the random generators, restored after each run.

    Attributes and containers are copied shallowly. Tensors may fill the machine's memory, so only the small
    buffers and arguments are copied at once, and the others when an operator first takes them. Parameters,
    and tensors that only a closure holds, are copied when an operator first writes to them. Only `watching`
    sees operators. So run the model under `watching` first, and repeat that run under `repeating`.
    """

    def __init__(self, call: Call, is_repeated: bool = False) -> None:
        """``is_repeated`` also saves the numbers in globals and closures that the call assigns to."""
        self._clears_gradients = bool(call.backward)
        self._undo: list[Undo] = []
        self._tensors: dict[int, _TensorState] = {}
        self._values: dict[Hashable, _Copy] = {}
        self._written: set[Hashable] = set()
        self._written_storages: set[int] = set()
        self._uncopied: dict[int, list[Tensor]] = {}  # The large buffers and arguments, by storage.
        self.optimizers: set[torch.optim.Optimizer] = set()  # Those that were saved whole before a step.
        self.objects = ObjectState(keeps_counters=is_repeated)
        with dispatch.unobserved():
            self.objects.keep([call.model, call.backward], [call.args, call.kwargs, parametrization_cache()])
            self._keep_tensors()
            self._keep_random_state()
        tensors = self.objects.tensors
        self._needs_watching = call.module is None or not tensors or any(map(has_values, tensors))

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Track the model's writes inside the block, and restore everything on leaving.

        Enter before any observer.
        """
        with safe_interrupts():
            try:
                with _WriteTracker(self).pushed() if self._needs_watching else nullcontext():
                    self._clear_gradients()
                    torch.clear_autocast_cache()  # Casts kept from an earlier run would go uncounted.
                    yield
            finally:
                self.restore()

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """Surround a repeat of a watched run, with no mode to slow it, and undo its known writes on leaving.

        Only `restore` searches for new writes that torch doesn't record, so call that after the last repeat.
        """
        try:
            self._clear_gradients()
            yield
        finally:
            uninterrupted(partial(self._restore, everywhere=False))

    def _clear_gradients(self) -> None:
        """Start with no ``.grad``, as after ``zero_grad``, so that a backward pass always costs the same."""
        parametrization_cache().clear()  # A backward pass of ours would free the graphs of cached weights.
        if self._clears_gradients:
            for state in self._tensors.values():
                state.clear_gradient()

    def restore(self) -> None:
        """Restore the saved state, even if Ctrl-C is pressed meanwhile. Warn of what can't be restored."""
        uninterrupted(partial(self._restore, everywhere=True))

    def is_written(self, tensor: Tensor) -> bool:
        """Return whether a run has been seen to write to a tensor's memory."""
        return any(id(storage) in self._written_storages for storage in storages_of(tensor))

    def has_seen_writes(self) -> bool:
        """Return whether a run has been seen to write to any tensor that existed before it."""
        return bool(self._written)

    def saved_values(self, tensor: Tensor) -> Tensor | None:
        """Return the copy of a dense tensor's values, if there is one."""
        copy = self._values.get(_geometry(tensor))
        return copy.values if copy else None

    def _restore(self, everywhere: bool) -> None:
        """Run every undo step, even if some fail, and then warn of what couldn't be put back."""
        failures = []
        with dispatch.unobserved():
            self._find_hidden_writes(everywhere)
            for undo in self._undo_steps():
                try:
                    undo()
                except Exception as error:
                    failures.append(f"{_subject_of(undo)} ({type(error).__name__}: {error})")
        failures += self.objects.note_iterators()
        if failures:
            warnings.warn(
                f"running the model changed what opcost can't put back: {'; '.join(failures)}", stacklevel=2
            )

    def _find_hidden_writes(self, everywhere: bool) -> None:
        """Note the copied memory that has changed unwatched: where its version says so, or ``everywhere``."""
        if everywhere:
            self.objects.find_written_arrays()
        for key, (target, values, version) in self._values.items():
            is_suspect = key not in self._written and (everywhere or version_of(target) != version)
            if is_suspect and _is_allocated(target) and not _has_same_bytes(target, values):
                self._note_written(key, target)

    def _note_written(self, key: Hashable, tensor: Tensor) -> None:
        self._written.add(key)
        self._written_storages.update(map(id, storages_of(tensor)))

    def _undo_steps(self) -> Iterator[Undo]:
        for key, (target, values, _) in reversed(self._values.items()):
            if key in self._written:  # Other memory may be read-only, or in use by another thread.
                yield partial(_restore_values, target, values)
        # Aliases share a version counter, so the state that was saved first is restored last.
        yield from (state.restore for state in reversed(self._tensors.values()))
        yield from self.objects.undo_steps()
        yield torch.clear_autocast_cache
        yield from self._undo

    def keep_tensor(self, tensor: Tensor) -> None:
        """Save a tensor's metadata, such as its ``.grad`` and version, unless it is saved already."""
        if id(tensor) not in self._tensors and not nn.parameter.is_lazy(tensor):
            self._tensors[id(tensor)] = _TensorState(tensor)

    def keep_found_leaf(self, tensor: Tensor) -> None:
        """Save a leaf tensor that is first seen during the run, and clear its gradient like the others'."""
        if id(tensor) not in self._tensors and not nn.parameter.is_lazy(tensor):
            self.keep_tensor(tensor)
            if self._clears_gradients:
                self._tensors[id(tensor)].clear_gradient()

    def keep_values(self, tensor: Tensor, *, written: bool) -> None:
        """Copy a tensor's values, unless they are copied already.

        ``written`` says that an operator is about to write to the tensor. Otherwise the copy is a precaution
        against writes that no operator shows, and is restored only if the values have changed.
        """
        if not has_values(tensor) or nn.parameter.is_lazy(tensor):
            return
        if (parts := inner_tensors(tensor)) is not None:
            for part in parts:
                self.keep_values(part, written=written)
            return
        key: Hashable = id(tensor)
        target = tensor.detach()
        if is_strided(tensor) and not tensor.is_quantized:
            if not tensor.untyped_storage().nbytes():  # Empty, or freed by a sharding wrapper.
                return
            key = _geometry(tensor)
            for dim, stride in enumerate(tensor.stride()):
                if stride == 0 and tensor.numel():  # Nothing can be copied into a broadcast axis.
                    target = target.narrow(dim, 0, 1)
        elif not written:
            return
        if key not in self._values:
            self._values[key] = _Copy(target, target.clone(), version_of(target))
        if written:
            self._note_written(key, target)

    def keep_used(self, tensor: Tensor) -> None:
        """Copy the large buffers and arguments that share memory with a tensor that an operator takes."""
        if self._uncopied:
            for storage in storages_of(tensor):
                for owner in self._uncopied.pop(id(storage), ()):
                    self.keep_values(owner, written=False)

    def _keep_tensors(self) -> None:
        """Save every reachable tensor's metadata, and the values of the smallest that aren't weights."""
        for tensor in (*self.objects.tensors, *self.objects.distant_tensors):
            self.keep_tensor(tensor)
            if nn.parameter.is_lazy(tensor):
                self._undo.append(partial(_make_lazy_again, tensor, type(tensor), tensor.data))
        ready = [tensor for tensor in self.objects.tensors if id(tensor) in self._tensors]
        others = [tensor for tensor in ready if not isinstance(tensor, nn.Parameter) and has_values(tensor)]
        if not others:
            return
        weights = {id(s) for t in ready if isinstance(t, nn.Parameter) for s in storages_of(t)}
        room = _BYTES_COPIED_AT_ONCE
        for tensor in sorted(others, key=distinct_bytes):
            storages = list(map(id, storages_of(tensor)))
            if not weights.isdisjoint(storages):
                continue
            room -= distinct_bytes(tensor)
            if room >= 0:
                self.keep_values(tensor, written=False)
            else:
                for storage in storages:
                    self._uncopied.setdefault(storage, []).append(tensor)

    def _keep_random_state(self) -> None:
        self._undo.append(partial(random.setstate, random.getstate()))
        self._undo.append(partial(np.random.set_state, np.random.get_state()))
        self._undo.append(partial(torch.set_rng_state, torch.get_rng_state()))
        tensors = (state.tensor for state in self._tensors.values())
        for device in {t.device for t in tensors if has_values(t) and not t.is_cpu}:
            backend = torch.get_device_module(device)
            self._undo.append(partial(backend.set_rng_state, backend.get_rng_state(device), device))


class _TensorState:
    """The saved metadata of one tensor: its storage, layout, version, gradient, autograd flags and hooks."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._data = tensor.data if is_strided(tensor) and inner_tensors(tensor) is None else None
        self._version = version_of(tensor)
        self._is_leaf = _is_leaf(tensor)
        self._requires_grad = tensor.requires_grad
        self._grad = tensor.grad if self._is_leaf else None
        self._hooks = {key for table in gradient_hooks(tensor) for key in table}

    def clear_gradient(self) -> None:
        if self._grad is not None:
            self.tensor.grad = None

    def restore(self) -> None:
        """Put back the tensor's layout, gradient, `requires_grad`, version and hooks."""
        tensor = self.tensor
        if self._data is not None and _geometry(tensor) != _geometry(self._data):
            tensor.data = self._data
        if self._is_leaf and not is_view(tensor) and not tensor.is_leaf:
            tensor.detach_()  # An in-place operator tied it into our graph.
        if self._is_leaf and _is_leaf(tensor):
            if tensor.requires_grad != self._requires_grad:
                tensor.requires_grad_(self._requires_grad)
            if tensor.grad is not self._grad:
                tensor.grad = self._grad
        restart_history(base_of(tensor))
        if version_of(tensor) != self._version:
            set_version(tensor, self._version)
        for table in gradient_hooks(tensor):
            for key in table.keys() - self._hooks:
                del table[key]


class _WriteTracker(dispatch.Mode):
    """A mode that saves each existing tensor in a snapshot before it is written or gets a gradient."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._snapshot = snapshot
        self._fresh: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def dispatch(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Save what an operator is about to overwrite, run it, and note the storages that it made."""
        schema = dispatch.schema_of(op)
        if schema.name.startswith("prim."):
            return op(*args, **kwargs)
        inputs = tensors_in(*args, *kwargs.values())
        with dispatch.unobserved():
            self._before(schema, args, kwargs, inputs)
        out = dispatch.run(op, args, kwargs, inputs)
        if not (schema.is_view or schema.writes):
            with dispatch.unobserved():
                old = {id(storage) for tensor in inputs for storage in storages_of(tensor)}
                self._fresh.update(s for t in tensors_in(out) for s in storages_of(t) if id(s) not in old)
        return out

    def _before(self, schema: Schema, args: Args, kwargs: Kwargs, inputs: list[Tensor]) -> None:
        """Save the tensors and generators that an operator is about to change."""
        for tensor in inputs:
            self._snapshot.keep_used(tensor)
            if tensor.requires_grad and _is_leaf(tensor) and self._is_old(tensor):
                self._snapshot.keep_found_leaf(tensor)
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Generator):
                self._snapshot.objects.keep_generator(value)
        # FSDP writes to scratch buffers, and copies would add up to the whole model.
        if schema.name.startswith("fsdp."):
            return
        for tensor in filter(self._is_old, tensors_in(schema.all_written(args, kwargs))):
            self._snapshot.keep_tensor(tensor)
            self._snapshot.keep_values(tensor, written=True)

    def _is_old(self, tensor: Tensor) -> bool:
        """Return whether a tensor's memory existed before the run began."""
        return not any(storage in self._fresh for storage in storages_of(tensor))


def _is_leaf(tensor: Tensor) -> bool:
    """Return whether a tensor can have a ``.grad`` of its own.

    A view of a weight that was made under ``no_grad`` can't. torch calls it a leaf until the weight changes,
    and raises if it is asked after that.
    """
    return not (is_view(tensor) and base_of(tensor).requires_grad) and tensor.is_leaf


def _is_allocated(tensor: Tensor) -> bool:
    """Return False for a tensor whose memory a sharding wrapper has freed."""
    return not is_strided(tensor) or bool(tensor.untyped_storage().nbytes())


def _restore_values(target: Tensor, values: Tensor) -> None:
    if _is_allocated(target):
        with torch.inference_mode(target.is_inference()), torch.no_grad():
            target.copy_(values)


def _make_lazy_again(tensor: Tensor, kind: type[Tensor], placeholder: Tensor) -> None:
    """Turn a lazy module's parameter, which the run has materialised, back into an uninitialised one."""
    if type(tensor) is not kind:
        tensor.grad = None
        tensor.data = placeholder
        tensor.__class__ = kind


def _subject_of(undo: Undo) -> str:
    """Name the kind of object that an undo step restores, for a warning."""
    subject = undo.args[0] if isinstance(undo, partial) else getattr(undo, "__self__", undo)
    if isinstance(subject, _TensorState):
        subject = subject.tensor
    return f"a {type(subject).__name__}"


def _geometry(tensor: Tensor) -> Hashable:
    """Return a key that identifies the memory that a tensor views, and how it views it."""
    return id(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _has_same_bytes(tensor: Tensor, copy: Tensor) -> bool:
    """Compare two tensors' bytes. Unlike their values, those are equal where both tensors have NaN."""
    return torch.equal(_bytes_of(tensor), _bytes_of(copy))


def _bytes_of(tensor: Tensor) -> Tensor:
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
