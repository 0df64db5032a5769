"""Ending a graph where Dynamo would trace on, and give a later call something else than eager code does.

Dynamo draws from a `random.Random` only once, looks through `lru_cache`, and assumes that nothing raises. It
also runs some of the user's code without tracing it, and then has no guard on what that code read.
"""

from __future__ import annotations

import dis
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, EnumMeta
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any, NoReturn

import torch
from torch._dynamo.exc import unimplemented
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.variables import BuiltinVariable, ConstantVariable, UserDefinedClassVariable
from torch._dynamo.variables.builder import SourcelessBuilder
from torch._dynamo.variables.functions import WrapperUserFunctionVariable
from torch._dynamo.variables.lists import BaseListVariable
from torch._dynamo.variables.misc import RandomVariable
from torch._dynamo.variables.tensor import SymNodeVariable
from torch.fx import Proxy

from opcost.source_lines import is_own_code
from opcost.torch_private.dynamo_module_tests import is_constant
from opcost.torch_private.dynamo_patches import patched_here
from opcost.torch_private.kernels import flatten

_CAUGHT = frozenset(
    {
        *("Exception", "BaseException", "RuntimeError", "IndexError", "LookupError", "LinAlgError"),
        *("ArithmeticError", "OverflowError", "ZeroDivisionError"),
    }
)
# Operators with these words in their names raise for some values. So may any that takes a tensor of integers.
_CHECKING = ("linalg", "cholesky", "inverse", "multinomial", "bernoulli", "binary_cross", "normal", "assert")
# The instructions that begin a handler, and those that show it to be no `finally`, in Python 3.10 and later.
_HANDLERS = ("SETUP_FINALLY", "SETUP_WITH", "PUSH_EXC_INFO")
_NOT_FINALLY = ("JUMP_IF_NOT_EXC_MATCH", "CHECK_EXC_MATCH", "WITH_EXCEPT_START")
_CLASS_CHECKS = ("__instancecheck__", "__subclasscheck__")
_TORCH = (torch, torch.nn.functional)
_IMMUTABLE = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device)


@contextmanager
def breaking_where_eager_differs() -> Iterator[None]:
    """Add our graph breaks to the trace that this thread makes in the block."""
    with (
        patched_here(RandomVariable, "call_method", _draw),
        patched_here(WrapperUserFunctionVariable, "call_function", _call_wrapper),
        patched_here(SubgraphTracer, "create_proxy", _add_operator),
        patched_here(UserDefinedClassVariable, "call_function", _call_class),
        patched_here(BuiltinVariable, "call_function", _call_builtin),
        patched_here(SourcelessBuilder, "create", _wrap_unguarded),
    ):
        yield


def end_graph(reason: str) -> NoReturn:
    """Have Dynamo end the graph before the instruction that it is tracing."""
    unimplemented(gb_type="opcost", context="", explanation=reason, hints=[])


def _draw(*_: Any, **__: Any) -> NoReturn:
    end_graph("it uses one of Python's random generators")


