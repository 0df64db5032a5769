"""Describing the model and inputs that were counted, for the head of a report."""

from __future__ import annotations

import platform
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opcost.reports.report import Setup
from opcost.runtime.tensors import named_tensors
from opcost.version import __version__


class InputInfo(NamedTuple):
    """A description of an input tensor, which doesn't keep the tensor alive."""

    label: str  # Such as "1x3x224x224" or "input_ids=1x128".
    dtype: torch.dtype
    device: torch.device


def describe_inputs(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[InputInfo]:
    """Describe each tensor among a call's arguments. Keyword arguments are labelled with their names."""
    positional = [_describe("", tensor) for _, tensor in named_tensors(args)]
    return positional + [_describe(f"{name}=", tensor) for name, tensor in named_tensors(kwargs)]


def describe_setup(model: object, inputs: Sequence[InputInfo]) -> Setup:
    """Describe a run for its report.

    The dtype and device are those of the first floating-point parameter, or else of the inputs.
    """
    module = model if isinstance(model, nn.Module) else None
    typical: Tensor | InputInfo | None = None
    tensors: Iterable[Tensor | InputInfo] = chain(() if module is None else module.parameters(), inputs)
    for tensor in tensors:
        if typical is None or tensor.dtype.is_floating_point:
            typical = tensor
        if tensor.dtype.is_floating_point:
            break
    mode = "train" if getattr(module, "training", False) else "eval"
    has_mode = hasattr(module, "training") and not isinstance(module, torch.export.UnflattenedModule)
    return Setup(
        model="" if model is None else getattr(model, "__name__", type(model).__name__),
        mode=mode if has_mode else "",
        inputs=tuple(f"{info.label}:{_name(info.dtype)}" for info in inputs),
        dtype="" if typical is None else _name(typical.dtype),
        device="" if typical is None else str(typical.device),
        versions={
            "opcost": __version__,
            "torch": str(torch.__version__),
            "python": platform.python_version(),
        },
    )


def shape_text(tensor: Tensor) -> str:
    """Format a tensor's shape, as in "1x3x224x224"."""
    return "nested" if tensor.is_nested else "x".join(map(str, tensor.shape)) or "scalar"


def _describe(prefix: str, tensor: Tensor) -> InputInfo:
    return InputInfo(prefix + shape_text(tensor), tensor.dtype, tensor.device)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
