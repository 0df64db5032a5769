"""Catching operators above autograd, before torch takes them apart, in one thread only.

A dispatch mode sits below autograd and never sees a composite operator such as
``scaled_dot_product_attention``. A function mode does, but turns torch's fast paths off. So we register
kernels on a dispatch key that no tensor carries, and switch that key on for the counting thread alone.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import torch

from opcost.torch_private.dispatch import Args, Kwargs, Operator

Handler = Callable[[Operator, Args, Kwargs], Any]

_C: Any = torch._C
_KEY_NAME = "TESTING_ONLY_GenericMode"
_KEY = _C._parse_dispatch_key(_KEY_NAME)
_PLAIN_LOOPS = ("map_impl", "associative_scan")  # torch's own eager kernel runs under a mode.
_lock = threading.Lock()
_libraries: dict[Operator, torch.library.Library] = {}  # A kernel lasts as long as its library.


def intercept(ops: Iterable[Any], handler: Handler) -> None:
    """While `intercepting`, send calls of ``ops`` to ``handler``, which can call them without coming back."""
    with _lock:
        _let_other_operators_through()
        for op in ops:
            if op not in _libraries:
                _libraries[op] = torch.library.Library(op.namespace, "IMPL")
                _libraries[op].impl(op, partial(_call_handler, handler, op), _KEY_NAME)


def intercepting() -> AbstractContextManager[Any]:
    """Switch interception on for this thread."""
    return _C._IncludeDispatchKeyGuard(_KEY)  # type: ignore[no-any-return]


def inside_function_transform() -> bool:
    """Whether ``vmap``, ``grad`` or another of ``torch.func``'s transforms is running."""
    return bool(_C._are_functorch_transforms_active())


def _call_handler(handler: Handler, op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    with _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_KEY)):
        return handler(op, args, kwargs)


@cache
def _let_other_operators_through() -> torch.library.Library:
    library: Any = torch.library.Library("_", "IMPL")
    library.m.fallback_fallthrough(_KEY_NAME)
    # Higher-order operators dispatch in Python, each with its own list of keys to skip.
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_KEY)
    for op in torch._ops._higher_order_ops.values():
        op.fallthrough(_KEY)
    # torch's own gradient of control flow needs the compiler to find the parameters that a branch uses.
    # Running the branch in place needs nothing, and shows its operators and modules.
    kernels: dict[str, Operator] = {"cond": _cond, "while_loop": _while_loop, "scan": _scan}
    for name, op in torch._ops._higher_order_ops.items():
        if name in kernels:
            op.py_impl(_KEY)(kernels[name])
        elif name in _PLAIN_LOOPS:
            op.py_impl(_KEY)(op.py_kernels[_C.DispatchKey.CompositeExplicitAutograd])
    return library  # type: ignore[no-any-return]


def _cond(predicate: Any, if_true: Operator, if_false: Operator, operands: Args) -> Any:
    return (if_true if predicate else if_false)(*operands)


def _while_loop(condition: Operator, body: Operator, carried: Args, constants: Args) -> Any:
    while condition(*carried, *constants):
        carried = body(*carried, *constants)
    return tuple(carried)


def _scan(step: Operator, start: Args, sequences: Args, constants: Args, *_: Any, **__: Any) -> Any:
    carried, outputs = list(start), []
    for items in zip(*(sequence.unbind() for sequence in sequences), strict=True):
        results = step(*carried, *items, *constants)
        carried = list(results[: len(start)])
        outputs.append(results[len(start) :])
    stacked = (None if each[0] is None else torch.stack(each) for each in zip(*outputs, strict=True))
    return (*carried, *stacked)
