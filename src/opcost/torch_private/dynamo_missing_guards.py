"""Guards that Dynamo leaves out: on how two objects are related, on the process group, and on a zero's sign.

Without them, a graph that was traced through `marker is UNSET` would keep its branch when the answer changed.
"""

from __future__ import annotations

import operator
import sys
from abc import ABCMeta
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial, wraps
from typing import Any

from torch._dynamo import variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import is_from_skip_guard_source
from torch._guards import Source

from opcost.source_lines import is_own_code
from opcost.torch_private.dynamo_assumptions import Assumptions
from opcost.torch_private.dynamo_guards import add_guard
from opcost.torch_private.dynamo_patches import patches_here
from opcost.torch_private.patching import patched

_FILES: Any = variables
# Newer versions of torch have a class of their own for a bare `object()`.
_OBJECTS = (_FILES.UserDefinedObjectVariable, getattr(_FILES.misc, "ObjectVariable", ()))
_COMPARES_IN_ONE_PLACE = hasattr(_FILES.builtin, "vt_identity_compare")  # It serves `==` and `in` too.
_PROCESS_GROUPS = "torch.distributed.distributed_c10d"


def guard_relation(builder: Any, guard: Any, other: Source, form: str, holds: bool) -> None:
    """Build the guard that an expression of two places, such as "{} is {}", stays true or stays false."""
    expression = form.format(builder.arg_ref(guard), builder.arg_ref(other.name))
    condition = [expression if holds else f"not ({expression})"]
    builder.add_python_lambda_leaf_guard_to_root(condition, condition)


_guard_constant = GuardBuilder.CONSTANT_MATCH


@wraps(_guard_constant)
def _guard_constant_and_sign(builder: Any, guard: Any) -> None:
    """Build Dynamo's guard on a constant, and one more if that would take -0.0 for 0.0."""
    _guard_constant(builder, guard)
    value = builder.get(guard if hasattr(Source, "get_value") else guard.name)
    items = value if type(value) is tuple else [value]
    if any(type(item) is float and item == 0 for item in items):
        text = repr(value)
        place = builder.get_guard_manager(guard)
        add_guard(
            place.add_lambda_guard, lambda now: now is value or repr(now) == text, f"{guard.name} == {text}"
        )


def telling_zeros_apart() -> AbstractContextManager[None]:
    """Add that guard to those which Dynamo builds in the block. Hold its lock meanwhile."""
    return patched(GuardBuilder, "CONSTANT_MATCH", _guard_constant_and_sign)


def adding_missing_guards(assumptions: Assumptions) -> AbstractContextManager[None]:
    """Add the other guards to the trace that this thread makes in the block."""
    compared: set[tuple[Source, Source]] = set()

    def relate(left: Any, right: Any, form: str, result: Any) -> None:
        if has_place(left) and has_place(right) and (left.source, right.source) not in compared:
            compared.add((left.source, right.source))
            kind = partial(guard_relation, other=right.source, form=form, holds=result)
            install_guard(left.source.make_guard(kind))

    def compare(original: Callable[..., Any], left: Any, right: Any) -> Any:
        first, second = _object_behind(left), _object_behind(right)
        if left is not right and first is not None and type(first) is type(second):
            relate(left, right, "{} is {}", first is second)
        return original(left, right)

    def call_builtin(call: Callable[..., Any], builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        result = call(builtin, tx, args, kwargs)
        if builtin.fn is isinstance and (value := _object_behind(args[0])) is not None:
            kinds = args[1].items if isinstance(args[1], _FILES.TupleVariable) else [args[1]]
            for kind in kinds:
                if _is_open_class(kind) and kind.value not in type(value).__mro__:
                    relate(args[0], kind, "isinstance({}, {})", isinstance(value, kind.value))
        elif builtin.fn in (operator.is_, operator.is_not) and not _COMPARES_IN_ONE_PLACE:
            compare(lambda *_: None, *args)
        return result

    def guard_alias(make: Callable[..., Any], source: Source, first: Any) -> Any:
        """Guard that two places hold one object. Dynamo doesn't if only one of them is a global's."""
        guard = make(source, first)
        if guard is None and source != first and _is_place(source) and _is_place(first):
            return partial(guard_relation, other=first, form="{} is {}", holds=True)
        return guard

    def call_torch(call: Callable[..., Any], function: Any, *arguments: Any) -> Any:
        if getattr(function.value, "__module__", None) == _PROCESS_GROUPS:
            assumptions.add_process_group()
        return call(function, *arguments)

    comparing = (_FILES.object_protocol, _FILES.builtin) if _COMPARES_IN_ONE_PLACE else ()
    return patches_here(
        (_FILES.BuiltinVariable, "call_function", call_builtin),
        (_FILES.TorchInGraphFunctionVariable, "call_function", call_torch),
        (_FILES.builder, "make_dupe_guard", guard_alias),
        *((file, "vt_identity_compare", compare) for file in comparing),
    )


def _object_behind(variable: Any) -> Any:
    """Return the plain object or function that a variable stands for, whose guards pin no identity."""
    if isinstance(variable, _OBJECTS):
        return variable.value
    is_method = isinstance(variable, _FILES.UserMethodVariable)
    return variable.fn if isinstance(variable, _FILES.UserFunctionVariable) and not is_method else None


def _is_open_class(variable: Any) -> bool:
    """Return whether a variable is an abstract class or a protocol of the user's, which may gain members."""
    if not (isinstance(variable, _FILES.UserDefinedClassVariable) and isinstance(variable.value, ABCMeta)):
        return False
    return is_own_code(getattr(sys.modules.get(variable.value.__module__), "__file__", None) or "")


def has_place(variable: Any) -> bool:
    """Return whether a guard can find a variable's object, from the frame's variables or its globals."""
    return _is_place(variable.source)


def _is_place(source: Any) -> bool:
    if source is None or is_from_skip_guard_source(source):
        return False
    return bool(source.guard_source.name.startswith(("LOCAL", "GLOBAL")))
