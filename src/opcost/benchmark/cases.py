"""The table of kernels to benchmark, each with torch's equivalent and the kinds of its operands."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from opcost import functional as ours
from opcost.fusion import fuse

Function = Callable[..., Any]
OperandShape = Literal["full", "width", "channels"]


@dataclass(frozen=True)
class KernelPair:
    """One of our kernels, and torch's way of computing the same."""

    ours: Function
    torchs: Function
    operands: tuple[OperandShape, ...] = ("full",)
    """Each operand's shape: the input's own, a vector for its last dimension, or one for its channels."""
    reduces: bool = False

    def make(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
        """Make random operands. A norm over channels takes a matrix as the channels of one sample."""
        if "channels" in self.operands and len(shape) < 3:
            shape = (1,) * (3 - len(shape)) + shape
        shapes = {"full": shape, "width": shape[-1:], "channels": shape[1:2]}
        generator = torch.Generator().manual_seed(0)
        return [torch.randn(shapes[kind], generator=generator).to(device, dtype) for kind in self.operands]


def _both(call: Function, *operands: OperandShape) -> KernelPair:
    """A pair whose function is spelt the same in `opcost.functional` and in torch's."""
    return KernelPair(partial(call, ours), partial(call, F), ("full", *operands))


def _statistic(name: str, dim: int | None) -> KernelPair:
    own = partial(getattr(ours, name), dim=dim, correction=0)
    torchs = partial(getattr(torch, name), dim=dim, correction=0)
    return KernelPair(own, torchs, reduces=True)


def _residual(norm: Function) -> Function:
    def call(x: Tensor, residual: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return norm(total, x.shape[-1:], *parameters), total

    return call


def users_norm(x: Tensor, weight: Tensor) -> Tensor:
    """A layer norm as people write it by hand."""
    var, mean = torch.var_mean(x, dim=-1, keepdim=True)
    return (x - mean) * torch.rsqrt(var + 1e-5) * weight


CASES = {
    "var_mean": _statistic("var_mean", -1),
    "var_mean_first": _statistic("var_mean", 0),
    "var_mean_all": _statistic("var_mean", None),
    "gelu_tanh": _both(lambda f, x: f.gelu(x, approximate="tanh")),
    "mish": KernelPair(ours.mish, F.mish),
    "sigmoid": KernelPair(ours.sigmoid, torch.sigmoid),
    "silu": KernelPair(ours.silu, F.silu),
    "swiglu": KernelPair(ours.swiglu, lambda a, b: F.silu(a) * b, ("full", "full")),
    "softplus": KernelPair(ours.softplus, F.softplus),
    "rms_norm": _both(lambda f, x, w: f.rms_norm(x, x.shape[-1:], w, 1e-5), "width"),
    "softmax": _both(lambda f, x: f.softmax(x, -1)),
    "softmax_first": _both(lambda f, x: f.softmax(x, 0)),
    "gelu": KernelPair(ours.gelu, F.gelu),
    "layer_norm": _both(lambda f, x, w, b: f.layer_norm(x, x.shape[-1:], w, b), "width", "width"),
    "group_norm": _both(
        lambda f, x, w, b: f.group_norm(x, math.gcd(int(x.shape[1]), 32), w, b), "channels", "channels"
    ),
    "users_norm": KernelPair(fuse(users_norm), users_norm, ("full", "width")),
    "tanh": KernelPair(ours.tanh, torch.tanh),
    "logsigmoid": KernelPair(ours.logsigmoid, F.logsigmoid),
    "quick_gelu": KernelPair(ours.quick_gelu, lambda x: x * torch.sigmoid(1.702 * x)),
    "swish": KernelPair(ours.swish, lambda x, beta: x * torch.sigmoid(beta * x), ("full", "width")),
    "geglu": KernelPair(ours.geglu, lambda a, b: F.gelu(a) * b, ("full", "full")),
    **{name: _statistic(name, -1) for name in ("var", "std", "std_mean")},
    "add_layer_norm": KernelPair(
        lambda x, r, w, b: ours.add_layer_norm(x, r, x.shape[-1:], w, b),
        _residual(F.layer_norm),
        ("full", "full", "width", "width"),
    ),
    "add_rms_norm": KernelPair(
        lambda x, r, w: ours.add_rms_norm(x, r, x.shape[-1:], w),
        _residual(F.rms_norm),
        ("full", "full", "width"),
    ),
    "instance_norm": _both(lambda f, x, w, b: f.instance_norm(x, weight=w, bias=b), "channels", "channels"),
    "log_softmax": _both(lambda f, x: f.log_softmax(x, -1)),
}
