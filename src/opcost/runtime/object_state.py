"""Saving and restoring the state of Python objects: containers, attributes, arrays and random generators."""

from __future__ import annotations

import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import is_, length_hint
from types import FunctionType, GeneratorType, MemberDescriptorType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from opcost.runtime.state_finder import ATOMS, GENERATORS, StateFinder, Variable, is_foreign
from opcost.torch_private import scripted
from opcost.torch_private.tensor_state import gradient_hooks, is_fake

Undo = Callable[[], object]
Array = np.ndarray[Any, Any]

_CONTAINERS = frozenset({dict, OrderedDict, list, set})
_PIECE = 1 << 16  # Elements.
_UNSET = object()  # This marks a slot that holds no value.


class ObjectState:
    """Shallow copies of some objects and of everything reachable from them, with the steps that restore them.

    Tensors are only listed here. `Snapshot` saves their state.
    """

    def __init__(self, keeps_counters: bool) -> None:
        self._keeps_counters = keeps_counters
        self.advanced_iterators: list[str] = []  # Those that `note_iterators` has found, described.
        self.tensors: list[Tensor] = []  # Held by the model or its arguments.
        self.variables: list[Variable] = []  # Globals and closure variables that the model's code uses.
        self.distant_tensors: list[Tensor] = []  # Reachable only through those variables.
        self._undo: list[Undo] = []
        # Empty containers, which need no copy. Each module has a dozen, for hooks.
        self._empty: list[Any] = []
        self._dicts: list[dict[Any, Any]] = []
        self._dict_copies: list[dict[Any, Any]] = []
        self._arrays: list[tuple[Array, Array]] = []
        self._written_arrays: list[tuple[Array, Array]] = []
        self._iterators: list[tuple[Any, object]] = []
        self._seen: dict[int, object] = {}
        self._code: dict[int, Any] = {}  # Functions and classes met on the way.

    def keep(self, functions: Iterable[Any], values: Iterable[Any]) -> None:
        """Save ``values``, and the objects that ``functions`` reach through their owners and variables."""
        reach = StateFinder()
        pending = list(values)
        for function in functions:
            while isinstance(function, partial):
                pending += [function.args, function.keywords]
                function = function.func
            if isinstance(function, FunctionType):
                self.variables += reach.state_behind(function, is_entry=True)
            elif (owner := scripted.module_of(function)) is not None:
                pending.append(owner)
            else:
                pending.append(function.__self__ if isinstance(function, MethodType) else function)
        self._keep_all(pending, self.tensors)
        done = 0
        while self._code or done < len(self.variables):
            while self._code:
                self.variables += reach.state_behind(self._code.popitem()[1])
            for _, value, assign in self.variables[done:]:
                done += 1
                if assign is not None:
                    self._undo.append(partial(assign, value))
                tensors = self.tensors if isinstance(value, nn.Module) else self.distant_tensors
                self._keep_all([value], tensors)
        if self._keeps_counters:
            self._undo += (partial(assign, value) for _, value, assign in reach.counters if assign)

    def keep_generator(self, generator: Any) -> None:
        """Save the state of a random generator from torch, NumPy or the standard library."""
        undo: Undo
        if isinstance(generator, torch.Generator):
            undo = partial(generator.set_state, generator.get_state())
        elif isinstance(generator, np.random.Generator):
            undo = partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
        elif isinstance(generator, np.random.RandomState):
            undo = partial(generator.set_state, generator.get_state(legacy=False))
        elif isinstance(generator, random.SystemRandom):  # This generator has no state.
            return
        else:
            undo = partial(generator.setstate, generator.getstate())
        self._undo.insert(0, undo)  # The earliest state wins.

    def holds(self, kind: type) -> bool:
        """Return whether an instance of a class is among the saved objects."""
        return any(isinstance(value, kind) for value in self._seen.values())

    def has_saved(self, value: object) -> bool:
        """Return whether an object is among the saved ones."""
        return id(value) in self._seen

    def find_written_arrays(self) -> None:
        """Compare the arrays with their copies. `undo_steps` restores those that this has found changed."""
        pairs, self._arrays = self._arrays, []
        for array, copy in pairs:
            if _has_same_bytes(array, copy):
                self._arrays.append((array, copy))
            else:
                self._written_arrays.append((array, copy))

    def undo_steps(self) -> Iterator[Undo]:
        """Yield the functions that together restore the saved state."""
        yield from (container.clear for container in filter(None, self._empty))
        for target, contents in zip(self._dicts, self._dict_copies, strict=True):
            if not (_is_same(target, contents) and _is_same(target.values(), contents.values())):
                yield partial(_refill, target, contents)
        yield from (partial(np.copyto, array, copy) for array, copy in self._written_arrays)
        yield from self._undo

    def note_iterators(self) -> list[str]:
        """Describe the iterators that have advanced since the last call. An iterator can't be restored."""
        moved = [iterator for iterator, position in self._iterators if _position(iterator) != position]
        self._iterators = [(iterator, _position(iterator)) for iterator, _ in self._iterators]
        names = {id(variable.value): variable.name for variable in self.variables}
        described = [f"the iterator {names.get(id(item)) or type(item).__name__!r}" for item in moved]
        self.advanced_iterators += described
        return described

    def _keep_all(self, pending: list[Any], tensors: list[Tensor]) -> None:
        """Save everything reachable from ``pending``, and append the tensors found to ``tensors``."""
        seen = self._seen
        while pending:
            value = pending.pop()
            if type(value) in ATOMS or id(value) in seen:
                continue
            seen[id(value)] = value
            if isinstance(value, Tensor):
                tensors.append(value)
                for table in gradient_hooks(value):  # A hook may step an optimizer.
                    self._code |= {id(hook): hook for hook in table.values()}
                if is_fake(value):
                    continue
                if vars(value):  # Quantised weights keep their scales in attributes.
                    pending.append(vars(value))
                else:
                    self._empty.append(vars(value))
            elif isinstance(value, dict):
                self._dicts.append(value)
                self._dict_copies.append(value.copy() if type(value) is dict else dict(value.items()))
                for item in value.values():
                    if type(item) in _CONTAINERS and not item:
                        self._empty.append(item)
                    else:
                        pending.append(item)
            elif isinstance(value, (list, set, deque)):
                self._undo.append(partial(_restore_collection, value, list(value)))
                pending += value
            else:
                pending += self._keep_other(value)

    def _keep_other(self, value: Any) -> list[Any]:
        """Save an object that isn't a tensor or a mutable container, and return the objects that it holds."""
        if isinstance(value, tuple):
            return list(value)
        if isinstance(value, GENERATORS):
            self.keep_generator(value)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and not isinstance(value, np.memmap):
                self._arrays.append((value, value.copy()))
        elif isinstance(value, FunctionType):
            self._code[id(value)] = value
        elif not (isinstance(value, type) or is_foreign(value)):
            return self._keep_attributes(value)
        elif hasattr(type(value), "__next__"):
            self._iterators.append((value, _position(value)))
        return []

    def _keep_attributes(self, value: Any) -> list[Any]:
        """Save an instance's class, slots and TorchScript attributes, and return what it holds."""
        kind = type(value)
        self._code[id(kind)] = kind
        parts = [getattr(value, "__dict__", None)]
        if isinstance(value, nn.Module):  # A lazy or parametrised one changes its class.
            self._undo.append(partial(_restore_class, value, kind))
        if isinstance(value, torch.jit.ScriptModule):
            attributes = scripted.attributes(value)
            self._undo.append(partial(scripted.set_attributes, value, attributes))
            parts += attributes.values()
        if hasattr(kind, "__slots__"):
            for slot in _slots_of(kind):
                content = _content(slot, value)
                parts.append(content)
                self._undo.append(partial(_restore_slot, slot, value, content))
        return parts


