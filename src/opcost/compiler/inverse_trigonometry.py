"""This module builds the inverse trigonometric functions in float64, so a float32 result is within 1 ULP."""

from __future__ import annotations

import math

from opcost.compiler.elementary import rsqrt
from opcost.compiler.floats import horner, with_sign
from opcost.compiler.function import function
from opcost.compiler.graph import ComputeDtype, Node, cast, const, equal, sqrt, unequal, where

_TAN_EIGHTH = math.tan(math.pi / 8)
_TERMS = {"f32": 10, "f64": 21}  # This many Taylor terms suffice for a ratio of at most tan(pi / 8).


def _angle(y: Node, x: Node, compute_dtype: ComputeDtype) -> Node:
    """Return atan2(y, x) of float64 values, with as many digits as `compute_dtype` needs."""
    steep = abs(y) > abs(x)
    low, high = where(steep, abs(x), abs(y)), where(steep, abs(y), abs(x))
    # Two zeros have the ratio 0, and two infinities 1.
    ratio = where(equal(low, high), cast(low > 0, "f64"), low / high)
    # atan(r) = pi / 4 + atan((r - 1) / (r + 1))
    far = ratio > _TAN_EIGHTH
    t = where(far, (ratio - 1) / (ratio + 1), ratio)
    series = t * horner(t * t, [(-1) ** k / (2 * k + 1) for k in range(_TERMS[compute_dtype])])
    angle = where(far, series + math.pi / 4, series)
    angle = where(steep, math.pi / 2 - angle, angle)
    angle = where(with_sign(const(1, "f64"), x) < 0, math.pi - angle, angle)
    return cast(where(unequal(angle, angle), angle, with_sign(angle, y)), compute_dtype)


def _over_squares(top: Node, y: Node, x: Node) -> Node:
    """Return top / (x^2 + y^2), the form of atan2's derivatives. As in torch, it is 0 at the origin."""
    compute_dtype = top.compute_dtype
    top, y, x = cast(top, "f64"), cast(y, "f64"), cast(x, "f64")
    origin = equal(x, 0) & equal(y, 0)
    return cast(top / where(origin, 1, x * x + y * y), compute_dtype)


@function(lambda y, x: _over_squares(x, y, x), lambda y, x: _over_squares(-y, y, x))
def atan2(y: Node, x: Node) -> Node:
    return _angle(cast(y, "f64"), cast(x, "f64"), y.compute_dtype)


@function(lambda x: 1 / (1 + x * x))
def atan(x: Node) -> Node:
    return _angle(cast(x, "f64"), const(1, "f64"), x.compute_dtype)


def _other_side(x: Node) -> Node:
    """Return sqrt(1 - x^2) in float64, in a form that doesn't cancel."""
    return sqrt((1 - cast(x, "f64")) * (1 + cast(x, "f64")))


@function(lambda x: rsqrt((1 - x) * (1 + x)))
def asin(x: Node) -> Node:
    return _angle(cast(x, "f64"), _other_side(x), x.compute_dtype)


@function(lambda x: -rsqrt((1 - x) * (1 + x)))
def acos(x: Node) -> Node:
    return _angle(_other_side(x), cast(x, "f64"), x.compute_dtype)
