"""Describing Python objects so that another process can tell whether it has the same ones.

Dynamo's guards compare functions and classes by address, which means nothing after a restart. A fingerprint
holds what is behind the address: a function's bytecode, defaults and closure, a class's bases and
attributes, and the source file of each.
"""

from __future__ import annotations

import builtins
import dataclasses
import enum
import hashlib
import logging
import os
import re
import sys
import types
from collections.abc import Iterator
from functools import cached_property, lru_cache, partial, partialmethod
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._ops import OperatorBase, OpOverloadPacket

_ATOMS = frozenset(
    {
        *(type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range),
        *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, np.dtype),
    }
)
_NATIVE_FUNCTIONS = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.MethodWrapperType,
    types.ClassMethodDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
)
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    cached_property: ("func",),
    partial: ("func", "args", "keywords"),
    partialmethod: ("func", "args", "keywords"),
    type(lru_cache(len)): ("__wrapped__",),
    slice: ("start", "stop", "step"),
    re.Pattern: ("pattern", "flags"),
    logging.Logger: ("name",),
    torch.finfo: ("dtype",),
    torch.iinfo: ("dtype",),
}
"""The attributes that say all there is to say about an object of each of these classes."""
_MARKERS = (type(dataclasses.MISSING), type(dataclasses._FIELD))  # type: ignore[attr-defined]
# Python fills some of these in when they are first needed, and none changes what a class does.
_BOOKKEEPING = frozenset(
    {
        *("__annotations__", "__annotations_cache__", "__doc__", "__module__", "__slotnames__"),
        *("__static_attributes__", "__weakref__"),
    }
)
_ADDRESS = "_torchdynamo_wrapper_id"  # torch.compiler.disable stores its wrapper's id there.
_IMMUTABLE_TYPE = 1 << 8


class Unsaveable(Exception):
    """Raised for something that can't be recognised or rebuilt in another process."""


class Fingerprint:
    """A running description of objects. Two processes that add equivalent objects get the same digest."""

    def __init__(self) -> None:
        self.objects: list[Any] = []
        """The functions and classes that have been described, in an order that equal digests share."""
        self.numbers: dict[int, int] = {}
        """Each one's place in `objects`, by its id."""
        self.instances: dict[int, tuple[int, Any]] = {}
        """Each object that `identity` has numbered, with its number, by its id."""
        self.codes: set[CodeType] = set()
        """The code of the functions that have been described, with the code nested in it."""
        self._hash = hashlib.sha256()
        self._files: dict[str | None, bytes] = {}

    def add(self, *facts: Any) -> None:
        """Add descriptions, or any other values whose `repr` is exact."""
        self._hash.update(repr(facts).encode(errors="backslashreplace"))

    def digest(self) -> bytes:
        return self._hash.digest()

    def exact(self, value: Any) -> Any:
        """Describe a value that a trace may have relied on in any way. Raises `Unsaveable` if that fails."""
        kind = type(value)
        if kind in _ATOMS or issubclass(kind, np.number | np.bool_):
            return kind.__name__, value
        if kind in (tuple, list):
            return kind.__name__, [self.exact(item) for item in value]
        if kind in (set, frozenset):
            return kind.__name__, [self.exact(item) for item in sorted(value, key=_order)]
        if issubclass(kind, type):
            return self._seen(value) or self._class(value)
        if issubclass(kind, ModuleType):
            return self._seen(value) or module_name(value.__name__)
        if issubclass(kind, enum.Enum):
            return self.exact(kind), self.outline(value)
        if kind is object or kind in _MARKERS or issubclass(kind, torch.nn.Module):
            return self._seen(value) or (self.exact(kind), self._items(getattr(value, "__dict__", {})))
        if kind.__module__ == "typing":
            return repr(value)
        if (known := self._callable(value)) is None:
            raise Unsaveable(f"the trace depends on which {_name(kind)} it is given")
        return known

    def outline(self, value: Any) -> Any:
        """Describe a value whose contents Dynamo guards if it reads them. Code is still described whole."""
        kind = type(value)
        if kind in _ATOMS:
            return value
        if kind is tuple:
            return [self.outline(item) for item in value]
        if issubclass(kind, type):
            return _name(value)
        if issubclass(kind, enum.Enum):
            return _name(kind), value.name, self.outline(value.value)
        return self._callable(value) or _name(kind)

    def identity(self, value: Any) -> int | None:
        """Return a number that tells an object from others, as `is` would. A constant has none."""
        if type(value) in _ATOMS or type(value) is tuple:
            return None
        return self.instances.setdefault(id(value), (len(self.instances), value))[0]

    def code(self, code: CodeType, scope: dict[str, Any]) -> Any:
        """Describe code with its source file, and with the builtins that its globals hide."""
        summary = summary_of(code)
        self.codes.update(summary.codes)
        hidden = [name for name in summary.builtins if name in scope]
        return summary.digest, hidden, self._file(code.co_filename)

    def _seen(self, value: Any) -> str:
        """Return a reference to an object that has a number. Otherwise give it one, and return ""."""
        if (number := self.numbers.get(id(value))) is not None:
            return f"#{number}"
        self.numbers[id(value)] = len(self.objects)
        self.objects.append(value)
        return ""

    def _callable(self, value: Any) -> Any:
        """Describe a function or something like one. Return None for any other value."""
        kind = type(value)
        if kind is FunctionType:
            return self._seen(value) or self._function(value)
        if kind is CodeType:
            return self.code(value, {})
        if issubclass(kind, _NATIVE_FUNCTIONS):
            owner = getattr(value, "__objclass__", None) or getattr(value, "__self__", None)
            return self._seen(value) or (_name(value), self.outline(owner))
        if issubclass(kind, OperatorBase | OpOverloadPacket):
            return "operator", str(value)
        for wrapper in kind.__mro__:
            if wrapper in _WRAPPERS:
                parts = [getattr(value, name) for name in _WRAPPERS[wrapper]]
                return _name(kind), [self._items(p) if type(p) is dict else self.outline(p) for p in parts]
        return None

    def _function(self, function: FunctionType) -> Any:
        return (
            _name(function),
            self.code(function.__code__, function.__globals__),
            self.outline(function.__defaults__),
            self._items(function.__kwdefaults__ or {}),
            self._items({name: value for name, value in vars(function).items() if name != _ADDRESS}),
            [self.outline(value) for value in _closure_of(function)],
        )

    def _class(self, kind: type) -> Any:
        if is_immutable_class(kind):
            return _name(kind)
        attributes = [
            (name, self._class_attribute(value))
            for name, value in vars(kind).items()
            if name not in _BOOKKEEPING
        ]
        source = self._file(getattr(sys.modules.get(kind.__module__), "__file__", None))
        return _name(kind), self.exact(type(kind)), self.exact(kind.__bases__), source, attributes

    def _class_attribute(self, value: Any) -> Any:
        """Describe a class's tables too, as Dynamo reads those of a dataclass or an enum with no guard."""
        if type(value) is dict:
            return self._items(value)
        if type(value) in (set, frozenset):
            value = sorted(value, key=_order)
        return self.outline(tuple(value) if type(value) is list else value)

    def _items(self, table: dict[Any, Any]) -> Any:
        return [(self.outline(key), self.outline(value)) for key, value in table.items()]

    def _file(self, path: str | None) -> bytes:
        if path not in self._files:
            self._files[path] = file_digest(path) if path else b""
        return self._files[path]


