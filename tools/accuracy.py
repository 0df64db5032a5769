"""This module has the activations' exact formulas, and measures errors against them for sweeps and tests.

Each reference returns the value and the derivative in a form that doesn't cancel. A reference is written over
a namespace `m`, so that it runs on float64 tensors and in mpmath alike.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import functional as F

from opcost import functional as ours

FLUSH = 1e-36
"""A true value that is smaller than this may be flushed to 0."""
GRADIENT_BOUND = 2e-6
CROSSING_ALLOWANCE = 2e-7


def logistic(m, z):
    return 1 / (1 + m.exp(-z))


def sigmoid(m, x):
    s = logistic(m, x)
    return s, s * logistic(m, -x)


def gated(m, x, z, growth):
    """Return x sigmoid(z) and its derivative by x, where `growth` is x dz/dx."""
    s, derivative = sigmoid(m, z)
    return x * s, s + growth * derivative


def swish(m, x, beta):
    return gated(m, x, beta * x, beta * x)


def gelu(m, x):
    phi = m.erfc(x / -math.sqrt(2)) / 2
    return x * phi, phi + x * m.exp(x * x / -2) / math.sqrt(2 * math.pi)


def gelu_tanh(m, x):
    linear, cube = math.sqrt(8 / math.pi) * x, 0.044715 * x * x
    return gated(m, x, linear * (1 + cube), linear * (1 + 3 * cube))


def tanh(m, x):
    return m.tanh(x), 4 * sigmoid(m, 2 * x)[1]


def softplus(m, x, beta=1):
    z = beta * x
    return ((z + abs(z)) / 2 + m.log1p(m.exp(-abs(z)))) / beta, logistic(m, z)


def logsigmoid(m, x):
    value, derivative = softplus(m, -x)
    return -value, derivative


def mish(m, x):
    soft, gate = softplus(m, x)
    t, derivative = tanh(m, soft)
    return x * t, t + x * derivative * gate


@dataclass(frozen=True)
class Activation:
    """An activation pairs our function with torch's and with the reference, and has its bound in ULP."""

    ours: Callable
    torchs: Callable
    reference: Callable
    limits: tuple = (0, 0, math.inf, 1)
    """`limits` has the value and the derivative at -inf, and then those at inf."""
    ulps: int = 4


def _with(options, *functions):
    return [partial(function, **options) for function in functions]


ACTIVATIONS = {
    "sigmoid": Activation(ours.sigmoid, torch.sigmoid, sigmoid, (0, 0, 1, 0)),
    "tanh": Activation(ours.tanh, torch.tanh, tanh, (-1, 0, 1, 0)),
    "silu": Activation(ours.silu, F.silu, partial(swish, beta=1)),
    "quick_gelu": Activation(
        ours.quick_gelu, lambda x: x * torch.sigmoid(1.702 * x), partial(swish, beta=1.702)
    ),
    "gelu": Activation(ours.gelu, F.gelu, gelu, ulps=8),
    "gelu_tanh": Activation(*_with({"approximate": "tanh"}, ours.gelu, F.gelu), gelu_tanh, ulps=8),
    "mish": Activation(ours.mish, F.mish, mish),
    "logsigmoid": Activation(ours.logsigmoid, F.logsigmoid, logsigmoid, (-math.inf, 1, 0, 0)),
    # Beyond this threshold, x is softplus(x) in float64 too.
    "softplus": Activation(*_with({"threshold": 40}, ours.softplus, F.softplus), softplus),
    "softplus_beta_3": Activation(
        *_with({"beta": 3, "threshold": 40}, ours.softplus, F.softplus), partial(softplus, beta=3)
    ),
}


SPECIAL = {
    name: getattr(torch, name) for name in ("atan", "asin", "acos", "tan", "sinh", "cosh", "erfc", "logit")
}
"""Kernels compute these functions in float64. For a float32 input, torch's float64 result is the truth."""
SPECIAL_ULPS = 1


def value_and_slope(function, x):
    """Return an elementwise function's value at x, and its derivative there by autograd."""
    x = x.detach().requires_grad_()
    y = function(x)
    return y.detach(), torch.autograd.grad(y, x, torch.ones_like(y))[0]


def ulp(true, dtype):
    """Return the spacing of a dtype's numbers at each of the float64 values in `true`."""
    info = torch.finfo(dtype)
    binade = (true.view(torch.int64) & 0x7FF0000000000000).view(torch.float64)
    return binade.clamp(min=info.smallest_normal) * info.eps


def distance(found, true):
    """Return |found - true|, less one rounding if `found` is 16-bit, and 0 where a tiny value is flushed."""
    gap = (found.double() - true).abs()
    if found.dtype.itemsize == 2:
        gap = torch.where(found == true.to(found.dtype), 0, (gap - ulp(true, found.dtype) / 2).clamp(min=0))
    return torch.where((true.abs() < FLUSH) & (found.abs() < FLUSH), 0, gap).nan_to_num(
        nan=math.inf, posinf=math.inf
    )


def value_error(found, true):
    """Return the error of each value in float32 ULP."""
    return distance(found, true) / ulp(true, torch.float32)


def derivative_error(x, found, true):
    """Return each derivative's relative error.

    An absolute allowance is subtracted first on -2 < x < 0, where some derivatives cross zero.
    """
    allowance = ((x > -2) & (x < 0)) * CROSSING_ALLOWANCE
    return (distance(found, true) - allowance).clamp(min=0) / true.abs().clamp(min=FLUSH)


def errors(function, x, truth):
    """Return the errors of the value and of the derivative at each finite x, given a reference's pair."""
    value, derivative = value_and_slope(function, x)
    return value_error(value, truth[0]), derivative_error(x, derivative, truth[1])
