"""Passing on the exception of a signal handler, such as Ctrl-C's, that one of Dynamo's guards has swallowed.

Python runs a handler in whatever Python code comes next, and some guards are such code. Dynamo takes any
exception there for a guard's answer, and drops it. So for the length of a call we wrap the handlers, to learn
what they raise.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` adds microseconds, to convert to its enums.
import ctypes
import os
import signal
from types import FrameType
from typing import Any

from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.autograd import grad_mode

SIGNALS = [int(getattr(signal, name)) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)]
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *arguments: 0
_Action = ctypes.c_char * 256  # Room for any system's `struct sigaction`.


def set_handler(number: int, handler: Any) -> None:
    """Set Python's handler, but keep the system's, which `faulthandler` may have replaced."""
    _sigaction(number, None, action := _Action())
    try:
        _signal.signal(number, handler)
    finally:
        _sigaction(number, action, None)


class SignalWatch:
    """The wrapper of the main thread's signal handlers. Call `start` inside a ``try`` that ends in `stop`."""

    __slots__ = ("_handlers", "_raised")

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._raised: BaseException | None = None

    def start(self) -> None:
        for number in SIGNALS:
            if callable(handler := _signal.getsignal(number)):
                self._handlers[number] = handler
                set_handler(number, self)

    def stop(self) -> None:
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) is self:
                set_handler(number, handler)

    def raise_swallowed(self) -> None:
        """Raise what a handler raised among the guards, where the call has carried on regardless."""
        error, self._raised = self._raised, None
        if error is not None:
            raise error

    def __call__(self, number: int, frame: FrameType | None) -> None:
        may_be_in_guard = get_eval_frame_callback() is None  # Dynamo turns its hook off for them.
        try:
            self._handlers[number](number, frame)
        except BaseException as error:
            self.stop()  # The exception may cut the caller's own `stop` short.
            must_wait = frame is not None and frame.f_globals is vars(grad_mode)  # A mode is half switched.
            if may_be_in_guard or must_wait:
                self._raised = error
            if not must_wait:
                raise
