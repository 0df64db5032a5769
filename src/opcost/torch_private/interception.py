"""Catching operators above autograd, before torch takes them apart, in one thread only.

A dispatch mode sits below autograd and never sees a composite operator such as
``scaled_dot_product_attention``. A function mode does, but turns torch's fast paths off. So we register
kernels on a dispatch key that no tensor carries, and switch that key on for the counting thread alone. The
kernels are removed when the last count that needs them ends.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any

import torch

from opcost.torch_private.dispatch import Args, Kwargs, Operator

OperatorHandler = Callable[[Operator, Args, Kwargs], Any]

_C: Any = torch._C
# torch's own eager kernels for these already work under a mode.
_PLAIN_LOOPS = ("map_impl", "associative_scan")
_lock = threading.Lock()


class Interceptor:
    """A dispatch key that no tensor carries, on which handlers can be registered for chosen operators."""

    def __init__(self, key_name: str) -> None:
        self._name, self._key = key_name, _C._parse_dispatch_key(key_name)
        self.keys = _C.DispatchKeySet(self._key)
        self._libraries: dict[Operator, torch.library.Library] = {}  # A kernel lasts as long as its library.
        self._users: Counter[Operator] = Counter()

    def active(self) -> AbstractContextManager[object]:
        """Switch the key on for this thread."""
        with _lock:
            _let_other_operators_through(self._name)
        guard: AbstractContextManager[object] = _C._IncludeDispatchKeyGuard(self._key)
        return guard

    @contextmanager
    def handling(self, ops: Sequence[Operator], handler: OperatorHandler) -> Iterator[None]:
        """Register ``handler`` for the length of the block. Blocks that overlap must give the same one."""
        self.register(ops, handler)
        try:
            yield
        finally:
            self._unregister(ops)

    def register(self, ops: Sequence[Any], handler: OperatorHandler) -> None:
        """Send calls of ``ops`` to ``handler`` wherever the key is on, except the handler's own calls."""
        with _lock:
            _let_other_operators_through(self._name)
            for op in ops:
                self._users[op] += 1
                if op not in self._libraries:
                    self._libraries[op] = torch.library.Library(op.namespace, "IMPL")
                    self._libraries[op].impl(op, partial(self._call, handler, op), self._name)

    def _unregister(self, ops: Sequence[Operator]) -> None:
        with _lock:
            for op in ops:
                self._users[op] -= 1
                if not self._users[op]:
                    del self._users[op]
                    self._libraries.pop(op)._destroy()

    def _call(self, handler: OperatorHandler, op: Operator, /, *args: Any, **kwargs: Any) -> Any:
        with _C._ExcludeDispatchKeyGuard(self.keys):
            return handler(op, args, kwargs)


_FUSION_KEY = "TESTING_ONLY_GenericMode"
FUSION = Interceptor(_FUSION_KEY)
# This key has a lower priority, so it sees the parts of an operator that `FUSION` has caught.
BELOW_FUSION = Interceptor("TESTING_ONLY_GenericWrapper")


@cache
def _let_other_operators_through(key_name: str) -> torch.library.Library:
    """Make every operator with no handler fall through a key. The cache keeps the returned library alive."""
    key = _C._parse_dispatch_key(key_name)
    library = torch.library.Library("_", "IMPL")
    assert library.m is not None
    library.m.fallback_fallthrough(key_name)
    # Higher-order operators dispatch in Python, each with its own list of keys to skip.
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
    for op in torch._ops._higher_order_ops.values():
        op.fallthrough(key)
    if key_name == _FUSION_KEY:
        _run_control_flow_directly(key)
    return library


def _run_control_flow_directly(key: torch._C.DispatchKey) -> None:
    """Give ``torch.cond`` and its like plain Python kernels on a key.

    torch's gradient of control flow needs the compiler, to find the parameters that a branch uses. Running
    the branch directly needs no compiler, and shows its operators and modules to the counter.
    """
    kernels: dict[str, Operator] = {"cond": _cond, "while_loop": _while_loop, "scan": _scan}
    for name, op in torch._ops._higher_order_ops.items():
        if name in kernels:
            op.py_impl(key)(kernels[name])
        elif name in _PLAIN_LOOPS:
            op.py_impl(key)(op.py_kernels[_C.DispatchKey.CompositeExplicitAutograd])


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
