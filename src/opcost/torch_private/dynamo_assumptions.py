"""What a trace takes for granted about classes, functions and Python modules, and testing that on each call.

Dynamo assumes that methods are never replaced, and that a class never gains an attribute. There are hundreds
of such assumptions, so a call tests them only if the dict of a class or a module has changed.
"""

from __future__ import annotations

import gc
import inspect
import operator
import os
import sys
from collections.abc import Iterable
from itertools import filterfalse, repeat
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.fx import GraphModule

from opcost.torch_private.dynamo_module_guards import version_of_dict
from opcost.torch_private.dynamo_module_tests import MISSING
from opcost.torch_private.fingerprint import is_immutable_class
from opcost.torch_private.module_state import own_attributes

_CALLED_UNSEEN = ("__call__", "_call_impl", "__getitem__", "__iter__", "__len__")  # Dynamo inlines none.
_ROOTS = (object, nn.Module)
_LINEAGE = operator.attrgetter("__mro__")


class _Environment:
    """The environment's variables, as attributes."""

    __name__ = "os.environ"

    def __getattr__(self, name: str) -> str | None:
        return os.environ.get(name)

    def __reduce__(self) -> str:
        return "_ENVIRONMENT"


class _World:
    """This process's place in torch's default process group."""

    __name__ = "torch.distributed"

    @property
    def group(self) -> str:
        return f"{dist.get_rank()} of {dist.get_world_size()}" if dist.is_initialized() else ""


_ENVIRONMENT, _WORLD = _Environment(), _World()


def attribute_of(owner: Any, name: str) -> Any:
    """Return an attribute, or `MISSING`. A class's descriptors and a module's `__getattr__` don't run."""
    if isinstance(owner, type):
        return next((vars(base)[name] for base in owner.__mro__ if name in vars(base)), MISSING)
    if isinstance(owner, ModuleType):
        return vars(owner).get(name, MISSING)
    return getattr(owner, name, MISSING)


class _Attribute(NamedTuple):
    owner: Any
    name: str
    value: Any

    def is_unchanged(self) -> bool:
        now = attribute_of(self.owner, self.name)
        return now is self.value or (type(now) is type(self.value) is str and now == self.value)


