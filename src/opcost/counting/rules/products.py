"""Cost rules for matrix products of every kind, and for distances."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from opcost.costs import Cost
from opcost.counting.registry import formula
from opcost.counting.rules.activations import gelu_of
from opcost.counting.rules.common import (
    Factor,
    Results,
    count_given,
    differs,
    first_tensor,
    power,
    reduction_steps,
    with_bytes,
    work,
)
from opcost.counting.rules.reductions import norm_of
from opcost.runtime.tensors import distinct_bytes, is_sparse, size
from opcost.torch_private.tensor_state import nested_shapes, sparse_parts

_PRODUCT = "m n k MACs for (m, k) times (k, n)"


def macs(count: int, operand: Tensor) -> Cost:
    """Return the cost of ``count`` multiply-accumulates in the operand's dtype. A complex one counts four."""
    return Cost(macs=count * (4 if operand.is_complex() else 1))


@formula(
    "mm bmm mv dot vdot matmul _int_mm hspmm _sparse_sparse_matmul _sparse_mm_reduce_impl quantized.matmul",
    f"{_PRODUCT}, for each matrix in a batch. A sparse operand counts its stored values; complex MACs count "
    "4",
)
def product(a: Tensor, b: Tensor) -> Cost:
    if a.is_nested or b.is_nested:
        pairs = zip(_component_shapes(a, b), _component_shapes(b, a), strict=True)
        return macs(sum(_dense_macs(*pair) for pair in pairs), a)
    if is_sparse(a) and is_sparse(b):
        return macs(int((_stored_along(a, -1) * _stored_along(b, -2)).sum()), a)
    count = _dense_macs(a.shape, b.shape)
    for operand in filter(is_sparse, (a, b)):
        count = count // max(operand.numel(), 1) * size(operand)
    return macs(count, a)


def _dense_macs(a: Sequence[int], b: Sequence[int]) -> int:
    """Count the MACs of ``matmul`` on dense operands of these shapes."""
    batch = math.prod(a[:-2] if len(b) <= 2 or a[:-2] == b[:-2] else torch.broadcast_shapes(a[:-2], b[:-2]))
    return batch * math.prod(a[-2:]) * (b[-1] if len(b) > 1 else 1)


def _component_shapes(x: Tensor, other: Tensor) -> Sequence[Sequence[int]]:
    """Return the shape of ``x`` in each product of a batch, where ``x`` or ``other`` is a nested tensor."""
    if x.is_nested:
        return nested_shapes(x)
    return [x.shape[1:] if x.dim() == other.dim() else x.shape] * other.size(0)


def _stored_along(matrix: Tensor, dim: int) -> Tensor:
    """Count the values that a sparse matrix stores at each index of ``dim``."""
    return torch.bincount(sparse_parts(matrix.to_sparse_coo())[1][dim], minlength=matrix.size(dim))


@formula("linalg_vecdot", "n MACs for each pair of vectors of n")
def dot_products(a: Tensor, b: Tensor) -> Cost:
    return macs(math.prod(torch.broadcast_shapes(a.shape, b.shape)), a)


def contracted(a: Tensor, b: Tensor, a_dims: Sequence[int], b_dims: Sequence[int]) -> int:
    """Count the terms in each sum of a tensordot. An axis that meets one of length 1 is summed beforehand."""
    return math.prod(min(a.size(i), b.size(j)) for i, j in zip(a_dims, b_dims, strict=False))


@formula("tensordot", "for each result, one MAC for each term of its sum")
def tensordot(a: Tensor, b: Tensor, a_dims: Sequence[int], b_dims: Sequence[int], *, out: Tensor) -> Cost:
    return macs(size(out) * contracted(a, b, a_dims, b_dims), a)


def factors_gradient(one: Cost, inputs: list[Tensor], out: Tensor) -> Callable[[Sequence[bool]], Cost]:
    """Return a product's backward cost, as a function of which factors need a gradient.

    Each gradient costs ``one``, and reads the other factor.
    """
    each = one + Cost(bytes=sum(map(distinct_bytes, (*inputs, out))))
    return lambda needs_input_grad: each * sum(needs_input_grad)


def _accumulating(results: int, beta: Factor, alpha: Factor) -> Cost:
    """Return the cost of beta * c + alpha * product, without the product itself."""
    return work(results * (differs(beta, 0) + differs(beta, 0, 1) + differs(alpha, 1)))


@formula(
    "addmm addmv baddbmm addbmm _sparse_addmm sspaddmm",
    f"{_PRODUCT}, one addition for each result, and a multiplication each for a beta or alpha that isn't 1",
)
def add_product(c: Tensor, a: Tensor, b: Tensor, *, beta: Factor, alpha: Factor, out: Tensor) -> Cost:
    cost = product(a, b) + _accumulating(size(out), beta, alpha)
    return cost if differs(beta, 0) else with_bytes(cost, reads=[a, b], writes=out)


@formula("_addmm_activation", "addmm, then ReLU or tanh GELU")
def add_product_activation(
    c: Tensor, a: Tensor, b: Tensor, *, beta: Factor, alpha: Factor, use_gelu: bool, out: Tensor
) -> Cost:
    activation = gelu_of("tanh") if use_gelu else work(1)
    return add_product(c, a, b, beta=beta, alpha=alpha, out=out) + activation * size(out)


@formula("addr", "addmm with k = 1")
def add_outer_product(c: Tensor, *, beta: Factor, alpha: Factor, out: Tensor) -> Cost:
    return macs(size(out), out) + _accumulating(size(out), beta, alpha)


