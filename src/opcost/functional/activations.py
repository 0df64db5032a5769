"""Activations. Each is defined in plain torch, which also serves tensors that no kernel takes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from opcost.functional.out import into
from opcost.fusion.ready_made import ready_made

_sigmoid = ready_made("sigmoid", torch.sigmoid)
_tanh = ready_made("tanh", torch.tanh)
_logsigmoid: Callable[..., Tensor] = ready_made("logsigmoid", F.logsigmoid)
_silu: Callable[..., Tensor] = ready_made("silu", F.silu)
_mish: Callable[..., Tensor] = ready_made("mish", F.mish)
_softplus: Callable[..., Tensor] = ready_made("softplus", F.softplus)
_gelu: Callable[..., Tensor] = ready_made("gelu", lambda x, approximate: F.gelu(x, approximate=approximate))
_swish: Callable[..., Tensor] = ready_made("swish", lambda x, beta: x * torch.sigmoid(beta * x))
_swiglu: Callable[..., Tensor] = ready_made("swiglu", lambda gate, value: F.silu(gate) * value)
_geglu: Callable[..., Tensor] = ready_made(
    "geglu", lambda gate, value, approximate: F.gelu(gate, approximate=approximate) * value
)


def sigmoid(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """1 / (1 + exp(-x))."""
    result = _sigmoid((input,))
    return result if out is None else into(out, result, partial(torch.sigmoid, input))


def tanh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The hyperbolic tangent."""
    result = _tanh((input,))
    return result if out is None else into(out, result, partial(torch.tanh, input))


def logsigmoid(input: Tensor) -> Tensor:
    """log(sigmoid(x))."""
    return _logsigmoid((input,))


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """x sigmoid(x)."""
    return _silu((input,), (inplace,))


def swish(input: Tensor, beta: Tensor | float = 1.0) -> Tensor:
    """x sigmoid(beta x). A tensor `beta` broadcasts, and can be learnt."""
    return _swish((input, beta)) if isinstance(beta, Tensor) else _swish((input,), (beta,))


def quick_gelu(input: Tensor) -> Tensor:
    """x sigmoid(1.702 x)."""
    return _swish((input,), (1.702,))


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """x Phi(x), or with `approximate="tanh"` the tanh form of it."""
    return _gelu((input,), (approximate,))


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """x tanh(softplus(x))."""
    return _mish((input,), (inplace,))


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta x)) / beta, and x itself where beta x > threshold."""
    return _softplus((input,), (beta, threshold))


def swiglu(gate: Tensor, value: Tensor) -> Tensor:
    """silu(gate) value. The two may be halves of one tensor, as from `chunk`."""
    return _swiglu((gate, value))


def geglu(gate: Tensor, value: Tensor, approximate: str = "none") -> Tensor:
    """gelu(gate) value."""
    return _geglu((gate, value), (approximate,))
