"""Turning Dynamo's guards on a model's modules into plain data, for a `ModuleGuard` to test.

Most guards say that a module still has its class, its settings, its weights' layouts and no hooks. Each of
those looks at a value that is reached through dicts alone: a module's own, and those of its parts.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._dynamo import source as sources
from torch._guards import Guard, Source

ATOMS = (type(None), bool, int, float, str)
DICTS = (dict, OrderedDict)
FRAME = 0
"""The place of the frame's variables."""
MISSING = object()
"""The value at a place that doesn't exist."""
_GET_ATTRIBUTE: Any = object.__getattribute__
_MODULE_SOURCES = (sources.UnspecializedNNModuleSource, sources.UnspecializedBuiltinNNModuleSource)
_ATTRIBUTE_SOURCES = (sources.AttrSource, sources.UnspecializedParamBufferSource)


class Test(Enum):
    """What has to stay the same about a value."""

    TYPE = auto()
    PRESENCE = auto()
    CONSTANT = auto()
    LENGTH = auto()
    KEYS = auto()
    NO_HOOKS = auto()
    TENSOR = auto()


class ModuleTests(NamedTuple):
    """The guards on a frame's modules, without the values that they expect."""

    places: list[tuple[int, str | None]]
    """Where each value lies: under a key in the dict at an earlier place, or as that module's `vars`."""
    tested: dict[Test, list[int]]
    same: list[tuple[int, int]]
    """The pairs of places that hold one object."""

    def values_in(self, variables: dict[str, Any]) -> list[Any]:
        """Return the value at each place."""
        values = [variables]
        for parent, key in self.places[1:]:
            values.append(value_at(values[parent], key))
        return values

    def name_of(self, place: int) -> str:
        """Return a place as Python source, as Dynamo spells it."""
        if place == FRAME:
            return "L"
        parent, key = self.places[place]
        if key is None:
            return f"{self.name_of(parent)}.__dict__"
        owner, parents_key = self.places[parent]
        is_attribute = parent != FRAME and parents_key is None
        return f"{self.name_of(owner)}.{key}" if is_attribute else f"{self.name_of(parent)}[{key!r}]"


def value_at(parent: Any, key: str | None) -> Any:
    if key is None:
        return vars(parent) if _is_plain_module(parent) else MISSING
    return parent.get(key, MISSING) if type(parent) in DICTS else MISSING


def is_constant(value: Any) -> bool:
    return all(map(is_constant, value)) if type(value) is tuple else type(value) in ATOMS


def _is_plain_module(value: Any) -> bool:
    return issubclass(type(value), nn.Module) and type(value).__getattribute__ is _GET_ATTRIBUTE


def split_guards(guards: Iterable[Guard], output: Any) -> tuple[ModuleTests, list[Guard]]:
    """Return the tests that replace some of an `OutputGraph`'s guards, and the guards that are left."""
    collector = _Collector(output)
    left = [guard for guard in guards if not collector.take(guard)]
    tested = {test: list(places) for test, places in collector.tested.items()}
    return ModuleTests(list(collector.places), tested, collector.same), left


class _Collector:
    def __init__(self, output: Any) -> None:
        self.places: dict[tuple[int, str | None], int] = {(FRAME, ""): FRAME}
        self.tested: dict[Test, dict[int, None]] = {test: {} for test in Test}
        self.same: list[tuple[int, int]] = []
        self._layouts = output.input_source_to_sizes_strides
        self._values: list[Any] = [output.local_scope]
        self._found: dict[Source, int | None] = {}
        self._tensors: set[int] = set()
        for source in sorted(output.guard_on_key_order, key=lambda source: source.name):
            if (place := self._find(source)) and type(self._values[place]) in DICTS:
                self.tested[Test.KEYS][place] = None

    def take(self, guard: Guard) -> bool:
        """Add the tests that do a guard's work, if there are such, and return whether there are."""
        if not (place := self._find(source := guard.originating_source)):
            return False
        kind, value = guard.create_fn_name(), self._values[place]
        options = getattr(guard.create_fn, "keywords", {})
        tests: Sequence[Test] = ()
        if kind == "EMPTY_NN_MODULE_HOOKS_DICT" and type(value) in DICTS and not value:
            if not source.name.endswith("_with_kwargs"):  # Those only say how to call the others' hooks.
                tests = [Test.NO_HOOKS]
        elif kind in ("HASATTR", "NOT_PRESENT_IN_GENERIC_DICT") and "attr" in options:
            if not _is_plain_module(value) or (options["attr"] in vars(value)) != (kind == "HASATTR"):
                return False
            place, tests = self._step(self._step(place, None), options["attr"]), [Test.PRESENCE]
        elif kind == "DUPLICATE_INPUT" and (other := self._find(options["source_b"])):
            self.same.append((place, other))
        elif kind == "TYPE_MATCH":
            tests = [Test.TYPE]
        elif kind == "SEQUENCE_LENGTH" and type(value) in (tuple, list, *DICTS):
            tests = [Test.TYPE, Test.LENGTH]
        elif kind == "DICT_KEYS_MATCH" and type(value) in DICTS:
            tests = [Test.KEYS]
        elif kind in ("CONSTANT_MATCH", "EQUALS_MATCH") and is_constant(value):
            tests = [Test.CONSTANT]
        elif kind == "TENSOR_MATCH" and self._is_weight(source, value):
            self._tensors.add(id(value))
            tests = [Test.TENSOR]
        else:
            return False
        for test in tests:
            self.tested[test][place] = None
        return True

    def _is_weight(self, source: Source, value: Any) -> bool:
        """Return whether a tensor is new, has fixed sizes, and is one that Dynamo doesn't compare by id."""
        is_builtin = sources.is_from_unspecialized_builtin_nn_module_source(source)
        if not (type(value) is nn.Parameter or (type(value) is Tensor and is_builtin)):
            return False
        if id(value) in self._tensors or value.layout is not torch.strided or value.is_nested:
            return False
        layout = self._layouts[source]
        return all(type(size) is int for size in (*layout["size"], *layout["stride"]))

    def _find(self, source: Source) -> int | None:
        """Return the place of a source, if only modules and dicts with named items lead to it."""
        if source not in self._found:
            self._found[source] = self._new_place(source)
        return self._found[source]

    def _new_place(self, source: Any) -> int | None:
        kind = type(source)
        if kind is sources.LocalSource:
            is_module = _is_plain_module(self._values[FRAME].get(source.local_name))
            return self._item(FRAME, source.local_name) if is_module else None
        if kind not in (*_MODULE_SOURCES, *_ATTRIBUTE_SOURCES, sources.DictGetItemSource):
            return None
        if not (base := self._find(source.base)) or kind in _MODULE_SOURCES:
            return base
        if kind is sources.DictGetItemSource:
            return self._item(base, source.index)
        is_module = _is_plain_module(self._values[base])
        return self._item(self._step(base, None), source.member) if is_module else None

    def _item(self, parent: int, key: Any) -> int | None:
        if type(key) is not str or (value := value_at(self._values[parent], key)) is MISSING:
            return None
        is_plain = type(value) not in DICTS or all(type(name) in ATOMS for name in value)
        return self._step(parent, key) if is_plain else None

    def _step(self, parent: int, key: str | None) -> int:
        if (parent, key) not in self.places:
            self.places[parent, key] = len(self._values)
            self._values.append(value_at(self._values[parent], key))
        return self.places[parent, key]
