"""Guarding that what a trace looked for, and didn't find, is still missing.

Dynamo does that for `in`, `get` and `hasattr`, but not where the code catches the error of a look-up, falls
back on `__getattr__`, or looks in an object's `__dict__`. A model that sets an attribute on its first call
would then take every call for the first. Nor does it guard that such a look-up still succeeds, unless the
code goes on to use the value.
"""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from enum import Enum
from functools import partial
from inspect import signature
from types import FunctionType, ModuleType
from typing import Any

from torch import nn
from torch._dynamo import variables
from torch._dynamo.exc import ObservedAttributeError
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InliningInstructionTranslator, InstructionTranslatorBase

from opcost.torch_private.dynamo_assumptions import Assumptions, attribute_of
from opcost.torch_private.dynamo_breaks import end_graph, is_in_try
from opcost.torch_private.dynamo_missing_guards import has_place
from opcost.torch_private.dynamo_module_tests import MISSING, is_constant
from opcost.torch_private.dynamo_patches import patches_here

_FILES: Any = variables
_READ = "tp_getattro_impl" if hasattr(variables.VariableTracker, "tp_getattro_impl") else "var_getattr"
_HASATTR_TAKES_NAME = "attr" in signature(GuardBuilder.HASATTR).parameters
_IS_PRESENT = {"invert": False} if "invert" in signature(GuardBuilder.DICT_CONTAINS).parameters else {}
_NOT_FOUND = frozenset(("AttributeError", "NameError", "Exception", "BaseException"))
_Method = Callable[..., Any]


def guarding_absences(assumptions: Assumptions) -> AbstractContextManager[None]:
    """Add those guards to the trace that this thread makes in the block."""
    lookups = _Lookups(assumptions)
    replacements: list[tuple[type, str, _Method]] = [
        (_FILES.UserDefinedObjectVariable, _READ, lookups.read_object),
        (_FILES.UserDefinedClassVariable, _READ, lookups.read_class),
        (_FILES.PythonModuleVariable, _READ, _read_module),
        (_FILES.UserFunctionVariable, _READ, _read_function),
        (_FILES.UserFunctionVariable, "call_obj_hasattr", _read_function),
        (InstructionTranslatorBase, "_load_attr", _load_value),
        (InstructionTranslatorBase, "_load_global", _load_value),
        (InliningInstructionTranslator, "_load_global", _load_value),
        (InstructionTranslatorBase, "load_builtin", lookups.load_builtin),
        (_FILES.ConstDictVariable, "getitem_const_raise_exception_if_absent", _read_item),
        (_FILES.ConstDictVariable, "install_dict_contains_guard", _guard_key),
    ]
    if attributes := getattr(_FILES.dicts, "DunderDictVariable", None):
        replacements += [
            (attributes, "install_dict_contains_guard", _guard_name),
            (attributes, "install_dict_keys_match_guard", _guard_names),
            (attributes, "call_method", _call_on_attributes),
        ]
    else:  # An older torch has no such variable, and asks the object.
        replacements.append((_FILES.UserDefinedObjectVariable, "has_key_in_generic_dict", _has_own_attribute))
    return patches_here(*replacements)


class _Lookups:
    """The look-ups that pass through a class or a module, whose guards are assumptions."""

    def __init__(self, assumptions: Assumptions) -> None:
        self._assumptions = assumptions

    def read_object(self, read: _Method, variable: Any, tx: Any, name: str) -> Any:
        """Guard each place in which Python looks for an attribute before the one where it is."""
        if name in ("__class__", "__dict__") or _is_written(variable, tx, name):
            return read(variable, tx, name)
        kind, own = type(variable.value), _own_attributes(variable.value)
        inherited = attribute_of(kind, name)
        if inherited is MISSING or name in (own or ()):
            self._assumptions.add(kind, name)
        if not has_place(variable):
            if isinstance(variable.value, Enum) and name in (own or ()):  # A member that was looked up.
                self._assumptions.add(variable.value, name)
            return read(variable, tx, name)
        if inherited is MISSING and own is not None and name not in own:
            _guard(variable.source, GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=name)
        try:
            return read(variable, tx, name)
        except ObservedAttributeError:
            # A property or a `__getattr__` of the user's was traced, and mustn't run in a guard as well.
            is_plain = attribute_of(kind, "__getattr__") in (MISSING, nn.Module.__getattr__)
            if is_plain and not isinstance(inherited, property):
                _guard_hasattr(variable, name)
            raise

    def read_class(self, read: _Method, variable: Any, tx: Any, name: str) -> Any:
        is_sought = attribute_of(variable.value, name) is MISSING or is_in_try(tx, _NOT_FOUND)
        if is_sought and not _is_written(variable, tx, name):
            self._assumptions.add(variable.value, name)
        return read(variable, tx, name)

    def load_builtin(self, load: _Method, tx: Any, instruction: Any) -> Any:
        """Assume that no global comes to hide a builtin. Dynamo guards only callable builtins."""
        name, home = instruction.argval, sys.modules.get(tx.f_globals.get("__name__"))
        if name not in tx.f_builtins:
            end_graph("a name isn't defined")
        if type(home) is ModuleType and vars(home) is tx.f_globals:
            self._assumptions.add(home, name)
        if not callable(tx.f_builtins[name]):
            self._assumptions.add(builtins, name)
        return load(tx, instruction)


