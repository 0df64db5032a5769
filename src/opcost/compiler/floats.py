"""This module has the building blocks of approximations: polynomials, powers of two and range reduction."""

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
class FloatFormat:
    """A float format holds the constants of float32 or float64 that range reduction needs."""

    fraction_bits: int
    bias: int
    ln2_high: float
    """`ln2_high` is ln 2 with so few bits that its product with any exponent is exact."""
    ln2_low: float

    @property
    def rounder(self) -> float:
        """Return the addend that rounds a float to an integer, which ends up biased in the low bits."""
        return 1.5 * 2.0**self.fraction_bits + self.bias

    @property
    def exp_floor(self) -> float:
        """Return the x at which the exponent field of exp(x) reaches zero, making the result exactly 0."""
        return -self.bias * LN2


FORMATS = {
    "f32": FloatFormat(23, 127, 22713 / 2**15, LN2 - 22713 / 2**15),
    "f64": FloatFormat(52, 1023, 2977044471 / 2**32, 1.9082149292705877e-10),
}


def split(value: float, compute_dtype: str) -> tuple[float, float]:
    """Split a Python number into the nearest value of this compute dtype, and the remainder."""
    high = struct.unpack("f", struct.pack("f", value))[0] if compute_dtype == "f32" else value
    return high, value - high


def horner(x: Node, coefficients: Sequence[float]) -> Node:
    """Evaluate the polynomial with these coefficients, the constant first, by Horner's rule."""
    value = const(coefficients[-1], x.compute_dtype)
    for coefficient in reversed(coefficients[:-1]):
        value = fma(value, x, coefficient)
    return value


def polynomial(x: Node, fit: Coefficients) -> Node:
    """Evaluate a fit from coefficients.py, with the coefficients for x's compute dtype."""
    return horner(x, fit[x.compute_dtype])


def with_sign(magnitude: Node, source: Node) -> Node:
    """Give a non-negative `magnitude` the sign of `source`, as `copysign` does."""
    return bitcast(bitcast(magnitude) | (bitcast(source) & bitcast(const(-0.0, source.compute_dtype))))


def nearest_integer(a: Node, b: NodeLike) -> tuple[Node, Node]:
    """Return n = round(a * b), and 2^n. The power is 0 at n = -bias and infinite at n = bias + 1."""
    fmt = FORMATS[a.compute_dtype]
    rounded = fma(a, b, fmt.rounder)
    return rounded - fmt.rounder, bitcast(bitcast(rounded) << fmt.fraction_bits)


def power_of_two(n: Node) -> Node:
    """Return 2^n for a whole number n, by writing it into the exponent field."""
    fmt = FORMATS[n.compute_dtype]
    return bitcast(bitcast(n + fmt.rounder) << fmt.fraction_bits)


def split_normal_exponent(x: Node) -> tuple[Node, Node]:
    """Return n and f such that a normal x > 0 is 2^n (1 + f), with 1 + f between sqrt(1/2) and sqrt(2)."""
    fmt = FORMATS[x.compute_dtype]
    steps = (bitcast(x) - bitcast(const(math.sqrt(0.5), x.compute_dtype))) >> fmt.fraction_bits
    n = bitcast(steps + bitcast(const(fmt.rounder, x.compute_dtype))) - fmt.rounder
    return n, bitcast(bitcast(x) - (steps << fmt.fraction_bits)) - 1


def split_exponent(x: Node) -> tuple[Node, Node]:
    """Do as `split_normal_exponent` for any x > 0. A subnormal one is first multiplied by 2^60."""
    subnormal = x < 2.0 ** (1 - FORMATS[x.compute_dtype].bias)
    n, f = split_normal_exponent(x * where(subnormal, const(2.0**60, x.compute_dtype), 1))
    return n + where(subnormal, const(-60, x.compute_dtype), 0), f


def reduce_exp(x: Node) -> tuple[Node, Node, Node]:
    """Reduce the argument of exp: return n, 2^n and r such that x = n ln 2 + r and |r| <= ln 2 / 2."""
    fmt = FORMATS[x.compute_dtype]
    n, scale = nearest_integer(x, LOG2E)
    return n, scale, fma(n, -fmt.ln2_low, fma(n, -fmt.ln2_high, x))


def exp_near_zero(r: Node) -> Node:
    """Return exp(r) for an r from `reduce_exp`, to under 1 ULP."""
    return horner(r, (1.0, 1.0, *EXP[r.compute_dtype]))


def short_exp_near_zero(r: Node) -> Node:
    """Return exp(r) for an r from `reduce_exp`, to about 2 ULP, with one step fewer than `exp_near_zero`."""
    return horner(r, (1.0, *EXP_SHORT[r.compute_dtype]))


def exp_nonpositive(x: Node) -> Node:
    """Return exp(x) for x <= 0. Subnormal results, which stall some CPUs, are flushed to 0."""
    _, scale, r = reduce_exp(at_least(x, FORMATS[x.compute_dtype].exp_floor))
    return short_exp_near_zero(r) * scale


def split_power_of_two(n: Node) -> tuple[Node, Node]:
    """Return 2^n as two normal factors, for any n down to `lowest_split_exponent`.

    The second factor differs from 1 only once the first is negligible beside 1.
    """
    near = at_least(n, -(FORMATS[n.compute_dtype].bias // 2))
    return power_of_two(near), power_of_two(n - near)


def lowest_split_exponent(compute_dtype: str) -> int:
    """Return the n at which the second factor of `split_power_of_two` is 0."""
    return -(FORMATS[compute_dtype].bias + FORMATS[compute_dtype].bias // 2)


def finite_or_zero(x: Node) -> Node:
    """Replace infinities and NaN by 0."""
    return where(abs(x) < math.inf, x, 0)
