"""What the command says on stderr: errors, warnings and progress."""

from __future__ import annotations

import logging
import os
import re
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from opcost.errors import OpcostError
from opcost.loaders.failures import LESS_MEMORY, cause, lacks_memory
from opcost.progress import StatusLine

FAILED = 2  # Exit status 1 is for a gate of `opcost diff` that didn't pass.
SHAPE_WITH_SPACES = "Write a shape without spaces, as in 1x3x224x224, or put it in quotes."
_PATIENCE_SECONDS = 2.0

log = logging.getLogger("opcost")


def say(message: str) -> None:
    """Write one line on stderr."""
    text = "".join(c if c.isprintable() else "?" for c in " ".join(message.split()))
    with closable(sys.stderr):
        print(f"opcost: {text}", file=sys.stderr)


@contextmanager
def closable(stream: TextIO) -> Iterator[None]:
    """Write inside to a pipe whose reader may leave, as in `opcost ... | head`. That ends the block alone."""
    try:
        yield
        stream.flush()
    except (BrokenPipeError, SystemExit) as error:
        # Typer and Rich turn the error into exit status 1, which is a gate's.
        if isinstance(error, SystemExit) and not isinstance(error.__context__, BrokenPipeError):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # Or Python complains again at exit.


def complain(error: Exception) -> str:
    """The cause of a failure, and the fix."""
    if isinstance(error, OpcostError):
        return str(error)
    if hasattr(error, "format_message"):  # A usage error. Its class has moved between Typer's releases.
        command = getattr(getattr(error, "ctx", None), "command_path", "opcost")
        problem = f"{error.format_message().rstrip('.')}.".replace("?.", "?")
        if re.search(r"extra argument.*\(\W*\d", problem):
            return f"{problem} {SHAPE_WITH_SPACES}"
        return f"{problem} See `{command} --help`."
    if lacks_memory(error):
        return f"{cause(error)}; {LESS_MEMORY}"
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, ModuleNotFoundError) and error.name:
        importer = next(
            Path(frame.filename) for frame in reversed(frames) if "importlib" not in frame.filename
        )
        who = "opcost" if Path(__file__).parents[1] in importer.parents else "the model"
        return f"{who} needs the module {error.name}; install the package that has it"
    if isinstance(error, RecursionError):
        return (
            f"the model or its file is nested deeper than Python's limit of {sys.getrecursionlimit():,} calls"
        )
    where = ""
    if not isinstance(error, SyntaxError):  # That one's message has its own place.
        where = f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})"
    return f"{cause(error)}{where}; --debug shows the traceback"


@contextmanager
def quiet_warnings() -> Iterator[None]:
    """Hold warnings back, and give each one line if the command succeeds. A failure's line stands alone."""
    with warnings.catch_warnings(record=True) as caught:
        yield
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        say(f"warning: {message}")


class Progress(StatusLine):
    """A handler of progress messages. A terminal gets each one, and a pipe a line now and then.

    A pipe gets none for the DEBUG steps before the model has run once. A warning always gets a lasting line.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self._clock = clock
        self._last = clock()

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            if self._drawn:
                self._draw("")
            say(record.getMessage())
        elif sys.stderr.isatty():
            super().emit(record)
        elif record.levelno >= logging.INFO and self._clock() - self._last >= _PATIENCE_SECONDS:
            self._last = self._clock()
            say(record.getMessage())
