"""Rules that lower elementwise ATen operators. Each takes an `OpContext`, then the operator's arguments.

Where a function has a kink, the comparisons are chosen so that the gradient there is torch's.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import cache

import torch

from opcost.compiler import activations, elementary, inverse_trigonometry, special
from opcost.compiler.elementary import exp, expm1, maximum, rsqrt, sign, with_gradient_of
from opcost.compiler.graph import (
    Node,
    at_least,
    at_most,
    cast,
    const,
    detach,
    equal,
    floor,
    sqrt,
    unequal,
    where,
)
from opcost.compiler.special import truncated
from opcost.compiler.trigonometry import cos, sin, tan
from opcost.lowering.new_thread import on_new_thread
from opcost.lowering.refusals import Refusal, Unsupported
from opcost.lowering.rounding import rounded
from opcost.lowering.sizes import hint
from opcost.lowering.values import OpContext, TensorExpr, constant, is_integer

TensorOrNumber = TensorExpr | float
PointwiseRule = Callable[..., Node]
_NARROW_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32)


def _unary(formula: Callable[[Node], Node]) -> PointwiseRule:
    return lambda c, x: formula(c(x))


def _refuse_float64(c: OpContext) -> None:
    """Leave a periodic function of float64 to torch. Its exact range reduction takes a thousand bits."""
    if c.dtype == torch.float64:
        raise Unsupported(Refusal.INEXACT, "is periodic and in float64")


def _periodic(formula: Callable[[Node], Node]) -> PointwiseRule:
    def rule(c: OpContext, x: TensorExpr) -> Node:
        _refuse_float64(c)
        return formula(c(x))

    return rule


def _scaled(c: OpContext, x: TensorExpr, factor: float) -> Node:
    return c(x) if factor == 1 else c(x) * c.wide(factor)


def _addend(c: OpContext, x: TensorOrNumber, alpha: float = 1) -> Node:
    """Return `alpha * x` for a sum. torch rounds the numbers to 16 bits first on a CPU, but not on a GPU."""
    number = c.wide if c.device.type == "cuda" else c
    value = c(x) if isinstance(x, TensorExpr) else number(x)
    return value if alpha == 1 else value * number(alpha)


def _factor(c: OpContext, y: TensorOrNumber) -> Node:
    """Return the second operand of a product or a quotient. torch doesn't round a lone number to 16 bits."""
    return c(y) if isinstance(y, TensorExpr) and y.dims else c.wide(y)


def _high_and_low(x: Node) -> tuple[Node, Node]:
    """Split a Python number into its rounded value and the remainder. Anything else has a remainder of 0."""
    if x.op == "cast" and x.args[0].op == "scalar":
        return x, cast(x.args[0] - cast(x, "f64"), x.compute_dtype)
    return x, const(0, x.compute_dtype)


def _multiply(a: Node, b: Node) -> Node:
    """Multiply, but turn `x * sigmoid(beta * x)` into SiLU or swish, which are accurate in the tails."""
    for x, gate in ((a, b), (b, a)):
        if gate.attr is activations.sigmoid:
            [z] = gate.args
            if z is x:
                return activations.silu(x)
            if z.op == "mul" and x in z.args:
                beta = z.args[1] if z.args[0] is x else z.args[0]
                return activations.swish(x, *_high_and_low(beta))
    return a * b


def _check_divisor(c: OpContext, y: TensorOrNumber) -> None:
    """Refuse a division into whole numbers that a kernel wouldn't do as torch does."""
    _refuse_float64(c)
    if not c.dtype.is_floating_point and (isinstance(y, TensorExpr) or y == 0):
        raise Unsupported(Refusal.CHECK, "divides integers by what may be zero, which must raise")


def _remainder(formula: Callable[[Node, Node], Node]) -> PointwiseRule:
    """Make the rule for `fmod` or `remainder`."""

    def rule(c: OpContext, x: TensorOrNumber, y: TensorOrNumber) -> Node:
        _check_divisor(c, y)
        return formula(c(x), c(y))

    return rule


def _divide(c: OpContext, x: TensorOrNumber, y: TensorOrNumber, rounding_mode: str | None = None) -> Node:
    a, b = c(x), _factor(c, y)
    if rounding_mode is None:
        return a / b
    if rounding_mode == "trunc" and c.dtype.is_floating_point:
        # On a CPU, torch rounds the quotient of two 16-bit tensors before it drops the fraction.
        rounds = isinstance(y, TensorExpr) and y.dims and c.device.type != "cuda"
        return truncated(rounded(a / b, c.dtype, ()) if rounds else a / b)
    _check_divisor(c, y)
    return special.floor_divide(a, b) if rounding_mode == "floor" else (a - special.fmod(a, b)) / b


