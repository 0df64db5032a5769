"""Reference-counted contexts, for settings that several counters need at once and release in any order."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager


class SharedContext:
    """A reference-counted context, which is entered for its first user and left after its last.

    With ``per_thread``, each thread has a count of its own. Otherwise the process has one.
    """

    def __init__(self, context: Callable[[], AbstractContextManager[object]], *, per_thread: bool) -> None:
        self._context = context
        self._per_thread = per_thread
        self._lock = threading.Lock()
        self._users: Counter[int] = Counter()
        self._entered: dict[int, ExitStack] = {}

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep the context entered for the length of the block."""
        key = threading.get_ident() if self._per_thread else 0
        with self._lock:
            if key not in self._users:
                stack = ExitStack()
                stack.enter_context(self._context())
                self._entered[key] = stack
            self._users[key] += 1
        try:
            yield
        finally:
            with self._lock:
                self._users[key] -= 1
                if not self._users[key]:
                    del self._users[key]
                    self._entered.pop(key).close()
