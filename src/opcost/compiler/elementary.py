"""The special functions, each to about 1 ULP over its whole domain, subnormals included."""

from __future__ import annotations

import math

from opcost.compiler.coefficients import ERF, ERF_TAIL, EXP, LOG, TANH
from opcost.compiler.floats import (
    FORMATS,
    LN2,
    decay,
    exp_near_zero,
    nearest_integer,
    polynomial,
    power_of_two,
    reduce_exp,
    with_sign,
)
from opcost.compiler.function import function
from opcost.compiler.graph import (
    Node,
    at_least,
    at_most,
    bitcast,
    cast,
    const,
    equal,
    floor,
    fma,
    sqrt,
    unequal,
    where,
)

# Where the polynomials around zero end. tools/fit_polynomials.py fits to the same limits.
TANH_SPLIT = 0.875
ERF_SPLIT = 0.9375
ERF_END = {"f32": 4.0, "f64": 6.0}


def sign(x: Node) -> Node:
    return cast(x > 0, x.compute_dtype) - cast(x < 0, x.compute_dtype)


def flat(x: Node, *_: Node) -> Node:
    """The derivative of a step function. As in torch, its argument's gradient is zero and not missing."""
    return const(0, x.compute_dtype)


@function(flat, textbook=sign)
def signum(x: Node) -> Node:
    return sign(x)


@function(flat, textbook=lambda x: floor(x + 0.5))
def nearest(x: Node) -> Node:
    """The nearest integer; a tie goes to the even one."""
    big = 2.0 ** FORMATS[x.compute_dtype].fraction_bits
    return with_sign(where(abs(x) < big, (abs(x) + big) - big, abs(x)), x)


def _share(a: Node, b: Node) -> Node:
    """As in torch, the two sides of a tie share the gradient."""
    return where(equal(a, b), 0.5, cast(~(a < b), a.compute_dtype))


@function(_share, lambda a, b: _share(b, a), textbook=at_least)
def maximum(a: Node, b: Node) -> Node:
    return where((a > b) | unequal(a, a), a, b)


@function(lambda x: rsqrt(x) * rsqrt(x) * rsqrt(x) * -0.5)
def rsqrt(x: Node) -> Node:
    return 1 / sqrt(x)


@function(lambda x: exp(x))
def exp(x: Node) -> Node:
    # 2^n is applied in two halves, as it is out of range before the result is.
    layout = FORMATS[x.compute_dtype]
    limit = (layout.bias + layout.fraction_bits + 2) * LN2
    n, _, r = reduce_exp(at_most(at_least(x, -limit), limit))
    half, scale = nearest_integer(n, 0.5)
    return exp_near_zero(r) * scale * power_of_two(n - half)


@function(lambda x: exp(x))
def expm1(x: Node) -> Node:
    # 2^n (1 + q) - 1 = 2 (s q + (s - 1/2)) with s = 2^(n-1), which is finite while the result is.
    layout = FORMATS[x.compute_dtype]
    n, _, r = reduce_exp(at_most(at_least(x, -40), (layout.bias + 1.25) * LN2))
    q = fma(r * r, polynomial(r, EXP), r)
    s = power_of_two(n - 1)
    return where(equal(n, 0), with_sign(abs(q), x), fma(s, q, s - 0.5) * 2)


def _log(x: Node, exponent_shift: Node | float, correction: Node | float) -> Node:
    """log(x 2^shift) + correction, for a normal x > 0, from x = 2^n (1 + f) with 1 + f around 1."""
    layout = FORMATS[x.compute_dtype]
    steps = (bitcast(x) - bitcast(const(math.sqrt(0.5), x.compute_dtype))) >> layout.fraction_bits
    f = bitcast(bitcast(x) - (steps << layout.fraction_bits)) - 1
    n = bitcast(steps + bitcast(const(layout.rounder, x.compute_dtype))) - layout.rounder + exponent_shift
    small = fma(f * f, fma(f, polynomial(f, LOG), -0.5), n * layout.ln2_low + correction)
    return fma(n, layout.ln2_high, f + small)


def _log_limits(x: Node, value: Node) -> Node:
    beyond = where(equal(x, 0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), value, beyond)


@function(lambda x: 1 / x)
def log(x: Node) -> Node:
    subnormal = x < 2.0 ** (1 - FORMATS[x.compute_dtype].bias)
    scaled = x * where(subnormal, const(2.0**60, x.compute_dtype), 1)
    return _log_limits(x, _log(scaled, where(subnormal, const(-60, x.compute_dtype), 0), 0))


@function(lambda x: 1 / (1 + x))
def log1p(x: Node) -> Node:
    # log(u + d) = log(u) + d / u, where d is what rounding u = 1 + x lost.
    u = 1 + x
    return where(equal(u, 1), x, _log_limits(u, _log(u, 0, (x - (u - 1)) / u)))


@function(lambda x, y: where(equal(y, 0), 0, y * pow(x, y - 1)), lambda x, y: _pow_by_exponent(x, y))
def pow(x: Node, y: Node) -> Node:
    # exp magnifies the error of y log x by up to 100, so that product is always in float64.
    magnitude = cast(exp(cast(y, "f64") * log(cast(abs(x), "f64"))), x.compute_dtype)
    magnitude = where(equal(y, 0) | equal(x, 1) | (equal(x, -1) & equal(abs(y), math.inf)), 1, magnitude)
    whole = equal(floor(y), y)
    odd = whole & unequal(floor(y * 0.5), y * 0.5)
    complex_valued = (x < 0) & (x > -math.inf) & ~whole
    return where(complex_valued, math.nan, where(odd, with_sign(magnitude, x), magnitude))


def _pow_by_exponent(x: Node, y: Node) -> Node:
    return where(equal(x, 0) & (y >= 0), 0, pow(x, y) * log(x))


@function(lambda x: tanh_slope(x))
def tanh(x: Node) -> Node:
    a = abs(x)
    # Bounding the square from below keeps the powers of a tiny x from being subnormal.
    near = at_most(a, TANH_SPLIT)
    square = at_least(near, 1e-9) * at_least(near, 1e-9)
    _, scale, r = reduce_exp(at_most(a, 20) * 2)
    far = 1 - 2 / fma(exp_near_zero(r), scale, 1)
    return with_sign(where(a < TANH_SPLIT, fma(square * polynomial(square, TANH), near, near), far), x)


@function(lambda x: tanh_slope(x) * tanh(x) * -2, textbook=lambda x: 1 - tanh(x) * tanh(x))
def tanh_slope(x: Node) -> Node:
    e = decay(abs(x) * -2)
    return e * 4 / ((1 + e) * (1 + e))


@function(lambda x: exp(-(x * x)) * (2 / math.sqrt(math.pi)))
def erf(x: Node) -> Node:
    a = at_most(abs(x), ERF_END[x.compute_dtype])
    near = fma(polynomial(a * a, ERF), a, a)
    far = 1 - decay(fma(polynomial(a - ERF_SPLIT, ERF_TAIL), a, -a))
    return with_sign(where(a < ERF_SPLIT, near, far), x)
