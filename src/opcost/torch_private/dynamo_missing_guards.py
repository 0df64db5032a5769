"""Guards that Dynamo leaves out: on whether two objects are the same, on what a Python module lacks, and on
the sign of a zero.

Without them, a graph that was traced through `marker is UNSET` or `hasattr(settings, "STRICT")` would keep
its branch when the answer changed.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import is_from_skip_guard_source
from torch._guards import Source

from opcost.torch_private.dynamo_guards import add_guard
from opcost.torch_private.patching import patched


def guard_identity(builder: Any, guard: Any, other: Source, is_same: bool) -> None:
    """Build the guard that two places hold the same object, or that they don't."""
    condition = [f"{guard.name} {'is' if is_same else 'is not'} {other.name}"]
    builder.add_python_lambda_leaf_guard_to_root(condition, condition)


_guard_constant = GuardBuilder.CONSTANT_MATCH


@wraps(_guard_constant)
def _guard_constant_and_sign(builder: Any, guard: Any) -> None:
    """Build Dynamo's guard on a constant, and one more if that would take -0.0 for 0.0."""
    _guard_constant(builder, guard)
    value = builder.get(guard if hasattr(Source, "get_value") else guard.name)
    if any(type(item) is float and item == 0 for item in (value if type(value) is tuple else [value])):
        text = repr(value)
        place = builder.get_guard_manager(guard)
        add_guard(
            place.add_lambda_guard, lambda now: now is value or repr(now) == text, f"{guard.name} == {text}"
        )


def telling_zeros_apart() -> AbstractContextManager[None]:
    """Add that guard to those which Dynamo builds in the block. Hold its lock meanwhile."""
    return patched(GuardBuilder, "CONSTANT_MATCH", _guard_constant_and_sign)


@contextmanager
def adding_missing_guards() -> Iterator[None]:
    """Add those guards to the trace inside the block, from torch 2.14. Hold Dynamo's lock meanwhile."""
    if torch.__version__ < "2.14":
        yield
        return
    files: Any = variables
    compare, read = files.object_protocol.vt_identity_compare, files.PythonModuleVariable.tp_getattro_impl
    objects = files.UserDefinedObjectVariable, files.misc.ObjectVariable
    compared: set[tuple[Source, Source]] = set()

    def compare_with_guard(left: Any, right: Any) -> Any:
        result = compare(left, right)
        if left is not right and all(
            isinstance(side, objects) and _has_place(side) for side in (left, right)
        ):
            places = left.source, right.source
            if type(left.value) is type(right.value) and places not in compared:
                compared.add(places)
                kind = partial(guard_identity, other=right.source, is_same=left.value is right.value)
                install_guard(left.source.make_guard(kind))
        return result

    def read_with_guard(module: Any, tx: Any, name: str) -> Any:
        if _has_place(module) and not hasattr(module.value, name):
            install_guard(module.source.make_guard(partial(GuardBuilder.HASATTR, attr=name)))
        return read(module, tx, name)

    with ExitStack() as patches:
        for file in (files.object_protocol, files.builtin):
            patches.enter_context(patched(file, "vt_identity_compare", compare_with_guard))
        patches.enter_context(patched(files.PythonModuleVariable, "tp_getattro_impl", read_with_guard))
        yield


def _has_place(variable: Any) -> bool:
    """Return whether a guard can find a variable's object, from the frame's variables or its globals."""
    source = variable.source
    if source is None or is_from_skip_guard_source(source):
        return False
    return bool(source.guard_source.name.startswith(("LOCAL", "GLOBAL")))
