"""This module builds the rarer functions from the elementary ones.

The hyperbolic functions, erfc and logit work in float64, so that a float32 result is within 1 ULP.
"""

from __future__ import annotations

import math

from opcost.compiler.coefficients import MILLS_BOTTOM, MILLS_TOP
from opcost.compiler.elementary import exp, expm1, log, log1p, zero_derivative
from opcost.compiler.extended import exact_product
from opcost.compiler.floats import horner, with_sign
from opcost.compiler.function import function
from opcost.compiler.graph import Node, at_least, at_most, cast, equal, floor, fma, unequal, where

_ERFC_END = 27.3  # Above this, erfc is 0 in float64.
# fmod's long division takes _STEPS steps of _STEP_BITS bits each.
_STEP_BITS = {"f32": 28, "f64": 48}
_STEPS = {"f32": 10, "f64": 2}


def _cosh(x: Node) -> Node:
    return cosh(x)


def _half_exp(a: Node) -> Node:
    """Return exp(a) / 2 in a form that is still finite just after exp(a) overflows."""
    root = exp(a * 0.5)
    return root * 0.5 * root


@function(_cosh)
def sinh(x: Node) -> Node:
    """Return sinh(x) from expm1(|x|), which doesn't cancel near zero."""
    a = abs(cast(x, "f64"))
    e = expm1(at_most(a, 700))
    value = (e + e / (e + 1)) * 0.5
    if x.compute_dtype == "f64":
        value = where(a > 700, _half_exp(a), value)
    return with_sign(cast(value, x.compute_dtype), x)


@function(lambda x: sinh(x))
def cosh(x: Node) -> Node:
    half = _half_exp(abs(cast(x, "f64")))
    return cast(half + 0.25 / half, x.compute_dtype)


def _erfc_derivative(x: Node) -> Node:
    wide = cast(x, "f64")
    return cast(exp(-(wide * wide)) * (-2 / math.sqrt(math.pi)), x.compute_dtype)


@function(_erfc_derivative)
def erfc(x: Node) -> Node:
    """Return erfc(x) = 2 Phi(-sqrt(2) x), by the rational fit of Mills's ratio that GELU uses."""
    size = at_most(abs(cast(x, "f64")), _ERFC_END)
    a = size * math.sqrt(2)
    ratio = horner(a, (0.5, *MILLS_TOP["f64"])) / horner(a, (1.0, *MILLS_BOTTOM["f64"]))
    tail = exp(-(size * size)) * (ratio * 2)
    return cast(where(x < 0, 2 - tail, tail), x.compute_dtype)


@function(lambda x: where((x < 0) | (x > 1), math.nan, 1 / (x * (1 - x))))
def logit(x: Node) -> Node:
    """Return log(x / (1 - x)) as +-log1p(|2 x - 1| / min(x, 1 - x)), which doesn't cancel around 1/2."""
    wide = cast(x, "f64")
    least = where(wide < 0.5, wide, 1 - wide)
    size = where(least < 1e-300, -log(least), log1p(abs(wide * 2 - 1) / least))
    return cast(where(wide < 0.5, -size, size), x.compute_dtype)


def truncated(x: Node) -> Node:
    """Round x towards zero."""
    return where(x < 0, -floor(-x), floor(x))


@function(lambda x, y: x * 0 + 1, lambda x, y: -truncated(x / y), textbook=lambda x, y: x / y)
def fmod(x: Node, y: Node) -> Node:
    """Return the exact remainder of x / y with x's sign, by long division in float64, many bits at a step.

    The steps span all of float32's range. A float64 must hold a whole number that fits in 64 bits.
    """
    rest, unit, bits = abs(cast(x, "f64")), abs(cast(y, "f64")), _STEP_BITS[x.compute_dtype]
    for step in reversed(range(_STEPS[x.compute_dtype])):
        multiple = unit * 2.0 ** (bits * step)
        # The quotient may be one too large, which leaves a small negative remainder for the next step.
        digits = floor(rest / multiple)
        if x.compute_dtype == "f32":  # This product is exact.
            left = fma(-digits, multiple, rest)
        else:
            high, low = exact_product(digits, multiple)
            left = (rest - high) - low
        rest = where(abs(rest) < multiple, rest, left)
    rest = where(rest < 0, rest + unit, rest)
    return where(equal(y, y), with_sign(abs(cast(rest, x.compute_dtype)), x), y)


def remainder(x: Node, y: Node) -> Node:
    """Return Python's `x % y`, which has the divisor's sign."""
    rest = fmod(x, y)
    return where(unequal(rest, 0) & ((rest < 0) ^ (y < 0)), rest + y, rest)


@function(zero_derivative, zero_derivative, textbook=lambda x, y: x / y)
def floor_divide(x: Node, y: Node) -> Node:
    """Return Python's `x // y`, from the exact remainder. The floor of a rounded x / y could be too large."""
    rest = fmod(x, y)
    whole = (x - rest) / y - cast(unequal(rest, 0) & ((rest < 0) ^ (y < 0)), x.compute_dtype)
    rounded = floor(whole) + cast(whole - floor(whole) > 0.5, x.compute_dtype)
    return where(equal(y, 0), x / y, where(equal(whole, 0), with_sign(abs(whole), x / y), rounded))


@function(
    lambda x, y: where(equal(x, 0) & (y <= 0), 0, log(y)),
    lambda x, y: x / y,
    textbook=lambda x, y: x * log(y),
)
def xlogy(x: Node, y: Node) -> Node:
    """Return x log(y), but 0 where x is 0 and y isn't NaN."""
    return where(equal(x, 0) & equal(y, y), 0, x * log(y))


def _logs(p: Node) -> tuple[Node, Node]:
    """Return log(p) and log(1 - p), each clamped at -100 as in torch."""
    return at_least(log(p), -100), at_least(log1p(-p), -100)


def _entropy(p: Node, target: Node) -> Node:
    return (target - 1) * _logs(p)[1] - target * _logs(p)[0]


@function(
    lambda p, target: (p - target) / at_least((1 - p) * p, 1e-12),
    lambda p, target: -logit(p),
    textbook=_entropy,
)
def binary_entropy(p: Node, target: Node) -> Node:
    """Return the binary cross entropy of a probability p, with torch's finite gradient at 0 and 1."""
    return _entropy(p, target)