def _binary_entropy(
    c: OpContext, x: TensorExpr, target: TensorExpr, weight: TensorExpr | None = None, reduction: int = 1
) -> Node:
    """Lower `binary_cross_entropy` with no weight and no reduction, as its decomposition leaves it."""
    if weight is not None or reduction:
        raise Unsupported(Refusal.DTYPE, "has operands that differ in shape or dtype")
    return special.binary_entropy(c(x), c(target))


def _logit(c: OpContext, x: TensorExpr, eps: float | None = None) -> Node:
    if eps is None or constant(eps) < 0:
        return special.logit(c(x))
    low, high = c(eps), 1 - c(eps)
    return special.logit(where(c(x) < low, low, where(c(x) > high, high, c(x))))


_POWERS: dict[float, Callable[[Node], Node]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: sqrt,
    -0.5: rsqrt,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def power(x: Node, y: TensorOrNumber, as_node: Callable[[TensorOrNumber], Node]) -> Node:
    """Return `x ** y`. The exponents that torch treats specially, such as 2 and 0.5, are compiled in."""
    if not isinstance(y, TensorExpr) and y in _POWERS:
        return _POWERS[y](x)
    return elementary.pow(x, as_node(y))


def _fits_in(dtype: torch.dtype, x: TensorOrNumber) -> bool:
    """Return whether an integer dtype is sure to hold an argument's values."""
    if isinstance(x, TensorExpr):
        return torch.promote_types(x.dtype, dtype) == dtype
    return isinstance(x, int) and torch.iinfo(dtype).min <= x <= torch.iinfo(dtype).max


def _for_promotion(x: TensorOrNumber) -> torch.Tensor | float:
    """Return a tensor or a number that torch promotes as it does this argument."""
    if isinstance(x, TensorExpr):
        return torch.empty([1] * len(x.dims), dtype=x.dtype)
    return hint(x)


def _comparison(compare: Callable[[Node, Node], Node]) -> PointwiseRule:
    """Make the rule for a comparison, which first brings both sides to torch's promoted dtype."""

    def rule(c: OpContext, x: TensorExpr, y: TensorOrNumber) -> Node:
        dtype = torch.result_type(_for_promotion(x), _for_promotion(y))
        if dtype in _NARROW_INTEGERS and not (_fits_in(dtype, x) and _fits_in(dtype, y)):
            if not isinstance(y, int):
                raise Unsupported(Refusal.INTEGERS, f"wraps integers round to {dtype}")
            limits = torch.iinfo(dtype)  # As in torch, 255 and -1 are the same uint8.
            y = (y - limits.min) % 2**limits.bits + limits.min
        return compare(c(x, dtype), c(y, dtype))

    return rule


_LOGIC: dict[str, PointwiseRule] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.inv,
}


def _logical(combine: Callable[..., Node], bitwise: bool = False) -> PointwiseRule:
    """Make the rule for a logical operator. A `bitwise` one is taken only on booleans."""

    def rule(c: OpContext, *args: TensorOrNumber) -> Node:
        if bitwise and c.dtype != torch.bool:
            raise Unsupported(Refusal.INTEGERS, "works on the bits of integers")
        return combine(*(c.wide(x, "bool") for x in args))

    return rule


@cache
def _clamp_passes_ties() -> bool:
    """Return whether this torch gives `clamp`'s input the whole gradient when it equals a bound."""

    def ask() -> bool:
        x = torch.zeros((), device="cpu", requires_grad=True)
        return bool(torch.autograd.grad(x.clamp(min=0), x)[0])

    return on_new_thread(ask)


def _clamp(
    c: OpContext, x: TensorExpr, min: TensorOrNumber | None = None, max: TensorOrNumber | None = None
) -> Node:
    """Lower `clamp`, with torch's NaNs and with its gradient at the bounds."""
    value = c(x)
    for bound, upper in ((min, False), (max, True)):
        if bound is None:
            continue
        limit = c(bound)
        may_be_nan = isinstance(bound, TensorExpr) or bound != bound
        if _clamp_passes_ties():
            value = at_most(value, limit) if upper else at_least(value, limit)
            if may_be_nan:
                value = where(unequal(limit, limit), limit, value)
        elif may_be_nan:
            value = -maximum(-value, -limit) if upper else maximum(value, limit)
        else:
            value = _open_bound(value, limit, upper)
    return with_gradient_of(detach(value), where(equal(c(x), c(x)), value, 0))  # A NaN gets no gradient.


def _open_bound(x: Node, limit: Node | float, upper: bool) -> Node:
    """Clamp `x` on one side. Where it equals the limit it has no gradient, but keeps the sign of its zero."""
    value = at_most(x, limit) if upper else at_least(x, limit)
    return with_gradient_of(detach(value), where(x >= limit if upper else x <= limit, limit, x))


