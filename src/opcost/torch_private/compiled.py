"""Recognising what torch.compile has wrapped, and whether torch's compiler is turned off."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

F = TypeVar("F", bound=Callable[..., Any])

_C: Any = torch._C
_own_stances: list[object] = []


@contextmanager
def compiler_paused() -> Iterator[None]:
    """Run torch.compile's code eagerly in the block. `is_forced_eager` ignores this stance."""
    if is_forced_eager():
        yield
        return
    stance: Any = torch.compiler.set_stance("force_eager")
    _own_stances.append(stance.stance)
    try:
        with stance:
            yield
    finally:
        _own_stances.pop()


def is_forced_eager() -> bool:
    """Return whether the user has set torch's stance to "force_eager"."""
    stance = torch._dynamo.eval_frame._stance
    return stance.stance == "force_eager" and all(stance is not own for own in _own_stances)


def is_compiler_off() -> bool:
    """Return whether the user has told torch to capture nothing, in any of the ways to do that."""
    return os.environ.get("TORCHDYNAMO_DISABLE") == "1" or torch._dynamo.config.disable or is_forced_eager()


def is_compiled(model: object) -> bool:
    """Return whether torch.compile has wrapped a function, a module or any of its descendants."""
    parts = model.modules() if isinstance(model, nn.Module) else [model]
    marks = ("_torchdynamo_orig_callable", "_compiled_call_impl", "_orig_mod")
    return any(getattr(part, mark, None) is not None for part in parts for mark in marks)


def hidden_from_dynamo(function: F) -> F:
    """Keep Dynamo out of a function and its callees, which a backward pass in compiled code reaches.

    Unlike `torch.compiler.disable`, this doesn't import Dynamo, and adds nothing to a call.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