@formula("sparse_sampled_addmm", "k MACs and one addition for each stored value of the result")
def sampled_product(c: Tensor, a: Tensor, *, beta: Factor, alpha: Factor, out: Tensor) -> Cost:
    return macs(size(out) * a.size(-1), a) + _accumulating(size(out), beta, alpha)


@formula("_sparse_mm_reduce_impl_backward", "the product's MACs for each gradient that is needed")
def reduced_product_backward(a: Tensor, grad: Tensor, b: Tensor, *, output_mask: Sequence[bool]) -> Cost:
    return product(a, b) * sum(output_mask)


@formula("matmul_backward", "the product's MACs for each gradient that is needed")
def product_backward(grad: Tensor, a: Tensor, b: Tensor, mask: Sequence[bool]) -> Cost:
    return product(a, b) * sum(mask)


def linear_of(x: Tensor, out: Tensor, has_bias: bool) -> Cost:
    """Return the cost of a linear layer from its input and output."""
    return macs(size(out) * x.size(-1), x) + work(size(out) * has_bias)


@formula(
    "linear mkldnn_linear _mixed_dtypes_linear mkldnn._linear_pointwise mkl._mkl_linear",
    "inputs x outputs MACs for each row, and one addition for each result if there is a bias",
)
def linear(x: Tensor, *, bias: Tensor | None = None, B: Tensor | None = None, out: Tensor) -> Cost:
    return linear_of(x, out, bool(count_given(bias, B)))


@formula(
    "linear_backward mkldnn_linear_backward",
    "the forward MACs for each gradient needed; a sum for the bias's",
)
def linear_backward(x: Tensor, grad: Tensor, weight: Tensor, output_mask: Sequence[bool]) -> Cost:
    bias = work(reduction_steps(size(grad), weight.size(0)) * output_mask[2])
    return linear_of(x, grad, False) * sum(output_mask[:2]) + bias


def values_per_element(a: Tensor) -> int:
    """Return the number of values in each element, which is 2 for packed 4-bit floats."""
    return 2 if a.dtype == torch.float4_e2m1fn_x2 else 1


@formula("_scaled_mm _scaled_mm_v2", f"{_PRODUCT}, and for each result two scalings and the bias")
def scaled_product(a: Tensor, b: Tensor, *, bias: Tensor | None, out: Results) -> Cost:
    return product(a, b) * values_per_element(a) + work(size(first_tensor(out)) * (2 + count_given(bias)))


@formula(
    "_cslt_sparse_mm _sparse_semi_structured_mm _sparse_semi_structured_addmm _sparse_semi_structured_linear",
    "half the MACs of the dense product, as 2 values in 4 are stored; and the bias",
)
def half_sparse_product(
    x: Tensor,
    *,
    dense_B: Tensor | None = None,
    mat2: Tensor | None = None,
    input: Tensor | None = None,
    bias: Tensor | None = None,
    out: Tensor,
) -> Cost:
    dense = dense_B if dense_B is not None else mat2
    depth = x.size(-1) if dense is None else dense.size(0)
    adds = count_given(bias) or count_given(input, mat2) == 2
    return macs(size(out) * depth // 2, out) + work(size(out) * adds)


@formula("_trilinear", "two products in turn: for bilinear, n1 n2 + n2 MACs for each result")
def trilinear(
    a: Tensor, b: Tensor, c: Tensor, new_a: list[int], new_b: list[int], new_c: list[int], summed: list[int]
) -> Cost:
    rank = a.dim() + len(new_a)

    def axes(x: Tensor, new: list[int]) -> dict[int, int]:
        return dict(zip(sorted(set(range(rank)) - {dim % rank for dim in new}), x.shape, strict=True))

    pair, last = axes(a, new_a) | axes(b, new_b), axes(c, new_c)
    early = {dim % rank for dim in summed} - last.keys()
    rest = {dim: length for dim, length in pair.items() if dim not in early} | last
    return macs(math.prod(pair.values()) + math.prod(rest.values()), a)


@formula("_compute_linear_combination", "one MAC for each coefficient and each element that it scales")
def linear_combination(x: Tensor, coefficients: Tensor) -> Cost:
    return macs(size(x) * coefficients.size(0), x)


def _distances(pairs: int, depth: int, p: float) -> Cost:
    """Return the cost of p-norm distances. A Euclidean sum of squares is MACs, however torch computes it."""
    differences = work(pairs * depth)
    if p == 2:
        return differences + Cost(macs=pairs * depth, special={"sqrt": pairs})
    return differences + norm_of(pairs * depth, pairs, p)


def _distance_gradient(pairs: int, depth: int, p: float) -> Cost:
    """Return the cost of a distance's gradient, the sum of (g / distance^(p - 1)) * (a - b)^(p - 1)."""
    if p == 2:
        return Cost(macs=pairs * depth, ops=pairs * depth + pairs)
    return (work(3) + power(p - 1)) * (pairs * depth) + (work(1) + power(p - 1)) * pairs


@formula(
    "cdist _cdist_forward _euclidean_dist _pdist_forward",
    "for each pair of points in d dimensions: d differences, then d MACs and a sqrt, or another p's norm",
)
def distances(x: Tensor, *, p: float = 2, out: Tensor) -> Cost:
    return _distances(size(out), x.size(-1), p)


@formula(
    "_cdist_backward _pdist_backward",
    "for each pair of points in d dimensions: d differences and, for p = 2, d MACs",
)
def distances_backward(grad: Tensor, x: Tensor, *, p: float) -> Cost:
    return _distance_gradient(size(grad), x.size(-1), p)
