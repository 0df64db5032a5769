"""Describing the model and inputs that were counted, for the head of a report."""

from __future__ import annotations

import platform
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opcost.lowering.values import dtype_name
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
    typical = _typical(chain(() if module is None else module.parameters(), inputs))
    return Setup(
        model="" if model is None else name_of(model),
        mode=_mode_of(module),
        inputs=tuple(f"{info.label}:{dtype_name(info.dtype)}" for info in inputs),
        dtype="" if typical is None else dtype_name(typical.dtype),
        device="" if typical is None else str(typical.device),
        versions={
            "opcost": __version__,
            "torch": str(torch.__version__),
            "python": platform.python_version(),
        },
    )


def name_of(model: object) -> str:
    """Return a function's name, or that of any other model's class."""
    return getattr(model, "__name__", type(model).__name__)


def _mode_of(module: nn.Module | None) -> str:
    """Return "train" or "eval", or "" for a function or a frozen or exported module, which has no mode."""
    if (
        module is None
        or not hasattr(module, "training")
        or isinstance(module, torch.export.UnflattenedModule)
    ):
        return ""
    return "train" if module.training else "eval"


def _typical(tensors: Iterable[Tensor | InputInfo]) -> Tensor | InputInfo | None:
    """Return the first floating-point tensor, or else the first of any dtype."""
    first = None
    for tensor in tensors:
        if tensor.dtype.is_floating_point:
            return tensor
        if first is None:
            first = tensor
    return first


def shape_text(tensor: Tensor) -> str:
    """Format a tensor's shape, as in "1x3x224x224"."""
    return "nested" if tensor.is_nested else "x".join(map(str, tensor.shape)) or "scalar"


def _describe(prefix: str, tensor: Tensor) -> InputInfo:
    return InputInfo(prefix + shape_text(tensor), tensor.dtype, tensor.device)
