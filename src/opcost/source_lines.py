"""The line of the user's code that an operator was called from."""

from __future__ import annotations

import linecache
import os
import sys
import sysconfig
from collections.abc import Callable, Sequence
from functools import cache
from types import FrameType
from typing import Any, NamedTuple, cast

import torch


def _folder(*parts: str) -> str:
    return os.path.join(*parts, "")


_TORCH = _folder(os.path.dirname(torch.__file__))
_OPCOST = _folder(os.path.dirname(__file__))
_COMMAND = _folder(_OPCOST, "cli")
_DEMO = os.path.join(_OPCOST, "loaders", "demo.py")
_LAYERS = _folder(_TORCH, "nn", "modules")
_STANDARD = _folder(sysconfig.get_path("stdlib"))


class SourceLine(NamedTuple):
    """A line in a file."""

    file: str = ""
    line: int = 0
    text: str = ""  # Given where the file may no longer hold it.

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.file else ""

    @property
    def code(self) -> str:
        """The line's text."""
        return self.text or linecache.getline(self.file, self.line).strip()


def call_from(
    source: SourceLine, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Call a function on behalf of a line that isn't running, as for a node of an exported graph."""
    return function(*args, **kwargs)


def calling_line() -> SourceLine:
    """The innermost line that isn't torch's, opcost's or Python's own.

    The command line can run a model made of torch's layers alone. Then it is the layer's line.
    """
    frame: FrameType | None = sys._getframe(1)
    layer = SourceLine()
    while frame is not None:
        if frame.f_code is call_from.__code__:
            return cast(SourceLine, frame.f_locals["source"])
        file = frame.f_code.co_filename
        if _is_users(file):
            return SourceLine(file, frame.f_lineno)
        if file.startswith(_COMMAND):
            break
        if not layer.file and file.startswith(_LAYERS):
            layer = SourceLine(file, frame.f_lineno)
        frame = frame.f_back
    return layer


@cache
def _is_users(file: str) -> bool:
    standard = file.startswith(_STANDARD) and "-packages" not in file
    generated = file.startswith(("<frozen", "<eval_with_key>", "<opcost"))
    return file == _DEMO or not (standard or generated or file.startswith((_TORCH, _OPCOST)))


def is_own_code(file: str) -> bool:
    """Whether a file is the user's own, and not one of an installed library."""
    return "-packages" not in file and _is_users(file)
