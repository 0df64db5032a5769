"""Show the ``opcost`` logger's messages on a terminal while long work runs."""

from __future__ import annotations

import logging
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

log = logging.getLogger("opcost")


class StatusLine(logging.Handler):
    """A logging handler that, while entered, shows each message by rewriting one line of the terminal.

    There is no animation, since a thread that drew one would disturb timings.
    """

    def __init__(self, level: int = logging.DEBUG) -> None:
        super().__init__(level)
        self._drawn = 0

    def __enter__(self) -> None:
        self._saved = log.level, log.propagate
        log.setLevel(self.level)
        log.propagate = False
        log.addHandler(self)

    def __exit__(self, *_: object) -> None:
        log.removeHandler(self)
        level, log.propagate = self._saved
        log.setLevel(level)
        if self._drawn:
            self._draw("")

    def emit(self, record: logging.LogRecord) -> None:
        self._draw(f"{record.getMessage()}..."[: shutil.get_terminal_size().columns - 1])

    def _draw(self, text: str) -> None:
        sys.stderr.write(f"\r{text.ljust(self._drawn)}\r")
        sys.stderr.flush()
        self._drawn = len(text)


@contextmanager
def shown_on_terminal() -> Iterator[None]:
    """Show progress in the block, unless stderr isn't a terminal or the program has configured the logger."""
    is_wanted = sys.stderr is not None and sys.stderr.isatty() and not log.handlers and not log.level
    with StatusLine(logging.INFO) if is_wanted else nullcontext():
        yield
