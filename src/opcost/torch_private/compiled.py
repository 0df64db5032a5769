"""Recognising what torch.compile has wrapped."""

from typing import Any

from torch import nn


def is_compiled(model: Any) -> bool:
    """Whether a function, a module or any of its children runs compiled."""
    parts = model.modules() if isinstance(model, nn.Module) else [model]
    marks = ("_torchdynamo_orig_callable", "_compiled_call_impl", "_orig_mod")
    return any(getattr(part, mark, None) is not None for part in parts for mark in marks)
