"""The pieces that approximations are made of: polynomials, powers of two and range reduction."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from opcost.compiler.coefficients import EXP, EXP_SHORT, Coefficients
from opcost.compiler.graph import Node, NodeLike, at_least, bitcast, const, fma, where

LN2 = math.log(2)
LOG2E = 1 / LN2


@dataclass(frozen=True)
class Format:
    """A binary floating-point format."""

    fraction_bits: int
    bias: int
    ln2_high: float
    """ln 2 with so few bits that its product with any exponent is exact."""
    ln2_low: float

    @property
    def rounder(self) -> float:
        """Adding this rounds to an integer, and leaves that integer, biased, in the lowest bits."""
        return 1.5 * 2.0**self.fraction_bits + self.bias

    @property
    def exp_floor(self) -> float:
        """Here the exponent field of exp reaches zero, so that the result is exactly 0."""
        return -self.bias * LN2


FORMATS = {
    "f32": Format(23, 127, 22713 / 2**15, LN2 - 22713 / 2**15),
    "f64": Format(52, 1023, 2977044471 / 2**32, 1.9082149292705877e-10),
}


def split(value: float, compute_dtype: str) -> tuple[float, float]:
    """The nearest number of this kind, and what that leaves out."""
    high = struct.unpack("f", struct.pack("f", value))[0] if compute_dtype == "f32" else value
    return high, value - high


def horner(x: Node, coefficients: Sequence[float]) -> Node:
    """The polynomial with these coefficients, the constant first."""
    value = const(coefficients[-1], x.compute_dtype)
    for coefficient in reversed(coefficients[:-1]):
        value = fma(value, x, coefficient)
    return value


def polynomial(x: Node, fit: Coefficients) -> Node:
    return horner(x, fit[x.compute_dtype])


def with_sign(magnitude: Node, source: Node) -> Node:
    """A value that isn't negative, given the sign of another."""
    return bitcast(bitcast(magnitude) | (bitcast(source) & bitcast(const(-0.0, source.compute_dtype))))


def nearest_integer(a: Node, b: NodeLike) -> tuple[Node, Node]:
    """n = round(a * b), and 2^n. The power is 0 at n = -bias and infinite at n = bias + 1."""
    layout = FORMATS[a.compute_dtype]
    rounded = fma(a, b, layout.rounder)
    return rounded - layout.rounder, bitcast(bitcast(rounded) << layout.fraction_bits)


def power_of_two(n: Node) -> Node:
    layout = FORMATS[n.compute_dtype]
    return bitcast(bitcast(n + layout.rounder) << layout.fraction_bits)


def reduce_exp(x: Node) -> tuple[Node, Node, Node]:
    """n, 2^n and r, such that x = n ln 2 + r and |r| <= ln 2 / 2."""
    layout = FORMATS[x.compute_dtype]
    n, scale = nearest_integer(x, LOG2E)
    return n, scale, fma(n, -layout.ln2_low, fma(n, -layout.ln2_high, x))


def exp_near_zero(r: Node) -> Node:
    """exp(r) for a reduced r, to under 1 ULP."""
    return horner(r, (1.0, 1.0, *EXP[r.compute_dtype]))


def short_exp_near_zero(r: Node) -> Node:
    """exp(r) for a reduced r, to about 2 ULP with one step fewer."""
    return horner(r, (1.0, *EXP_SHORT[r.compute_dtype]))


def decay(x: Node) -> Node:
    """exp(x) for x <= 0. It flushes to 0 where subnormal results, which stall some CPUs, begin."""
    _, scale, r = reduce_exp(at_least(x, FORMATS[x.compute_dtype].exp_floor))
    return short_exp_near_zero(r) * scale


def deep_scale(n: Node) -> tuple[Node, Node]:
    """2^n as two factors, for n down to `deepest`: the first is already negligible beside 1."""
    near = at_least(n, -(FORMATS[n.compute_dtype].bias // 2))
    return power_of_two(near), power_of_two(n - near)


def deepest(compute_dtype: str) -> int:
    """The n at which the second factor of `deep_scale` is 0."""
    return -(FORMATS[compute_dtype].bias + FORMATS[compute_dtype].bias // 2)


def finite_or_zero(x: Node) -> Node:
    return where(abs(x) < math.inf, x, 0)
