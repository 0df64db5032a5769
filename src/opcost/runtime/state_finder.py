"""Finding the state that a function reaches through its closure, its globals and its helpers.

A program's variables hold more than a model's state: logs, results, data. So only what is recognisably state
is put back, and a list that collects results keeps them.
"""

from __future__ import annotations

import dis
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from opcost.source_lines import is_own_code

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_NUMBERS = (bool, int, float)
GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_STATEFUL = (nn.Module, Optimizer, LRScheduler, torch.amp.GradScaler, Tensor, *GENERATORS)
_DEEPEST = 4  # Levels of containers and attributes below a variable.
_MOST_ITEMS = 1000  # Of one container, which may be a data set.


class Variable(NamedTuple):
    """A name that some code uses, and its value now."""

    name: str
    value: Any
    assign: Callable[[Any], None] | None = None  # None for a name that the code can't bind again.


class StateFinder:
    """A search from functions and classes to the variables that hold state, which visits each object once."""

    def __init__(self) -> None:
        self._seen: dict[int, object] = {}
        self.counters: list[Variable] = []
        """The variables that hold a number, and that the code assigns to."""

    def state_behind(self, code: Any, *, is_entry: bool = False) -> Iterator[Variable]:
        """The state that a function, or a class's methods, can name.

        The globals of installed libraries are left alone, unless the function ``is_entry``: the model itself.
        """
        home = getattr(code, "__globals__", None) if is_entry else None
        pending = deque([(Variable("", code), 0)])
        while pending:
            variable, depth = pending.popleft()
            value = variable.value
            if type(value) in ATOMS or id(value) in self._seen or isinstance(value, ModuleType):
                continue
            self._seen[id(value)] = value
            if isinstance(value, FunctionType | type):
                variables = list(_variables_of(value, home))
                pending += ((found, 0) for found in variables)
                self.counters += _counters_among(variables, value)
            elif _is_state(variable):
                yield variable
            elif depth < _DEEPEST:
                pending += ((Variable(variable.name, part), depth + 1) for part in _parts_of(value))
                if not is_foreign(value):
                    pending.append((Variable("", type(value)), 0))


def is_foreign(value: object) -> bool:
    """Whether an object is the standard library's, as locks, queues, files and loggers are, or loads data."""
    home = str(type(value).__module__)
    if home.partition(".")[0] in sys.stdlib_module_names:
        return not isinstance(value, SimpleNamespace)
    return home.startswith("torch.utils.data.")


def _is_state(variable: Variable) -> bool:
    """Return whether a variable may hold something that a run changes, and so should be saved."""
    value, kind = variable.value, type(variable.value)
    if isinstance(value, _STATEFUL) or hasattr(kind, "__next__"):
        return True
    is_container = isinstance(value, dict | list | set | tuple | deque)
    if isinstance(value, DataLoader | Dataset) or str(kind.__module__).startswith("opcost."):
        return False
    if is_foreign(value) and not is_container:
        return False
    if hasattr(kind, "load_state_dict") or "cache" in f"{variable.name} {kind.__name__}".lower():
        return True
    return _holds_tensors(value, _DEEPEST)


def _holds_tensors(value: Any, depth: int) -> bool:
    """Whether a tensor is among an object's attributes or items, or in the containers there."""
    for part in _parts_of(value):
        if isinstance(part, Tensor):
            return True
        if depth and isinstance(part, dict | list | tuple | deque) and _holds_tensors(part, depth - 1):
            return True
    return False


def _parts_of(value: Any) -> list[Any]:
    """Return the objects directly inside a value, through which more state may be reached."""
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, dict | list | set | tuple | deque):
        return list(islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS))
    if is_foreign(value) or isinstance(value, Dataset) or str(type(value).__module__).startswith("opcost."):
        return []
    attributes = getattr(value, "__dict__", None)
    return list(attributes.values()) if isinstance(attributes, dict) else []


def _variables_of(code: FunctionType | type, home: dict[str, Any] | None) -> Iterator[Variable]:
    """Yield the variables that a function can reach, in its closure and globals, or a class's own."""
    if isinstance(code, type):
        for base in filter(_is_own, code.__mro__):
            yield from (Variable(*item) for item in list(vars(base).items()))
        return
    for name, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            yield Variable(name, cell.cell_contents, partial(setattr, cell, "cell_contents"))
    if not (code.__globals__ is home or is_own_code(code.__code__.co_filename)):
        return
    yield from (Variable("", value) for value in (code.__defaults__, code.__kwdefaults__))
    names = list(dict.fromkeys(_names_in(code.__code__)))
    namespaces = [code.__globals__]
    for namespace in namespaces:  # It grows by the modules that the code names, as in `utils.optimizer`.
        for name in filter(namespace.__contains__, names):
            value = namespace[name]
            yield Variable(name, value, partial(namespace.__setitem__, name))
            is_module = isinstance(value, ModuleType) and _is_own(value)
            if is_module and all(vars(value) is not other for other in namespaces):
                namespaces.append(vars(value))


def _counters_among(variables: list[Variable], code: FunctionType | type) -> list[Variable]:
    numbers = [variable for variable in variables if variable.assign and type(variable.value) in _NUMBERS]
    if not numbers or isinstance(code, type):
        return []
    assigned = set(_names_assigned_in(code.__code__))
    return [variable for variable in numbers if variable.name in assigned]


def _names_assigned_in(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"):
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _names_assigned_in(instruction.argval)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_own(thing: type | ModuleType) -> bool:
    """Whether a class or a Python module is the user's, and not an installed library's."""
    module = thing if isinstance(thing, ModuleType) else sys.modules.get(str(thing.__module__))
    namespace = getattr(module, "__dict__", {})
    file = namespace.get("__file__")
    return is_own_code(file) if isinstance(file, str) else namespace.get("__name__", "__main__") == "__main__"