def _call_wrapper(call: Callable[..., Any], wrapper: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Trace through a cache only to a result that nobody can change, and that the cache gives too."""
    result, cached = call(wrapper, tx, args, kwargs), wrapper.wrapper_obj
    if not hasattr(cached, "cache_info"):
        return result
    if not _is_immutable(result):
        end_graph("it takes an object from an lru_cache")
    given = [*wrapper.self_args(), *args]
    if is_own_cache(cached) and all(map(_is_immutable, (*given, *kwargs.values()))):
        options = {name: value.as_python_constant() for name, value in kwargs.items()}
        if cached(*(value.as_python_constant() for value in given), **options) != result.as_python_constant():
            end_graph("an lru_cache remembers another result")
    return result


def is_own_cache(function: Any) -> bool:
    """Return whether a function is an `lru_cache` around the user's own code."""
    return hasattr(function, "cache_info") and _is_own(function.__wrapped__)


def _is_immutable(variable: Any) -> bool:
    if not variable.is_python_constant():
        return False
    value = variable.as_python_constant()
    items = value if isinstance(value, tuple | frozenset) else [value]
    return all(isinstance(item, _IMMUTABLE) or callable(item) for item in items)


def _is_own(function: Any) -> bool:
    function = getattr(function, "__func__", function)
    return isinstance(function, FunctionType) and is_own_code(function.__code__.co_filename)


def _call_class(call: Callable[..., Any], kind: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Look up an enum's member while tracing only if no code of the user's has to find it."""
    has_own_lookup = issubclass(kind.value, Enum) and _is_own(kind.value._missing_)
    if has_own_lookup and args and args[0].is_python_constant():
        value = args[0].as_python_constant()
        if not any(value is member or value == member.value for member in kind.value):
            end_graph("an enum's _missing_ finds the member")
    return call(kind, tx, args, kwargs)


def _wrap_unguarded(wrap: Callable[..., Any], tx: Any, value: Any) -> Any:
    """Take an enum's member that was looked up only if it holds constants, as no guard reaches inside it."""
    if isinstance(type(value), EnumMeta):
        held = (item for name, item in vars(value).items() if name == "_value_" or not name.startswith("_"))
        if not all(map(is_constant, held)):
            end_graph("an enum's member holds an object")
    return wrap(tx, value)


def _call_builtin(call: Callable[..., Any], builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Leave to Python an `isinstance` in which a metaclass of the user's has a say, and a mixed `min`."""
    if builtin.fn in (isinstance, issubclass) and len(args) == 2 and args[1].is_python_constant():
        kinds = args[1].as_python_constant()
        for kind in flatten(getattr(kinds, "__args__", kinds))[0]:
            if any(_is_own(getattr(type(kind), name, None)) for name in _CLASS_CHECKS):
                end_graph("a metaclass decides what is an instance")
    if builtin.fn in (min, max):
        numbers = args[0].items if len(args) == 1 and isinstance(args[0], BaseListVariable) else args
        kinds = {n.python_type() for n in numbers if isinstance(n, ConstantVariable | SymNodeVariable)}
        if {int, float} <= kinds and any(isinstance(number, SymNodeVariable) for number in numbers):
            end_graph("the values decide whether the result is an int or a float")
    return call(builtin, tx, args, kwargs)


def _add_operator(
    add: Callable[..., Any],
    tracer: Any,
    kind: str,
    target: Any,
    args: Any,
    kwargs: Any,
    *rest: Any,
    **named: Any,
) -> Any:
    """Add a call to the graph, unless the traced code stands ready to catch an error that it may raise."""
    if _is_own(target) and any(value is target for home in _TORCH for value in vars(home).values()):
        end_graph("one of torch's functions has been replaced")
    if kind == "call_method" and _is_own(getattr(torch.Tensor, target, None)):
        end_graph("it calls a method that was added to tensors")
    if (
        kind.startswith("call")
        and is_in_try(tracer.output_graph.current_tx)
        and _may_raise(target, args, kwargs)
    ):
        end_graph("it may raise an error that the code catches")
    return add(tracer, kind, target, args, kwargs, *rest, **named)


def _may_raise(target: Any, args: Any, kwargs: Any) -> bool:
    if any(word in str(getattr(target, "__name__", target)) for word in _CHECKING):
        return True
    proxies = [leaf for leaf in flatten((args, kwargs))[0] if isinstance(leaf, Proxy)]
    examples = [proxy.node.meta.get("example_value") for proxy in proxies]
    if any(isinstance(x, torch.SymFloat) for x in examples):  # Python's arithmetic raises, as on 1 / 0.0.
        return True
    return any(isinstance(x, torch.Tensor) and x.dtype in (torch.int32, torch.int64) for x in examples)


def is_in_try(frame: Any, errors: frozenset[str] = _CAUGHT) -> bool:
    """Return whether a traced frame, or one that it is inlined into, may catch errors of these names."""
    while frame is not None:
        is_guarded = frame.current_instruction.exn_tab_entry or frame.block_stack
        is_torchs = frame.f_globals.get("__name__", "").startswith("torch.")  # Its handlers raise again.
        if is_guarded and not is_torchs and _catches_errors(frame.f_code, errors):
            return True
        frame = getattr(frame, "parent", None)
    return False


@lru_cache(maxsize=1024)
def _catches_errors(code: CodeType, errors: frozenset[str]) -> bool:
    """Return whether code has an `except` that is bare, or that may name one of these errors.

    A `finally` counts too in the user's own code. Libraries put one around a whole model.
    """
    steps = [step.opname for step in dis.get_instructions(code)]
    if ("PUSH_EXC_INFO", "POP_TOP") in pairwise(steps) or "POP_TOP POP_TOP POP_TOP" in " ".join(steps):
        return True  # The second form is Python 3.10's.
    handlers, others = sum(map(steps.count, _HANDLERS)), sum(map(steps.count, _NOT_FINALLY))
    if handlers > others and is_own_code(code.co_filename):
        return True
    return "POP_EXCEPT" in steps and not errors.isdisjoint(code.co_names)
