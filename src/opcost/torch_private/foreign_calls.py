"""Catching the calls whose work may bypass the dispatcher: autograd Functions and Triton kernels.

``Function.apply`` is written in C++, and models keep references to it. But it looks ``forward`` and
``backward`` up on the class at each call, so we answer those look-ups from the metaclass.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from torch.autograd.function import Function, FunctionCtx, FunctionMeta

from opcost.torch_private.dispatch import Args, Kwargs, any_active_mode
from opcost.torch_private.patching import patched

# Takes the class or kernel, the method's name, the method, and its arguments; returns the method's result.
ForeignCallHandler = Callable[[Any, str, Callable[..., Any], Args, Kwargs], Any]

_METHODS = frozenset({"forward", "backward", "vjp"})
_TRITON_CLASSES = {
    "triton.runtime.jit": ("JITFunction",),
    "triton.runtime.interpreter": ("InterpretedFunction",),
    "triton.runtime.autotuner": ("Autotuner", "Heuristics"),
}


@contextmanager
def catching_foreign_calls(on_function: ForeignCallHandler, on_kernel: ForeignCallHandler) -> Iterator[None]:
    """Send Function and Triton calls to the handlers, in each thread that has a dispatch mode active."""

    def look_up(cls: type, name: str) -> Any:
        found = type.__getattribute__(cls, name)
        if name not in _METHODS or not any_active_mode() or found is type.__getattribute__(Function, name):
            return found
        if type.__getattribute__(cls, "__module__").startswith(("torch.", "opcost.")):
            return found  # torch's and opcost's own Functions do all their work through operators.
        return wraps(found)(lambda *args, **kwargs: on_function(cls, name, found, args, kwargs))

    with ExitStack() as stack:
        stack.enter_context(patched(FunctionMeta, "__getattribute__", look_up))
        for module, names in _TRITON_CLASSES.items():
            for name in names:
                if kind := getattr(sys.modules.get(module), name, None):
                    stack.enter_context(patched(kind, "run", _launcher(kind.run, on_kernel)))
        yield


def without_context(args: Args) -> Args:
    """Return the arguments of a Function's ``forward`` or ``backward`` without the leading ``ctx``."""
    return args[1:] if args and isinstance(args[0], FunctionCtx) else args


def marked_dirty(args: Args) -> Args:
    """Return the inputs that a Function has so far passed to ``ctx.mark_dirty``."""
    if not args or not isinstance(args[0], FunctionCtx):
        return ()
    return getattr(args[0], "dirty_tensors", None) or ()


def kernel_name(kernel: Any) -> str | None:
    """Return the name of a Triton kernel, looking through autotuners, or None for any other object."""
    if not any(base.__name__ == "KernelInterface" for base in type(kernel).__mro__):
        return None
    while hasattr(kernel, "fn"):
        kernel = kernel.fn
    return str(kernel.__name__)


def _launcher(run: Callable[..., Any], handler: ForeignCallHandler) -> Callable[..., Any]:
    """Wrap a Triton class's ``run`` method, so that launches under a dispatch mode go to ``handler``."""

    def launch(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("warmup") or not any_active_mode():  # Warming up only compiles.
            return run(kernel, *args, **kwargs)
        return handler(kernel, "run", run.__get__(kernel), args, kwargs)

    return launch
