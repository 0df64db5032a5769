"""Cost rules for reductions, scans, sorting and searching."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from opcost.costs import Cost
from opcost.counting.registry import formula
from opcost.counting.rules.common import (
    Results,
    first_tensor,
    log2_ceiling,
    per_input,
    power,
    reduction_steps,
    work,
)
from opcost.runtime.tensors import size, slice_count

per_input("nonzero nonzero_static unique_consecutive unique_dim_consecutive", "one comparison", work(1))
per_input("bincount", "one addition", work(1))
per_input("histc", "a subtraction and a scaling to find its bin, and an addition", work(3))
per_input("_histogramdd_bin_edges", "two comparisons for the range", work(2))
per_input("_segment_reduce_backward", "one operation", work(1))


@formula(
    "sum prod amax amin argmax argmin all any _is_all_true _is_any_true hash_tensor segment_reduce "
    "_sparse_sum _sparse_csr_sum _sparse_csr_prod",
    "n - 1 operations for each result made from n values",
)
def fold(x: Tensor, *, out: Results) -> Cost:
    return work(reduction_steps(size(x), size(first_tensor(out))))


@formula(
    "max min", "n - 1 comparisons for each result made from n values; one for each element of two tensors"
)
def extreme(x: Tensor, *, other: Tensor | None = None, out: Results) -> Cost:
    return fold(x, out=out) if other is None else work(size(first_tensor(out)))


@formula("aminmax _aminmax", "2 (n - 1) comparisons for each pair of results made from n values")
def aminmax(x: Tensor, *, out: Results) -> Cost:
    return fold(x, out=out) * 2


@formula("nansum count_nonzero", "n comparisons and n - 1 additions for each result made from n values")
def tested_sum(x: Tensor, *, out: Tensor) -> Cost:
    return fold(x, out=out) + work(size(x))


@formula("mean", "n - 1 additions and a division for each result made from n values")
def mean(x: Tensor) -> Cost:
    return work(size(x))


@formula("trace", "n - 1 additions for a diagonal of n")
def trace(x: Tensor) -> Cost:
    diagonal = min(x.shape)
    return Cost(ops=reduction_steps(diagonal, 1), bytes=(diagonal + 1) * x.element_size())


@formula(
    "var var_mean", "4n for each result made from n values: their mean, n differences, n squares, their mean"
)
def variance(x: Tensor) -> Cost:
    return work(4 * size(x))


@formula("std std_mean", "the variance's 4n, and a sqrt, for each result made from n values")
def deviation(x: Tensor, *, out: Results) -> Cost:
    return variance(x) + work(sqrt=size(first_tensor(out)))


@formula(
    "logsumexp", "max + log(sum(exp(x - max))): 3n - 1, n exp and one log for each result made from n values"
)
def logsumexp(x: Tensor, *, out: Tensor) -> Cost:
    return fold(x, out=out) * 2 + work(size(x) + size(out), exp=size(x), log=size(out))


def norm_of(values: int, results: int, p: float | None, *, root: bool = True) -> Cost:
    """Return the cost of reducing ``values`` elements to ``results`` p-norms, or to their p-th powers."""
    p = 2 if p is None else p
    total = work(reduction_steps(values, results))
    if math.isinf(p):
        return total
    if p == 0:
        return total + work(values)
    return total + power(p) * values + power(1 / p) * (results if root else 0)


@formula(
    "linalg_vector_norm norm native_norm",
    "n powers, n - 1 additions and a root for each result made from n values",
)
def norm(x: Tensor, p: float | None = 2, *, out: Tensor) -> Cost:
    return norm_of(size(x), size(out), p)


@formula("linalg__powsum powsum", "n powers and n - 1 additions for each result made from n values")
def power_sum(x: Tensor, p: float, *, out: Tensor) -> Cost:
    return norm_of(size(x), size(out), p, root=False)


@formula("dist", "the norm of a - b")
def dist(a: Tensor, b: Tensor, p: float) -> Cost:
    values = math.prod(torch.broadcast_shapes(a.shape, b.shape))
    return work(values) + norm_of(values, 1, p)


@formula("renorm", "for each slice: its norm, a comparison, a division and a scaling")
def renorm(x: Tensor, p: float, dim: int) -> Cost:
    return norm_of(size(x), x.size(dim), p) + work(2 * x.size(dim) + size(x))


@formula("cumsum cumprod cummax cummin _cummax_helper _cummin_helper", "n - 1 operations for each line of n")
def scan(x: Tensor, *, dim: int) -> Cost:
    return work(reduction_steps(size(x), slice_count(x, dim)))


@formula("logcumsumexp _logcumsumexp", "n - 1 logaddexp for each line of n")
def log_scan(x: Tensor, dim: int) -> Cost:
    return work(3, exp=1, log1p=1) * reduction_steps(size(x), slice_count(x, dim))


@formula("sort", "n ceil(log2 n) comparisons for each line of n")
def sort(x: Tensor, *, dim: int) -> Cost:
    return work(size(x) * log2_ceiling(x.size(dim) if x.dim() else 1))


@formula("topk", "n ceil(log2 (k + 1)) comparisons for each line of n, as with a heap of k")
def topk(x: Tensor, k: int) -> Cost:
    return work(size(x) * log2_ceiling(k + 1))


@formula("median nanmedian kthvalue mode", "as a sort: n ceil(log2 n) comparisons for each line of n")
def order_statistic(x: Tensor, *, out: Results) -> Cost:
    return work(size(x) * log2_ceiling(size(x) // max(size(first_tensor(out)), 1)))


@formula("_unique _unique2 unique_dim", "a sort, and one more comparison for each element")
def unique(x: Tensor, *, dim: int | None = None) -> Cost:
    return work(size(x) * (1 + log2_ceiling(size(x) if dim is None else x.size(dim))))


@formula("searchsorted", "ceil(log2 (n + 1)) comparisons for each value sought among n")
def searchsorted(boundaries: Tensor, *, out: Tensor) -> Cost:
    return work(size(out) * log2_ceiling(boundaries.size(-1) + 1))


@formula("bucketize", "ceil(log2 (n + 1)) comparisons for each value sought among n")
def bucketize(values: Any, boundaries: Tensor, *, out: Tensor) -> Cost:
    return searchsorted(boundaries, out=out)


@formula(
    "histogram _histogramdd_from_bin_cts _histogramdd_from_bin_tensors",
    "a binary search for each value's bin, and an addition",
)
def histogram(x: Tensor, *, out: Results) -> Cost:
    return work(size(x) * (1 + log2_ceiling(max(first_tensor(out).shape, default=0) + 1)))
