"""The user's Python frames around an operator call, with a description of their variables."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import dropwhile, islice, takewhile
from types import CodeType, FrameType
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from opcost.runtime.call import Call
from opcost.runtime.tensors import is_strided
from opcost.source_lines import SourceLine
from opcost.torch_private.tensor_state import PLAIN_TYPES

_MOST_FRAMES = 3
_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)


@dataclass(frozen=True, eq=False)
class FunctionRun:
    """One call of one of the user's functions."""

    code: CodeType
    globals: dict[str, Any]


@dataclass(frozen=True, eq=False)
class FrameState:
    """A function's run as it reached a line."""

    run: FunctionRun
    line: int
    variables: dict[str, Any]  # Constants, modules, ``self``, and a description in place of each tensor.


class FrameRecorder:
    """Captures frames while a model runs. Close it afterwards, as it holds the last ones alive."""

    def __init__(self, describe: Callable[[Tensor], object]) -> None:
        self._describe = describe
        self._known: dict[FrameType, FrameState] = {}

    def capture(self, source: SourceLine) -> tuple[FrameState, ...]:
        """The frame that is at ``source``, and the callers of it in the same file."""
        # A list with this very frame in it would be a cycle, and keep the operator's tensors alive.
        outward = list(dropwhile(lambda f: (f.f_code.co_filename, f.f_lineno) != source[:2], _stack()))
        wanted = takewhile(lambda frame: frame.f_code.co_filename == source.file, outward)
        self._known = {frame: self._known[frame] for frame in outward if frame in self._known}
        return tuple(map(self._state_of, islice(wanted, _MOST_FRAMES)))

    def close(self) -> None:
        self._known = {}

    def _state_of(self, frame: FrameType) -> FrameState:
        last = self._known.get(frame)
        if last is None or last.line != frame.f_lineno:
            run = last.run if last else FunctionRun(frame.f_code, frame.f_globals)
            last = self._known[frame] = FrameState(run, frame.f_lineno, self._variables(frame))
        return last

    def _variables(self, frame: FrameType) -> dict[str, Any]:
        variables = {}
        for name, value in list(frame.f_locals.items()):
            if is_plain_tensor(value):
                variables[name] = self._describe(value)
            elif is_constant(value) or isinstance(value, nn.Module) or name == "self":
                variables[name] = value
        return variables


def is_plain_tensor(value: object) -> TypeGuard[Tensor]:
    """Whether a value is a dense tensor or parameter, of which a random twin can be made."""
    return isinstance(value, Tensor) and type(value) in PLAIN_TYPES and is_strided(value)


def is_constant(value: object) -> bool:
    """Whether a value is a number, an option or a tuple of them, such as a shape."""
    return isinstance(value, _CONSTANTS) or (isinstance(value, tuple) and all(map(is_constant, value)))


def checkpoint_line() -> SourceLine:
    """The line that called the innermost running checkpoint, or an empty one outside any."""
    outward = dropwhile(lambda frame: frame.f_globals.get("__name__") != "torch.utils.checkpoint", _stack())
    for frame in outward:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("torch", "opcost"):
            return SourceLine(frame.f_code.co_filename, frame.f_lineno)
    return SourceLine()


def _stack() -> Iterator[FrameType]:
    """The model's running frames, innermost first. The code that called `profile` isn't among them."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not Call.run.__code__:
        yield frame
        frame = frame.f_back
