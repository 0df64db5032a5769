"""Recognising what torch.compile has wrapped."""

import sys
from typing import Any

from torch import nn


def compiler_is_loaded() -> bool:
    """If it isn't, nothing is compiled, and loading it would take seconds."""
    return "torch._dynamo" in sys.modules


def is_compiled(model: Any) -> bool:
    """Whether a function, a module or any of its children runs compiled."""
    parts = model.modules() if isinstance(model, nn.Module) else [model]
    marks = ("_torchdynamo_orig_callable", "_compiled_call_impl", "_orig_mod")
    return any(getattr(part, mark, None) is not None for part in parts for mark in marks)