def _open_clamp(x: Node, low: Node | float, high: Node | float) -> Node:
    """Clamp `x`, with no gradient where it equals a bound."""
    return _open_bound(_open_bound(x, low, upper=False), high, upper=True)


def _elu(c: OpContext, x: TensorExpr, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Node:
    negative = expm1(at_most(c(x), 0) * c.wide(input_scale)) * c.wide(constant(alpha) * constant(scale))
    return where(c(x) > 0, _scaled(c, x, scale), negative)


def _gelu(c: OpContext, x: TensorExpr, approximate: str = "none") -> Node:
    return activations.gelu_tanh(c(x)) if approximate == "tanh" else activations.gelu(c(x))


def _softplus(c: OpContext, x: TensorExpr, beta: float = 1, threshold: float = 20) -> Node:
    if beta == 1:
        return where(c(x) > c.wide(threshold), c(x), activations.softplus(c(x)))
    high, low = _high_and_low(c.wide(beta))
    return where(c(x) * high > c.wide(threshold), c(x), activations.scaled_softplus(c(x), high, low))


def _softshrink(c: OpContext, x: TensorExpr, lambd: float = 0.5) -> Node:
    limit = c(lambd)
    return where(abs(c(x)) <= limit, 0, c(x) - sign(c(x)) * limit)


def _lerp(c: OpContext, start: TensorExpr, end: TensorExpr, weight: TensorOrNumber) -> Node:
    """Lower `lerp` from the nearer end, as torch does, so that weights of 0 and 1 are exact."""
    w = c(weight) if isinstance(weight, TensorExpr) else c.wide(weight)
    step = c(end) - c(start)
    return where(abs(w) < 0.5, c(start) + w * step, c(end) + (w - 1) * step)


def _logaddexp(c: OpContext, x: TensorExpr, y: TensorExpr) -> Node:
    larger = c(x) > c(y)
    high, low = where(larger, c(x), c(y)), where(larger, c(y), c(x))
    both_infinite = equal(high, low) & equal(abs(high), math.inf)
    return high + activations.softplus(where(both_infinite, 0, low - high))


def _nan_to_num(
    c: OpContext,
    x: TensorExpr,
    nan: float | None = None,
    posinf: float | None = None,
    neginf: float | None = None,
) -> Node:
    """Replace NaN and the infinities, by default with 0 and the dtype's largest finite values."""
    if not c.dtype.is_floating_point:
        return c(x)
    value, largest = c(x), torch.finfo(c.dtype).max
    value = where(equal(c(x), math.inf), c(largest if posinf is None else posinf), value)
    value = where(equal(c(x), -math.inf), c(-largest if neginf is None else neginf), value)
    return where(unequal(c(x), c(x)), c(0 if nan is None else nan), value)


def _truncated_as_x86(x: Node, dtype: torch.dtype) -> Node:
    """Convert a float to an integer as x86 does, where NaN and overflow give the lowest value."""
    lowest = -(2.0 ** (63 if dtype == torch.int64 else 31))
    return where(abs(x) < -lowest, truncated(x), lowest)


def _wrapped(whole: Node, dtype: torch.dtype) -> Node:
    """Wrap a whole number round into the range of an integer dtype."""
    limits = torch.iinfo(dtype)
    span = 2.0**limits.bits
    turns = floor(whole / span) if limits.min == 0 else floor(whole / span + 0.5)
    return whole - turns * span


def convert(c: OpContext, x: TensorExpr, **_: object) -> Node:
    """Cast a tensor to the result's dtype. Unlike `c(x)`, this also gives booleans and integers."""
    if c.dtype == torch.bool:
        return c.wide(x, "bool")
    if not is_integer(c.dtype) or _fits_in(c.dtype, x):
        return c(x)
    whole = _truncated_as_x86(detach(c(x)), c.dtype) if x.dtype.is_floating_point else c(x)
    return whole if c.dtype == torch.int64 else _wrapped(whole, c.dtype)


def _fill(c: OpContext, value: TensorOrNumber) -> Node:
    """Return the expression for a fill value, converted to the result's dtype."""
    if isinstance(value, TensorExpr):
        return convert(c, value)
    if c.dtype == torch.bool:
        return c.wide(value, "bool")
    return truncated(c(value)) if is_integer(c.dtype) else c(value)


POINTWISE: dict[str, PointwiseRule] = {
    "add": lambda c, x, y, alpha=1: _addend(c, x) + _addend(c, y, alpha),
    "sub": lambda c, x, y, alpha=1: _addend(c, x) - _addend(c, y, alpha),
    "rsub": lambda c, x, y, alpha=1: _addend(c, y) - _addend(c, x, alpha),
    "mul": lambda c, x, y: _multiply(c(x), _factor(c, y)),
    "div": _divide,
    "addcmul": lambda c, x, a, b, value=1: c(x) + _scaled(c, a, value) * c(b),
    "addcdiv": lambda c, x, a, b, value=1: c(x) + _scaled(c, a, value) / c(b),
    "lerp": _lerp,
    "logaddexp": _logaddexp,
    "pow": lambda c, x, y: power(c(x), y, c),
    "neg": _unary(operator.neg),
    "abs": _unary(abs),
    "sign": _unary(elementary.signum),
    "sgn": _unary(elementary.signum),
    "reciprocal": _unary(lambda x: 1 / x),
    "sqrt": _unary(sqrt),
    "floor": _unary(floor),
    "ceil": _unary(lambda x: -floor(-x)),
    "trunc": _unary(truncated),
    "frac": _unary(lambda x: x - truncated(x)),
    "round.default": _unary(elementary.nearest),
    "exp2": _unary(lambda x: elementary.pow(2, x)),
    "log2": _unary(elementary.log2),
    "log10": _unary(elementary.log10),
    "exp": _unary(exp),
    "sin": _periodic(sin),
    "cos": _periodic(cos),
    "tan": _periodic(tan),
    **{name: _unary(getattr(inverse_trigonometry, name)) for name in ("atan", "asin", "acos")},
    "atan2": lambda c, y, x: inverse_trigonometry.atan2(c(y), c(x)),
    **{name: _unary(getattr(special, name)) for name in ("sinh", "cosh", "erfc")},
    "logit": _logit,
    "xlogy": lambda c, x, y: special.xlogy(c(x), c(y)),
    "fmod": _remainder(special.fmod),
    "remainder": _remainder(special.remainder),
    "floor_divide": lambda c, x, y: _divide(c, x, y, "floor"),
    "binary_cross_entropy": _binary_entropy,
    **{name: _unary(getattr(elementary, name)) for name in ("expm1", "log", "log1p", "tanh", "erf", "rsqrt")},
    **{name: _unary(getattr(activations, name)) for name in ("sigmoid", "silu", "mish")},
    "log_sigmoid_forward": _unary(activations.logsigmoid),
    "gelu": _gelu,
    "softplus": _softplus,
    "relu": _unary(lambda x: _open_bound(x, 0, upper=False)),
    "leaky_relu": lambda c, x, slope=0.01: where(c(x) > 0, c(x), c(x) * c.wide(slope)),
    "_prelu_kernel": lambda c, x, slope: where(c(x) > 0, c(x), c(x) * c(slope)),
    "elu": _elu,
    "celu": lambda c, x, alpha=1: _elu(c, x, alpha, 1, 1 / constant(alpha)),
    "threshold": lambda c, x, threshold, value: where(c(x) <= c.wide(threshold), c(value), c(x)),
    "hardtanh": lambda c, x, low=-1, high=1: _open_clamp(c(x), c(low), c(high)),
    "hardsigmoid": _unary(lambda x: _open_clamp(x + 3, 0, 6) / 6),
    "hardswish": _unary(lambda x: x * _open_clamp(x + 3, 0, 6) / 6),
    "hardshrink": lambda c, x, lambd=0.5: where(abs(c(x)) <= c(lambd), 0, c(x)),
    "softshrink": _softshrink,
    "maximum": lambda c, x, y: maximum(c(x), c(y)),
    "minimum": lambda c, x, y: -maximum(-c(x), -c(y)),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda c, x, max: _clamp(c, x, None, max),
    "where": lambda c, condition, x, y: where(c.wide(condition, "bool"), c(x), c(y)),
    "masked_fill": lambda c, x, mask, value: where(mask.node, cast(_fill(c, value), c.compute_dtype), c(x)),
    "nan_to_num": _nan_to_num,
    **{name: _comparison(getattr(operator, name)) for name in ("lt", "le", "gt", "ge")},
    "eq": _comparison(equal),
    "ne": _comparison(unequal),
    "isnan": lambda c, x: unequal(c(x), c(x)),
    "isinf": lambda c, x: equal(abs(c(x, x.dtype)), math.inf),
    **{f"logical_{name}": _logical(combine) for name, combine in _LOGIC.items()},
    **{f"bitwise_{name}": _logical(combine, bitwise=True) for name, combine in _LOGIC.items()},
    "_to_copy": convert,
    "clone": convert,
    "copy": lambda c, x, source, non_blocking=False: _fill(c, source),
    "fill": lambda c, x, value: _fill(c, value),
    "zero": lambda c, x: const(0, c.compute_dtype),
    "zeros_like": lambda c, x, **_: const(0, c.compute_dtype),
    "ones_like": lambda c, x, **_: const(1, c.compute_dtype),
    "full_like": lambda c, x, value, **_: _fill(c, value),
    "scalar_tensor": lambda c, value, **_: _fill(c, value),
}
