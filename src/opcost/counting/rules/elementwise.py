"""Cost rules for arithmetic and special functions, counted over the shape of their result."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from opcost.costs import Cost
from opcost.counting.registry import formula
from opcost.counting.rules.common import Factor, count_given, differs, per_element, per_input, power, work
from opcost.runtime.tensors import is_sparse, size

per_element("mul", "one multiplication", work(1))
per_element("reciprocal", "one division", work(1))
per_element("deg2rad rad2deg ldexp", "one multiplication by a factor", work(1))
per_element("eq ne lt le gt ge isnan isinf isposinf isneginf signbit", "one comparison", work(1))
per_element("maximum minimum fmax fmin clamp_min clamp_max nextafter", "one comparison", work(1))
per_element("sign heaviside", "two comparisons", work(2))
per_element("nan_to_num", "comparisons with NaN and both infinities", work(3))
per_element("floor ceil trunc frexp", "one rounding", work(1))
per_element("frac", "x - trunc(x)", work(2))
per_element("floor_divide", "a division and a rounding", work(2))
per_element("remainder fmod", "a - b * round(a / b)", work(4))
per_element(
    "logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor bitwise_not "
    "bitwise_left_shift bitwise_right_shift __lshift__ __rshift__",
    "one logical operation",
    work(1),
)
per_element("lerp", "a + w * (b - a)", work(3))
per_element("hypot", "sqrt(a * a + b * b)", work(3, sqrt=1))
per_element("polar", "r * cos(t) and r * sin(t)", work(2, cos=1, sin=1))
per_element("sinc", "sin(pi x) / (pi x)", work(2, sin=1))
per_element("logaddexp", "max(a, b) + log1p(exp(-|a - b|))", work(3, exp=1, log1p=1))
per_element("logaddexp2", "max(a, b) + log2(1 + exp2(-|a - b|))", work(4, exp2=1, log2=1))
per_element("xlogy special_entr", "x * log(y)", work(1, log=1))
per_element("special_xlog1py", "x * log1p(y)", work(1, log1p=1))
per_element("lcm", "a * b / gcd(a, b)", work(2, gcd=1))
per_element("linalg_cross", "two products and a difference", work(3))
per_element("logit_backward", "g / (x * (1 - x))", work(3))
per_input("allclose", "|a - b| <= atol + rtol * |b|", work(4))
per_input("equal", "one comparison", work(1))

for _name in (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "gcd"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("erf", "erfc", "erfinv", "lgamma", "digamma", "polygamma", "igamma", "igammac"),
):
    per_element(_name, f"one {_name}", work(**{_name: 1}))
for _name in ("erfcx", "ndtri", "log_ndtr", "zeta", "airy_ai"):
    per_element(f"special_{_name}", f"one {_name}", work(**{_name: 1}))
per_element(
    "i0 special_i0e special_i1 special_i1e special_spherical_bessel_j0 "
    + " ".join(f"special_bessel_{kind}" for kind in ("j0", "j1", "y0", "y1"))
    + "".join(f" special_modified_bessel_{kind}" for kind in ("i0", "i1", "k0", "k1"))
    + "".join(f" special_scaled_modified_bessel_{kind}" for kind in ("k0", "k1")),
    "one Bessel function",
    work(bessel=1),
)
per_element(
    "special_hermite_polynomial_h special_hermite_polynomial_he special_laguerre_polynomial_l "
    "special_legendre_polynomial_p "
    + " ".join(
        f"special_{shift}chebyshev_polynomial_{kind}" for shift in ("", "shifted_") for kind in "tuvw"
    ),
    "one orthogonal polynomial",
    work(polynomial=1),
)


@formula("add sub rsub", "one addition for each element, and a multiplication if alpha scales a tensor")
def add(a: Any, b: Any, *, alpha: Factor = 1, out: Tensor) -> Cost:
    touched = size(b) if isinstance(b, Tensor) and is_sparse(b) and not is_sparse(out) else size(out)
    is_scaled = isinstance(b, Tensor) and differs(alpha, 1, -1)
    return work(2 * touched if is_scaled else touched)


@formula(
    "prims.add prims.mul prims.div",
    "one operation for each element; free on meta tensors, where forward-mode autograd only asks for a shape",
)
def primitive(*, out: Tensor) -> Cost:
    return Cost(bytes=0) if out.is_meta else work(size(out))


@formula("div", "one division for each element, and a rounding if asked for")
def div(*, rounding_mode: str | None = None, out: Tensor) -> Cost:
    return work(size(out) * (1 + count_given(rounding_mode)))


@formula("addcmul addcdiv", "a + value * b * c (or b / c): 2 for each element, and 1 more unless value is 1")
def addcmul(*args: Any, value: Factor = 1, out: Tensor) -> Cost:
    factor = args[3] if len(args) > 3 else value  # The _foreach_ forms take it by position.
    return work(size(out) * (2 + differs(factor, 1, -1)))


@formula(
    "pow", "one pow for each element; but x^2 is 1 product, x^3 and x^4 are 2, x^0.5 is a sqrt, and so on"
)
def pow_(base: Factor, exponent: Factor, *, out: Tensor) -> Cost:
    return power(exponent) * size(out)


@formula("clamp", "one comparison for each element and bound")
def clamp(x: Tensor, low: Any, high: Any, *, out: Tensor) -> Cost:
    return work(size(out) * count_given(low, high))


@formula("round", "one rounding for each element, between two scalings if it keeps decimals")
def round_(*, decimals: int = 0, out: Tensor) -> Cost:
    return work(size(out) * (3 if decimals else 1))


@formula("abs", "free for real numbers, as a sign change; sqrt(re^2 + im^2) for complex ones")
def abs_(x: Tensor) -> Cost:
    return work(3, sqrt=1) * size(x) if x.is_complex() else work()


@formula("sgn", "two comparisons for each real element; z / |z| for a complex one")
def sgn(x: Tensor) -> Cost:
    return (work(4, sqrt=1) if x.is_complex() else work(2)) * size(x)


@formula("angle", "one comparison for each real element; one atan2 for a complex one")
def angle(x: Tensor) -> Cost:
    return (work(atan2=1) if x.is_complex() else work(1)) * size(x)


@formula("logit", "log(x / (1 - x)) for each element, after two comparisons if eps is given")
def logit(x: Tensor, eps: float | None) -> Cost:
    return work(2 + 2 * count_given(eps), log=1) * size(x)


@formula("mvlgamma", "p shifted lgammas, summed with a constant, for each element")
def mvlgamma(x: Tensor, p: int) -> Cost:
    return work(2 * p, lgamma=p) * size(x)


@formula("isin", "one comparison for each pair of an element and a test element")
def isin(elements: Any, tests: Any) -> Cost:
    lengths = [value.numel() if isinstance(value, Tensor) else 1 for value in (elements, tests)]
    return work(lengths[0] * lengths[1])