def _load_value(load: _Method, tx: Any, name: Any) -> None:
    """Guard that an attribute or a global is still there, if the code would catch the error otherwise."""
    load(tx, name)
    if not (value := tx.stack[-1]).is_realized() and is_in_try(tx, _NOT_FOUND) and has_place(value):
        install_guard(value.source.make_guard(GuardBuilder.TYPE_MATCH))


def _guard(source: Any, kind: _Method, **options: Any) -> None:
    install_guard(source.make_guard(partial(kind, **options)))


def _guard_hasattr(variable: Any, name: str) -> None:
    if _HASATTR_TAKES_NAME:
        _guard(variable.source, GuardBuilder.HASATTR, attr=name)
    else:  # An older torch takes the attribute's own place.
        _guard(AttrSource(variable.source, name), GuardBuilder.HASATTR)


def _is_written(variable: Any, tx: Any, name: str) -> bool:
    """Return whether the traced code has set or deleted an attribute, so that its earlier state is moot."""
    return bool(tx.output.side_effects.has_pending_mutation_of_attr(variable, name))


def _own_attributes(value: Any) -> dict[str, Any] | None:
    """Return an object's `__dict__`, if it has a plain one, without running its code."""
    if attribute_of(type(value), "__dict__") is MISSING:
        return None
    try:
        attributes: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return None
    return attributes


def _read_module(read: _Method, module: Any, tx: Any, name: str) -> Any:
    if has_place(module) and not hasattr(module.value, name):
        _guard_hasattr(module, name)
    return read(module, tx, name)


def _read_function(read: _Method, function: Any, tx: Any, name: str) -> Any:
    is_users = not (name.startswith("__") or hasattr(FunctionType, name))
    if is_users and has_place(function) and not _is_written(function, tx, name):
        _guard_hasattr(function, name)
    return read(function, tx, name)


def _read_item(read: _Method, table: Any, tx: Any, key: Any) -> Any:
    if key not in table:
        table.install_dict_contains_guard(tx, [key])
    return read(table, tx, key)


def _guard_key(install: _Method, table: Any, tx: Any, args: Any) -> None:
    """Guard a missing key that is neither a constant nor at any place, such as a new weak reference."""
    key = args[0]
    if key.source is None and not _is_literal(key) and key not in table:
        table.install_dict_keys_match_guard()
    else:
        install(table, tx, args)


def _is_literal(variable: Any) -> bool:
    return bool(variable.is_python_constant()) and is_constant(variable.as_python_constant())


def _guard_name(_: _Method, attributes: Any, tx: Any, args: Any) -> None:
    if _is_literal(args[0]):
        name = args[0].as_python_constant()
        _guard_own_attribute(attributes.items.item, tx, name, name in attributes.items.item_dict)
    else:
        attributes.install_dict_keys_match_guard()


def _has_own_attribute(has: _Method, owner: Any, tx: Any, name: str) -> Any:
    _guard_own_attribute(owner, tx, name, name in vars(owner.value))
    return has(owner, tx, name)


def _guard_own_attribute(owner: Any, tx: Any, name: str, is_there: bool) -> None:
    """Guard whether a name is in an object's `__dict__`."""
    if not has_place(owner) or _is_written(owner, tx, name):
        return
    if is_there:
        _guard(AttrSource(owner.source, "__dict__"), GuardBuilder.DICT_CONTAINS, key=name, **_IS_PRESENT)
    else:
        _guard(owner.source, GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=name)


def _guard_names(_: _Method, attributes: Any) -> None:
    if has_place(attributes):
        install_guard(attributes.make_guard(GuardBuilder.DICT_KEYS_MATCH))


def _call_on_attributes(call: _Method, attributes: Any, tx: Any, name: str, *arguments: Any) -> Any:
    if name == "copy":
        attributes.install_dict_keys_match_guard()
    return call(attributes, tx, name, *arguments)
