"""Finding out whether a fused function could tell its arguments from the objects that stand in for them.

The function is given proxies for its tensors, and new lists for its lists of tensors. Those are other objects
than the caller's, which shows if the code uses `is` or `id`, or has a second name for a list.
"""

from __future__ import annotations

import builtins
import dis
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor

from opcost.source_lines import is_users_code

_DEEPEST = 6  # Levels of containers and attributes below a variable.
_MOST_ITEMS = 1000  # Of one container, which may be a data set.
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def compares_identities(function: Any, args: Sequence[Any]) -> bool:
    """Return whether a function, or code that it can name, may ask which object a tensor is."""
    functions = (value for value in _reachable(function, args) if type(value) is FunctionType)
    return any(
        _compares(code, each, code is getattr(function, "__code__", None))
        for each in functions
        for code in _codes_of(each)
    )


def has_another_name(items: list[Any], function: Any, args: Sequence[Any]) -> bool:
    """Return whether a function can reach a list argument otherwise than as an argument."""
    return any(value is items for value in _reachable(function, [x for x in args if x is not items]))


def _reachable(function: Any, args: Sequence[Any]) -> Iterator[Any]:
    """Yield the objects that a call can get at through the names in its code and in that of its helpers."""
    names: set[str] = set()
    known = -1
    while known < len(names):  # A helper's names may lead further into an object that was already seen.
        known, seen = len(names), dict[int, Any]()
        pending = [(value, 0) for value in (*args, function)]
        while pending:
            value, depth = pending.pop()
            if id(value) in seen or isinstance(value, Tensor):
                continue
            seen[id(value)] = value
            if type(value) is FunctionType:
                names.update(name for code in _codes_of(value) for name in code.co_names)
                pending += [(part, 0) for part in _variables_of(value)]
            elif depth < _DEEPEST:
                pending += [(part, depth + 1) for part in _parts_of(value, names)]
    yield from seen.values()


def _codes_of(function: FunctionType) -> list[CodeType]:
    """Return a function's code and that of its inner functions, or nothing if it is torch's or ours."""
    codes = [function.__code__] if is_users_code(function.__code__.co_filename) else []
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return codes


def _variables_of(function: FunctionType) -> Iterator[Any]:
    """Yield the values of a function's defaults, of its closure and of the globals that it names."""
    if not (codes := _codes_of(function)):
        yield getattr(function, "__wrapped__", None)
        return
    yield from (function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents
    yield from (function.__globals__.get(name) for code in codes for name in code.co_names)


def _parts_of(value: Any, names: set[str]) -> list[Any]:
    """Return a container's items, or those of an object's attributes and methods that have these names."""
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, staticmethod | classmethod | property):
        return [value.fget if isinstance(value, property) else value.__func__]
    if isinstance(value, dict | list | tuple):
        return list(islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS))
    if isinstance(value, ModuleType) and not is_users_code(vars(value).get("__file__") or "<built-in>"):
        return []
    owners = value.__mro__ if isinstance(value, type) else (value, *type(value).__mro__)
    wanted = names | {"__call__", "forward", "_modules"}
    spaces = [getattr(owner, "__dict__", {}) for owner in owners]
    return [space[name] for space in spaces for name in wanted.intersection(space)]


def _compares(code: CodeType, function: FunctionType, is_fused: bool) -> bool:
    if not {"is_", "is_not"}.isdisjoint(code.co_names):
        return True
    if "id" in code.co_names and "id" not in function.__globals__ and _loads_global(code, "id"):
        return True
    required = code.co_argcount - len(function.__defaults__ or ()) if is_fused else 0
    return not all(_is_no_tensor(path, function) for path in _compared_paths(code, required))


@lru_cache(maxsize=256)
def _loads_global(code: CodeType, name: str) -> bool:
    return any(step.opname == "LOAD_GLOBAL" and step.argval == name for step in dis.get_instructions(code))


@lru_cache(maxsize=256)
def _compared_paths(code: CodeType, passed: int) -> list[list[str]]:
    """Return the right operand of each `is` that may be a tensor, as a global's name and its attributes.

    The path is empty for any other kind of operand. Constants, dtypes and pairs of the first `passed`
    parameters are left out, as proxies answer rightly for those.
    """
    steps, paths = list(dis.get_instructions(code)), list[list[str]]()
    parameters = set(code.co_varnames[:passed])
    parameters -= {step.argval for step in steps if step.opname == "STORE_FAST"}
    for at in (at for at, step in enumerate(steps) if step.opname == "IS_OP"):
        *_, left, right = steps[:at]
        is_pair = all(step.opname == "LOAD_FAST" and step.argval in parameters for step in (left, right))
        if steps[at].is_jump_target:  # The operand is a conditional expression.
            paths.append([])
            continue
        if (is_pair and not right.is_jump_target) or right.opname == "LOAD_CONST" or right.argval == "dtype":
            continue
        start = at - 1
        while steps[start].opname in _ATTRIBUTE_LOADS:
            start -= 1
        paths.append(
            [step.argval for step in steps[start:at]] if steps[start].opname == "LOAD_GLOBAL" else []
        )
    return paths


def _is_no_tensor(path: list[str], function: FunctionType) -> bool:
    """Return whether a path names a marker, such as an enum's member, and no place that a tensor may take."""
    if not path:
        return False
    value = function.__globals__.get(path[0], getattr(builtins, path[0], None))
    for name in path[1:]:
        value = getattr(value, name, None)
    kind = value if isinstance(value, type) else type(value)
    return value is not None and not issubclass(kind, Tensor | list)
