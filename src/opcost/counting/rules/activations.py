"""Cost rules for activations, softmax, and their gradients."""

from __future__ import annotations

from torch import Tensor

from opcost.costs import Cost
from opcost.counting.registry import formula
from opcost.counting.rules.common import (
    Results,
    differs,
    first_tensor,
    per_element,
    reduction_steps,
    textbook,
    with_bytes,
    work,
)
from opcost.runtime.tensors import size, slice_count

SIGMOID = textbook("sigmoid")
TANH = work(tanh=1)
SIGMOID_GRADIENT = TANH_GRADIENT = work(3)

per_element("sigmoid", "1 / (1 + exp(-x))", SIGMOID)
per_element("silu", "x * sigmoid(x)", textbook("silu"))
per_element("mish", "x * tanh(log1p(exp(x)))", textbook("mish"))
per_element("glu", "a * sigmoid(b)", SIGMOID + work(1))
per_element("relu threshold", "one comparison", work(1))
per_element("_add_relu", "max(a + b, 0)", work(2))
per_element("hardtanh", "two comparisons", work(2))
per_element("leaky_relu _prelu_kernel", "a comparison and a multiplication", work(2))
per_element("hardshrink", "one comparison of |x|", work(1))
per_element("softshrink", "x - clamp(x, -l, l)", work(3))
per_element("hardsigmoid", "clamp(x + 3, 0, 6) / 6", work(4))
per_element("hardswish", "x * clamp(x + 3, 0, 6) / 6", work(5))

per_element("sigmoid_backward", "g * y * (1 - y)", SIGMOID_GRADIENT)
per_element("tanh_backward", "g * (1 - y * y)", TANH_GRADIENT)
per_element("silu_backward", "g * s * (1 + x * (1 - s)) with s = sigmoid(x)", SIGMOID + work(5))
per_element(
    "mish_backward",
    "g * (t + x * (1 - t * t) * e / (1 + e)) with e = exp(x), t = tanh(log1p(e))",
    work(8, exp=1, log1p=1, tanh=1),
)
per_element("threshold_backward hardshrink_backward softshrink_backward", "one comparison", work(1))
per_element("hardtanh_backward", "two comparisons", work(2))
per_element("leaky_relu_backward", "a comparison and a multiplication", work(2))
per_element("_prelu_kernel_backward", "a comparison, g * w and g * x", work(3))
per_element("rrelu_with_noise_backward", "one multiplication", work(1))
per_element("hardsigmoid_backward", "two comparisons and g / 6", work(3))
per_element("hardswish_backward", "two comparisons and g * (x / 3 + 0.5)", work(5))
per_element("glu_jvp", "da * s + y * (1 - s) * db with s = sigmoid(b)", SIGMOID + work(5))


def gelu_of(approximate: str) -> Cost:
    """Return the cost of one element of GELU, in its exact or tanh form."""
    return textbook("gelu_tanh" if approximate == "tanh" else "gelu")


@formula("gelu", "x * (1 + erf(x / sqrt 2)) / 2, or x * (1 + tanh(c * (x + k * x^3))) / 2, for each element")
def gelu(x: Tensor, *, approximate: str) -> Cost:
    return gelu_of(approximate) * size(x)


@formula("gelu_backward", "g * (cdf(x) + x * pdf(x)), or the tanh form's derivative, for each element")
def gelu_backward(grad: Tensor, *, approximate: str) -> Cost:
    # tanh form: u takes 5; g * ((1 + t) / 2 + x / 2 * (1 - t * t) * (c + 3 c k x^2)) takes 11 more.
    return (work(16, tanh=1) if approximate == "tanh" else work(9, erf=1, exp=1)) * size(grad)


@formula("softplus", "log1p(exp(x)) for each element, between two scalings unless beta is 1")
def softplus(x: Tensor, beta: float) -> Cost:
    return (textbook("softplus") + work(2 * differs(beta, 1))) * size(x)


