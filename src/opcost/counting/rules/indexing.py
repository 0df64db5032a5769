"""Cost rules for lookups, embeddings and scatters, which move only the elements that their indices name."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opcost.costs import Cost
from opcost.counting.registry import formula
from opcost.counting.rules.common import (
    Factor,
    Results,
    count_given,
    differs,
    first_tensor,
    reduction_steps,
    with_bytes,
    work,
)
from opcost.counting.rules.reductions import norm_of
from opcost.runtime.tensors import distinct_bytes, has_values, size, tensors_in

_MEAN = 1  # embedding_bag's number for that mode.


@formula(
    "embedding index _unsafe_index _unsafe_masked_index index_select gather take masked_select",
    "free: it reads the indices and the elements that they name",
)
def lookup(table: Tensor, *indices: Any, out: Tensor) -> Cost:
    return with_bytes(work(), reads=tensors_in(*indices), writes=out, extra=size(out) * table.element_size())


@formula("repeat_interleave", "free: it makes indices")
def repeat_interleave() -> Cost:
    return work()


def _scattered(target: Tensor, out: Tensor, touched: int, ops_each: int, *sources: Any) -> Cost:
    """Return the cost of updating ``touched`` elements. Unless in place, the whole target is copied too."""
    if out is target:
        traffic = touched * target.element_size() * (2 if ops_each else 1)
    else:
        traffic = distinct_bytes(target) + distinct_bytes(out)
    return with_bytes(work(touched * ops_each), reads=sources, extra=traffic)


@formula(
    "index_put _index_put_impl _unsafe_index_put",
    "free, or one addition for each element put if it accumulates",
    by_shape=False,
)
def index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool, *, out: Tensor
) -> Cost:
    return _scattered(x, out, _indexed_elements(x, indices), int(accumulate), indices, values)


@formula("_unsafe_masked_index_put_accumulate", "one addition for each element put", by_shape=False)
def masked_index_put(
    x: Tensor, mask: Tensor, indices: Sequence[Tensor | None], values: Tensor, *, out: Tensor
) -> Cost:
    return _scattered(x, out, _indexed_elements(x, indices), 1, mask, indices, values)


def _indexed_elements(x: Tensor, indices: Sequence[Tensor | None]) -> int:
    """Return the size of ``x[indices]``. A mask with no values is taken to be all true."""
    shapes: list[Sequence[int]] = []
    kept, dim = 1, 0
    for index in indices:
        if index is None:
            kept *= x.size(dim)
            dim += 1
        elif index.dtype in (torch.bool, torch.uint8):
            shapes.append([int(index.count_nonzero()) if has_values(index) else index.numel()])
            dim += index.dim()
        else:
            shapes.append(index.shape)
            dim += 1
    return kept * math.prod(torch.broadcast_shapes(*shapes)) * math.prod(x.shape[dim:])


@formula("put", "free, or one addition for each element put if it accumulates")
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool, *, out: Tensor) -> Cost:
    return _scattered(x, out, index.numel(), int(accumulate), index, source)


@formula("scatter scatter_reduce", "free, or one operation for each index if it reduces; a mean then divides")
def scatter(
    x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str | None = None, out: Tensor
) -> Cost:
    divisions = work(size(out) if reduce == "mean" else 0)
    updates = _scattered(x, out, index.numel(), count_given(reduce), index, _part_read(source, index))
    return updates + divisions


@formula("scatter_add", "one addition for each index")
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, out: Tensor) -> Cost:
    return _scattered(x, out, index.numel(), 1, index, _part_read(source, index))


def _part_read(source: Any, index: Tensor) -> Any:
    """Return the part of a scatter's source that is read, as the source may be larger than the index."""
    is_larger = isinstance(source, Tensor) and source.dim() == index.dim() and source.shape != index.shape
    return source[tuple(map(slice, index.shape))] if is_larger else source


@formula(
    "index_add index_reduce", "one operation for each source element, 2 if alpha isn't 1; a mean then divides"
)
def index_add(
    x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Factor = 1, reduce: str = "", out: Tensor
) -> Cost:
    divisions = work(size(out) if reduce == "mean" else 0)
    return _scattered(x, out, source.numel(), 1 + differs(alpha, 1, -1), index, source) + divisions


@formula("index_copy index_fill", "free: it writes the slices that the indices name")
def index_copy(x: Tensor, dim: int, index: Tensor, source: Any, *, out: Tensor) -> Cost:
    slice_size = x.numel() // max(x.size(dim), 1) if x.dim() else 1
    return _scattered(x, out, index.numel() * slice_size, 0, index, source)


@formula(
    "embedding_dense_backward", "one addition for each element of the gradient, and a division if scaled"
)
def embedding_backward(grad: Tensor, *, scale_grad_by_freq: bool) -> Cost:
    return work(size(grad) * (1 + scale_grad_by_freq))


@formula("embedding_renorm", "for each row taken: its norm, a comparison, a division and a scaling")
def embedding_renorm(table: Tensor, indices: Tensor, max_norm: float, p: float) -> Cost:
    rows, values = indices.numel(), indices.numel() * table.size(1)
    cost = norm_of(values, rows, p) + work(2 * rows + values)
    return with_bytes(cost, reads=indices, extra=2 * values * table.element_size())


@formula(
    "_embedding_bag _embedding_bag_forward_only",
    "for each bag of n rows, n - 1 operations for each column, with a division for a mean and n products "
    "if weighted",
)
def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    *,
    mode: int,
    per_sample_weights: Tensor | None,
    out: Results,
) -> Cost:
    values, results = indices.numel() * table.size(1), size(first_tensor(out))
    ops = reduction_steps(values, results) + values * count_given(per_sample_weights)
    if mode == _MEAN:
        ops += results
    reads = [indices, offsets, per_sample_weights]
    return with_bytes(work(ops), reads=reads, writes=first_tensor(out), extra=values * table.element_size())


@formula(
    "_embedding_bag_backward _embedding_bag_dense_backward",
    "one addition for each element of each row taken, and a scaling for a mean or weights",
)
def embedding_bag_backward(
    grad: Tensor, indices: Tensor, *, mode: int, per_sample_weights: Tensor | None
) -> Cost:
    return work(indices.numel() * grad.size(1) * (1 + (mode == _MEAN) + count_given(per_sample_weights)))


@formula(
    "_embedding_bag_per_sample_weights_backward",
    "a product and an addition for each element of each row taken",
)
def embedding_bag_weights_backward(grad: Tensor, table: Tensor, indices: Tensor, *, out: Tensor) -> Cost:
    values = indices.numel() * grad.size(1)
    cost = work(values + reduction_steps(values, indices.numel()))
    return with_bytes(cost, reads=[grad, indices], writes=out, extra=values * table.element_size())
