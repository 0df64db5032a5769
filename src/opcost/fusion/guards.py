"""Decide when a fused function's Python can be skipped, and read what a later call has to match for that.

Running the Python on proxies takes several times as long as a small kernel. It can be skipped if it has no
input but tensors and constants, and no effect but the operations that were traced. The code's names tell
which globals, closure variables and module attributes it can read, and so which values make the cache's key.
"""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Hashable, Sequence
from types import CellType, FunctionType

import torch
from torch import Tensor

from opcost.fusion.bytecode import NamesRead, names_read
from opcost.fusion.traced import TracedCall
from opcost.fusion.tracer import autocast_state
from opcost.torch_private.dispatch import Args, Kwargs
from opcost.torch_private.kernels import any_autocast
from opcost.torch_private.tensor_state import PLAIN_TYPES

_MISSING = object()  # the value of a name that isn't bound
_TENSOR = object()  # marks a tensor's place among a call's values
_CONSTANT_TYPES = (bool, int, float, str, type(None), torch.dtype)
_NAMESPACES = (torch, torch.nn, torch.nn.functional, math)
# If one of these reads a real tensor's value, it runs an operator, which the tracer sees.
_PURE_BUILTINS = (abs, float, int, len, max, min, pow, range, tuple)
_STATELESS = frozenset(map(id, (_TENSOR, *_NAMESPACES, *_PURE_BUILTINS)))
_DTYPES = [name for name, value in vars(torch).items() if type(value) is torch.dtype]
_TORCH_ATTRIBUTES = frozenset(("nn", "functional", *_DTYPES))
_MATH_ATTRIBUTES = frozenset(name for name in dir(math) if not name.startswith("_"))


class Guards:
    """Reads all that one function can see in a call, given the class of the call's first argument."""

    def __init__(self, function: FunctionType, names: NamesRead, module_class: type | None) -> None:
        """`module_class` is the first argument's class, if that is a module."""
        self._function, self._code, self._names = function, function.__code__, names
        self._module_class = module_class
        self._builtins = [getattr(builtins, name, _MISSING) for name in names.globals]

    @staticmethod
    def of(function: Callable[..., object], first_class: type | None) -> Guards | None:
        """Return the guards for a function, or None if its Python can never be skipped."""
        if type(function) is not FunctionType:
            return None
        is_method = first_class is not None and issubclass(first_class, torch.nn.Module)
        names = names_read(function.__code__, is_method)
        # A class's attribute may be a method or a property, whose code we haven't read.
        if names is None or any(hasattr(first_class, name) for name in names.members):
            return None
        return Guards(function, names, first_class if is_method else None)

    def read(self, args: Args, kwargs: Kwargs) -> tuple[list[Tensor], list[object], Hashable]:
        """Return a call's tensors, the other values that it can see, and its key in the cache.

        The key has the values' ids, as 1 equals 1.0 and 0.0 equals -0.0. So the cache must keep the values.
        """
        function, names = self._function, self._names
        values: list[object] = [function.__defaults__, function.__kwdefaults__]
        values += map(function.__globals__.get, names.globals, self._builtins)
        if function.__closure__:
            values += map(_contents, function.__closure__)
        if self._module_class is None:
            given = [*args, *kwargs.values()]
        else:
            given = [*args[1:], *kwargs.values(), *self._members(args[0])]
        tensors = []
        for value in given:
            if type(value) in PLAIN_TYPES:
                tensors.append(value)
                values.append(_TENSOR)
            else:
                values.append(value)
        casts = autocast_state() if any_autocast() else None
        key = (self, id(function.__code__), torch.get_default_dtype(), casts, *kwargs, *map(id, values))
        return tensors, values, key

    def _members(self, module: torch.nn.Module) -> list[object]:
        """Return the module's attributes that the code reads."""
        # A parametrization adds a property to the class, and reading that would run its code once too often.
        properties = vars(type(module))
        members = []
        for name in self._names.members:
            members.append(_MISSING if name in properties else getattr(module, name, _MISSING))
        return members

    def cover(self, values: Sequence[object], traced: TracedCall) -> bool:
        """Return whether a traced call's path and result follow from its key and its tensors' metadata."""
        if self._function.__code__ is not self._code:
            return False
        if not all(id(value) in _STATELESS or _is_constant(value) for value in values):
            return False
        attributes = self._names.attributes - _TORCH_ATTRIBUTES
        attributes -= {node.site.operation for node in traced.tracer.node.path() if node.site}
        if any(value is math for value in values):  # torch has functions of the same names, and all are pure.
            attributes -= _MATH_ATTRIBUTES
        return not attributes and _is_constant(traced.other_results)


def _is_constant(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return type(value) in _CONSTANT_TYPES


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return _MISSING