class Assumptions:
    """Attributes of classes, functions and Python modules, with the values that they had in a trace."""

    def __init__(self) -> None:
        self.guards: list[object] = []
        """The trace's other guards that hold classes."""
        self._calls: dict[tuple[type, FunctionType], None] = {}  # With the class of the first argument.
        self._classes: dict[type, None] = {}
        self._used: set[str] = set()  # The names in the traced code.
        self._known: dict[tuple[int, str], _Attribute] = {}
        # The owners, names and values of the attributes that may change while no dict below does.
        self._owners: list[Any] = []
        self._names: list[str] = []
        self._values: list[Any] = []
        self._dicts: dict[int, dict[str, Any]] = {}  # Those of the owners, and of their bases.
        self._lineages: dict[type, tuple[type, ...]] = {}
        self._versions: list[object] = []  # The dicts', when all the assumptions last held.

    def hold(self) -> bool:
        """Return whether every attribute still has its value."""
        versions = list(map(version_of_dict, self._dicts.values()))
        if versions != self._versions:
            if not all(attribute.is_unchanged() for attribute in self._known.values()):
                return False
            self._versions = versions
        has_same_bases = list(map(_LINEAGE, self._lineages)) == list(self._lineages.values())
        values = list(map(getattr, self._owners, self._names, repeat(MISSING)))
        return has_same_bases and values == self._values

    def first_broken(self) -> str:
        """Name an attribute that has changed."""
        for attribute in self._known.values():
            if not attribute.is_unchanged():
                return f"{getattr(attribute.owner, '__name__', attribute.owner)}.{attribute.name}"
        return "a base class"

    def attributes(self) -> list[tuple[Any, str]]:
        """Return the owner and the name of each attribute."""
        return [(owner, name) for owner, name, _ in self._known.values()]

    def add_attributes(self, attributes: Iterable[tuple[Any, str]]) -> None:
        """Assume that attributes which a saved trace relied on keep the values that they have now."""
        for owner, name in attributes:
            self.add(owner, name)

    def add_code(self, code: CodeType, receiver: Any, function: FunctionType | None = None) -> None:
        """Note traced code, with its first argument. `add_classes` then makes the assumptions."""
        kind = receiver if isinstance(receiver, type) else type(receiver)
        self._classes[kind] = None
        self._used.update(code.co_names)
        if function is not None:
            self._calls[kind, function] = None
        if isinstance(receiver, nn.Module):
            parts = (*receiver.children(), *(value for _, value in own_attributes(receiver)))
            self._classes |= dict.fromkeys(type(part) for part in parts if hasattr(part, "__dict__"))

    def add_environment_variable(self, name: str) -> None:
        """Assume that a variable keeps its value. Dynamo has no guard for one that is unset."""
        self.add(_ENVIRONMENT, name)

    def add_process_group(self) -> None:
        """Assume that the process keeps its rank, or stays without one. Dynamo takes that as a constant."""
        self.add(_WORLD, "group")

    def add_classes(self) -> None:
        """Assume that methods stay, and that no subclass overrides an attribute that the code names."""
        for kind, function in self._calls:
            self._add_method(kind, function)
        for kind in self._classes:
            inherited = {name for base in kind.__mro__[1:] if base not in _ROOTS for name in vars(base)}
            names = (inherited & self._used) - vars(kind).keys() - {"__dict__"}
            if issubclass(kind, nn.Module):
                names |= {name for name in _CALLED_UNSEEN if hasattr(kind, name)}
            for name in sorted(names):
                self.add(kind, name)

    def _add_method(self, kind: type, function: FunctionType) -> None:
        """Assume that a class, and each base that ``super`` passes, finds a function under the same names."""
        for depth, base in enumerate(kind.__mro__):
            for name, value in vars(base).items():
                if function is (value.__func__ if isinstance(value, classmethod) else value):
                    for finder in kind.__mro__[: depth + 1]:
                        self.add(finder, name)
                    self.add(function, "__code__")

    def add_operators(self, module: GraphModule) -> None:
        """Assume that the methods of tensors, and the functions of torch, that a graph calls stay."""
        graphs = (part.graph for part in module.modules() if isinstance(part, GraphModule))
        for target in {node.target for graph in graphs for node in graph.nodes if node.op.startswith("call")}:
            name = getattr(target, "__name__", "")
            if isinstance(target, str):
                self.add(Tensor, target)
            elif getattr(operator, name, None) is target:
                self.add(Tensor, f"__{name.rstrip('_')}__")
                self.add(Tensor, f"__r{name.rstrip('_')}__")
            elif isinstance(target, FunctionType) and target.__globals__.get("torch") is torch:
                self._add_callees(target)

    def _add_callees(self, function: FunctionType) -> None:
        """Assume that what one of torch's Python functions calls stays, as Dynamo doesn't look inside it."""
        home = sys.modules.get(function.__globals__.get("__name__", ""))
        for name in function.__code__.co_names:
            for owner in (torch, Tensor, home):
                value = inspect.getattr_static(owner, name, None)
                if owner is not None and callable(value) and (id(owner), name) not in self._known:
                    self.add(owner, name)
                    if isinstance(value, FunctionType) and value.__globals__ is function.__globals__:
                        self._add_callees(value)

    def add(self, owner: Any, name: str) -> None:
        """Assume that an attribute keeps its value, or stays missing."""
        if (id(owner), name) in self._known:
            return
        self._known[id(owner), name] = attribute = _Attribute(owner, name, attribute_of(owner, name))
        self._versions = []
        if isinstance(owner, ModuleType):
            self._dicts[id(owner)] = vars(owner)
        elif not isinstance(owner, type):
            self._owners.append(owner)
            self._names.append(name)
            self._values.append(attribute.value)
        elif not (owner in self._lineages or is_immutable_class(owner)):
            self._lineages[owner] = owner.__mro__
            for base in filterfalse(is_immutable_class, owner.__mro__):
                [self._dicts[id(base)]] = gc.get_referents(vars(base))  # `vars` gives only a view of it.
