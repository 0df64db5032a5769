"""Find out whether a fused function could tell its arguments from the objects that stand in for them.

The function is given proxies for its tensors, and new lists for its lists of tensors. Those are other objects
than the caller's, which shows if the code uses `is` or `id`, has a second name for a list, or writes
to an argument through a NumPy array.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType

import numpy as np
from torch import Tensor

from opcost.fusion.bytecode import Path, identity_operands, loads_global
from opcost.source_lines import is_users_code

_DEEPEST = 6  # Levels of containers and attributes below a variable.
_MOST_ITEMS = 1000  # Of one container, which may be a data set.


def compares_identities(function: Callable[..., object], args: Sequence[object]) -> bool:
    """Return whether a function, or code that it can name, may ask which object a tensor is."""
    fused_code = getattr(function, "__code__", None)
    for value in _reachable(function, args):
        if type(value) is not FunctionType:
            continue
        if any(_compares(code, value, code is fused_code) for code in _codes_of(value)):
            return True
    return False


def reaches_arrays(function: Callable[..., object], args: Sequence[object]) -> bool:
    """Return whether a function can name a NumPy array or make one, which may share an argument's memory."""
    for value in _reachable(function, args):
        codes = _codes_of(value) if type(value) is FunctionType else []
        if isinstance(value, np.ndarray) or any("numpy" in code.co_names for code in codes):
            return True
    return False


def has_another_name(items: list[object], function: Callable[..., object], args: Sequence[object]) -> bool:
    """Return whether a function can reach a list argument otherwise than as an argument."""
    return any(value is items for value in _reachable(function, [x for x in args if x is not items]))


def _reachable(function: Callable[..., object], args: Sequence[object]) -> list[object]:
    """Return the objects that a call can get at through the names in its code and in that of its helpers."""
    names: set[str] = set()
    while True:
        count = len(names)
        found = _walk([*args, function], names)
        if len(names) == count:  # Otherwise a helper's names may lead further into an object already seen.
            return found


def _walk(roots: Sequence[object], names: set[str]) -> list[object]:
    """Return the objects that these names lead to from the roots. Each function met adds its own names."""
    seen: dict[int, object] = {}
    pending = [(root, 0) for root in roots]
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
    return list(seen.values())


def _codes_of(function: FunctionType) -> list[CodeType]:
    """Return a function's code and that of its inner functions, or nothing if it is torch's or ours."""
    codes = [function.__code__] if is_users_code(function.__code__.co_filename) else []
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return codes


def _variables_of(function: FunctionType) -> Iterator[object]:
    """Yield the values of a function's defaults, of its closure and of the globals that it names."""
    if not (codes := _codes_of(function)):
        yield getattr(function, "__wrapped__", None)
        return
    yield from (function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents
    yield from (function.__globals__.get(name) for code in codes for name in code.co_names)


def _parts_of(value: object, names: set[str]) -> list[object]:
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
    """Return whether the code of a function, or of one inside it, may ask which object a tensor is."""
    if "is_" in code.co_names or "is_not" in code.co_names:
        return True
    if "id" not in function.__globals__ and loads_global(code, "id"):
        return True
    # Only the fused function's own parameters are proxies, and only if they have no default.
    proxied = code.co_argcount - len(function.__defaults__ or ()) if is_fused else 0
    return not all(path and _is_marker(path, function) for path in identity_operands(code, proxied))


def _is_marker(path: Path, function: FunctionType) -> bool:
    """Return whether a path names a marker, such as an enum's member, and no place that a tensor may take."""
    value = function.__globals__.get(path[0], getattr(builtins, path[0], None))
    for name in path[1:]:
        value = getattr(value, name, None)
    kind = value if isinstance(value, type) else type(value)
    return value is not None and not issubclass(kind, Tensor | list)