def _position(iterator: Any) -> object:
    """Return a value that changes when an iterator advances, as far as Python makes that visible."""
    if isinstance(iterator, GeneratorType):
        frame = iterator.gi_frame
        if frame is None:  # It has finished.
            return None
        return frame.f_lasti, [id(value) for value in frame.f_locals.values()]
    numbers = [value for value in getattr(iterator, "__dict__", {}).values() if type(value) is int]
    return numbers or (length_hint(iterator), repr(iterator))


def attributes_of(value: object) -> dict[str, Any]:
    """Return an object's own attributes, with those that it keeps in slots."""
    slots = ((slot.__name__, _content(slot, value)) for slot in _slots_of(type(value)))
    filled = {name: content for name, content in slots if content is not _UNSET}
    return {**filled, **getattr(value, "__dict__", {})}


def _slots_of(kind: type) -> list[MemberDescriptorType]:
    """Return a class's slots, except those of opcost's own classes, which cache compiled traces in them."""
    bases = (base for base in kind.__mro__ if not str(base.__module__).startswith("opcost."))
    members = (member for base in bases if "__slots__" in vars(base) for member in vars(base).values())
    return [member for member in members if isinstance(member, MemberDescriptorType)]


def _content(slot: MemberDescriptorType, owner: object) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return _UNSET


def _restore_slot(slot: MemberDescriptorType, owner: object, content: Any) -> None:
    if _content(slot, owner) is content:
        return
    if content is _UNSET:
        slot.__delete__(owner)
    else:
        slot.__set__(owner, content)


def _restore_class(value: object, kind: type) -> None:
    if type(value) is not kind:
        value.__class__ = kind


def _has_same_bytes(array: Array, copy: Array) -> bool:
    """Compare two arrays a piece at a time, so that no more copies are made of a large one."""
    starts = range(0, array.size, _PIECE)
    if not array.flags.c_contiguous or len(starts) < 2:
        return array.tobytes() == copy.tobytes()
    now, then = array.reshape(-1), copy.reshape(-1)
    return all(now[at : at + _PIECE].tobytes() == then[at : at + _PIECE].tobytes() for at in starts)


def _is_same(now: Any, then: Any) -> bool:
    """Return whether two collections hold the identical objects in the same order."""
    return len(now) == len(then) and all(map(is_, now, then))


def _refill(target: dict[Any, Any], contents: dict[Any, Any]) -> None:
    target.clear()
    for key, value in contents.items():
        target[key] = value


def _restore_collection(target: list[Any] | set[Any] | deque[Any], items: list[Any]) -> None:
    if _is_same(target, items):
        return
    target.clear()
    if isinstance(target, set):
        target.update(items)
    else:
        target.extend(items)