@formula("softplus_backward", "g * sigmoid(beta * x) for each element")
def softplus_backward(grad: Tensor, x: Tensor, beta: float) -> Cost:
    return (SIGMOID + work(1 + differs(beta, 1))) * size(x)


@formula("log_sigmoid_forward", "-log1p(exp(-x)) for each element")
def log_sigmoid(x: Tensor, *, out: Results) -> Cost:
    return with_bytes(textbook("logsigmoid") * size(x), reads=x, writes=first_tensor(out))


@formula("log_sigmoid_backward", "g * sigmoid(-x) for each element")
def log_sigmoid_backward(grad: Tensor, x: Tensor, *, out: Tensor) -> Cost:
    return with_bytes((SIGMOID + work(1)) * size(x), reads=[grad, x], writes=out)


@formula("elu", "a comparison and alpha * expm1(x) for each element, and 1 for each other scale that isn't 1")
def elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Cost:
    return work(2 + differs(scale, 1) + differs(input_scale, 1), expm1=1) * size(x)


@formula("celu", "a comparison and alpha * expm1(x / alpha) for each element")
def celu(x: Tensor, alpha: float) -> Cost:
    return elu(x, alpha, 1, alpha)


@formula("elu_backward", "a comparison and g * alpha * exp(x), or g * (y + alpha), for each element")
def elu_backward(grad: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool) -> Cost:
    return work(3 + differs(scale, 1) + differs(input_scale, 1), exp=0 if is_result else 1) * size(grad)


@formula("rrelu_with_noise rrelu_with_noise_functional", "leaky_relu, with a random slope in training")
def rrelu(x: Tensor, *, training: bool) -> Cost:
    return (work(4, random=1) if training else work(2)) * size(x)


@formula("glu_backward", "g * s and g * s * a * (1 - s) with s = sigmoid(b), for each pair")
def glu_backward(grad: Tensor) -> Cost:
    return (SIGMOID + work(4)) * size(grad)


def softmax_of(values: int, rows: int) -> Cost:
    """Return the cost of softmax over ``rows`` rows that hold ``values`` elements in all."""
    return work(2 * reduction_steps(values, rows) + 2 * values, exp=values)


def softmax_gradient_of(values: int, rows: int) -> Cost:
    """Return the cost of softmax's gradient over ``rows`` rows that hold ``values`` elements in all."""
    return work(3 * values + reduction_steps(values, rows))


@formula(
    "softmax _softmax _safe_softmax _sparse_softmax",
    "for each row of n: n - 1 comparisons for its maximum, n subtractions, n exp, n - 1 additions, n "
    "divisions",
)
def softmax(x: Tensor, dim: int) -> Cost:
    return softmax_of(size(x), slice_count(x, dim))


@formula("_masked_softmax _nested_tensor_softmax_with_shape", "softmax; the mask only selects")
def masked_softmax(x: Tensor, *, dim: int | None = None) -> Cost:
    return softmax(x, -1 if dim is None else dim)


@formula(
    "log_softmax _log_softmax _sparse_log_softmax",
    "for each row of n: n - 1 comparisons for its maximum, 2n subtractions, n exp, n - 1 additions, one log",
)
def log_softmax(x: Tensor, dim: int) -> Cost:
    return softmax(x, dim) + work(log=slice_count(x, dim))


@formula(
    "_softmax_backward_data _sparse_softmax_backward_data _masked_softmax_backward",
    "y * (g - sum(g * y)): 4n - 1 for each row of n",
)
def softmax_backward(grad: Tensor, y: Tensor, *, dim: int | None) -> Cost:
    return softmax_gradient_of(size(y), slice_count(y, -1 if dim is None else dim))


@formula(
    "_log_softmax_backward_data _sparse_log_softmax_backward_data",
    "g - exp(y) * sum(g): 3n - 1 and n exp for each row of n",
)
def log_softmax_backward(grad: Tensor, y: Tensor, dim: int) -> Cost:
    return work(2 * size(y) + reduction_steps(size(y), slice_count(y, dim)), exp=size(y))