def is_immutable_class(kind: type) -> bool:
    return bool(kind.__flags__ & _IMMUTABLE_TYPE)


class CodeSummary(NamedTuple):
    """What a code object does, wherever its file lies."""

    digest: bytes
    codes: tuple[CodeType, ...]
    """The code itself, and all that is nested in it."""
    builtins: tuple[str, ...]
    """The names in those that a builtin has too."""


@lru_cache(maxsize=8192)
def summary_of(code: CodeType) -> CodeSummary:
    nested = [summary_of(constant) for constant in code.co_consts if type(constant) is CodeType]
    codes = (code, *(inner for summary in nested for inner in summary.codes))
    facts = (
        (code.co_name, code.co_flags, code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount),
        (code.co_code, getattr(code, "co_exceptiontable", b""), _literal(code.co_consts)),
        (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars),
    )
    names = sorted({name for inner in codes for name in inner.co_names if name in vars(builtins)})
    return CodeSummary(_short_hash(ascii(facts).encode()), codes, tuple(names))


def _literal(constant: Any) -> Any:
    if type(constant) is CodeType:
        return summary_of(constant).digest
    if type(constant) is frozenset:
        return "frozenset", sorted(map(repr, constant))
    return tuple(map(_literal, constant)) if type(constant) is tuple else constant


def file_digest(path: str) -> bytes:
    """Return a hash of a file's contents, which is empty if there is no such file."""
    try:
        status = os.stat(path)
        return _contents_digest(path, status.st_mtime_ns, status.st_size)
    except OSError:
        return b""


@lru_cache(maxsize=1024)
def _contents_digest(path: str, modified: int, size: int) -> bytes:
    with open(path, "rb") as file:
        return _short_hash(file.read())


def _short_hash(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest()[:32].encode()


def _closure_of(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable has no value yet.
            yield ...


def module_name(name: Any) -> str:
    """A spawned process runs the main script under another name."""
    return "__main__" if name == "__mp_main__" else str(name)


def _name(value: Any) -> str:
    return f"{module_name(getattr(value, '__module__', ''))}:{value.__qualname__}"


def _order(value: Any) -> str:
    """Return a key by which a set sorts alike in every process."""
    if type(value) in _ATOMS or type(value) is tuple or isinstance(value, enum.Enum):
        return repr(value)
    return _name(value if hasattr(value, "__qualname__") else type(value))
