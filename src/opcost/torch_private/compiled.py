"""Recognising what torch.compile has wrapped."""

import sys
from typing import Any

from torch import nn


def compiler_is_loaded() -> bool:
    """Return whether Dynamo has been imported. If not, nothing is compiled; importing it takes seconds."""
    return "torch._dynamo" in sys.modules


def is_compiled(model: Any) -> bool:
    """Return whether torch.compile has wrapped a function, a module or any of its descendants."""
    parts = model.modules() if isinstance(model, nn.Module) else [model]
    marks = ("_torchdynamo_orig_callable", "_compiled_call_impl", "_orig_mod")
    return any(getattr(part, mark, None) is not None for part in parts for mark in marks)
