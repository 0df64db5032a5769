"""Delivering Ctrl-C only where it can't leave something half done.

Python can raise KeyboardInterrupt between any two instructions: half way through a restore, between pushing a
dispatch mode and arranging to pop it, or in a finaliser, which swallows it. While `count`, `profile` or
`accelerate` runs, we handle the signal ourselves, and delay it until the stack shows none of those places.

A signal mask wouldn't do: the system then gives the signal to one of torch's threads, and Python still runs
the handler in the main one. Python's profile hook and unraisable hook are left alone until a signal comes.
"""

from __future__ import annotations

import contextlib
import inspect
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from time import monotonic
from types import FrameType

from opcost.torch_private.dynamo_signals import SIGNALS, set_handler

# A signal waits while the stack is entering or leaving a `with` block, finalising or importing. grad_mode.py
# is listed because `set_grad_enabled` takes effect as soon as it is constructed.
_UNSAFE_FUNCTIONS = frozenset({"__enter__", "__exit__", "__del__", "enter_context", "_find_and_load"})
_UNSAFE_FILES = ("grad_mode.py", "interrupts.py", "dynamo_signals.py")
_LONGEST_DELAY_SECONDS = 2.0  # After this long, a second Ctrl-C interrupts anything but `uninterrupted`.

_active: list[_DeferredSignals] = []  # This holds at most one item, since only the main thread gets signals.


@contextlib.contextmanager
def safe_interrupts() -> Iterator[None]:
    """Delay signal handlers inside this block, or decorated function, until running them is safe."""
    if _active or threading.current_thread() is not threading.main_thread():
        yield
        return
    caller = sys._getframe()
    while caller.f_back and (
        caller.f_code.co_flags & inspect.CO_GENERATOR or caller.f_code.co_filename == contextlib.__file__
    ):
        caller = caller.f_back
    with _DeferredSignals(caller):
        yield


def uninterrupted(action: Callable[[], object]) -> None:
    """Run ``action`` to its end before passing an interrupt on. ``action`` must be safe to run twice."""
    with safe_interrupts():
        try:
            action()
        except (KeyboardInterrupt, SystemExit):  # Raised by something other than a signal.
            action()
            raise


class _DeferredSignals:
    """A context that wraps Python's signal handlers, and runs each only when the stack is at a safe point."""

    def __init__(self, caller: FrameType) -> None:
        self._caller = caller
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self._pending: dict[int, float] = {}  # When each signal came.
        self._raised: tuple[int, BaseException] | None = None
        self._unraisable_hook = sys.unraisablehook

    def __enter__(self) -> None:
        for number in SIGNALS:
            if callable(handler := signal.getsignal(number)):
                self._handlers[number] = handler
                set_handler(number, self._receive)
        _active.append(self)

    def __exit__(self, *_: object) -> None:
        _active.clear()
        if sys.unraisablehook == self._notice_swallowed:
            sys.unraisablehook = self._unraisable_hook
        self._raised = None
        try:
            for number, handler in reversed(self._handlers.items()):
                if signal.getsignal(number) == self._receive:
                    set_handler(number, handler)
        finally:
            self._deliver(self._caller)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        """Handle a signal: deliver it now if that is safe, and otherwise try again at each later call."""
        is_overdue = monotonic() - self._pending.setdefault(number, monotonic()) > _LONGEST_DELAY_SECONDS
        if self._is_safe(frame, is_overdue):
            self._deliver(frame)
        else:
            self._retry_at_each_call()

    def _retry_at_each_call(self) -> None:
        if _active and sys.getprofile() is None:  # Under a profiler, the signal waits for the block's end.
            sys.setprofile(self._retry)

    def _retry(self, frame: FrameType, event: str, _: object) -> None:
        if event == "call" and self._is_safe(frame, False):
            self._deliver(frame)

    def _deliver(self, frame: FrameType | None) -> None:
        """Run the original handlers of the pending signals."""
        if sys.getprofile() == self._retry:
            sys.setprofile(None)
        while self._pending:
            number = self._pending.popitem()[0]
            try:
                self._handlers[number](number, frame)
            except BaseException as error:
                if _active:
                    self._watch_for_swallowing(number, error)
                raise

    def _watch_for_swallowing(self, number: int, error: BaseException) -> None:
        self._raised = (number, error)
        if sys.unraisablehook != self._notice_swallowed:
            self._unraisable_hook = sys.unraisablehook
            sys.unraisablehook = self._notice_swallowed

    def _notice_swallowed(self, unraisable: sys.UnraisableHookArgs) -> None:
        """Queue a signal again if a finaliser swallowed the exception that its handler raised."""
        if self._raised is not None and unraisable.exc_value is self._raised[1]:
            self._pending[self._raised[0]] = monotonic()
            self._retry_at_each_call()
        else:
            self._unraisable_hook(unraisable)

    def _is_safe(self, frame: FrameType | None, is_overdue: bool) -> bool:
        """Return whether an exception raised in ``frame`` would leave nothing half done."""
        if frame is not None and frame.f_code.co_filename.endswith(_UNSAFE_FILES):
            return False
        while frame is not None:
            code = frame.f_code
            if code is uninterrupted.__code__:
                return False
            if frame is self._caller:
                break
            if code.co_name in _UNSAFE_FUNCTIONS and not is_overdue:
                return False
            frame = frame.f_back
        return True
