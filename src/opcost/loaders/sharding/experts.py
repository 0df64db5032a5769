"""Splitting experts over ranks: whole experts under ``--ep``, or slices of each under ``--tp``."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from opcost.compiler.layout import ceil_div
from opcost.errors import OpcostError
from opcost.loaders.blocks import stacked_experts
from opcost.loaders.sharding import exchange
from opcost.loaders.sharding.cluster import Cluster


def split_experts(model: nn.Module, cluster: Cluster) -> list[str]:
    """Give each set of stacked experts this rank's part, and return a note on expert parallelism."""
    found = [module for module in model.modules() if stacked_experts(module)]
    if cluster.expert > 1 and not found:
        raise OpcostError(f"--ep found no stacked experts in {type(model).__name__}; leave it out")
    for experts in found:
        _slice_width(experts, cluster.expert_slices)
        if cluster.expert > 1:
            _keep_own_experts(experts, cluster.expert)
        experts.forward = partial(_run, experts.forward, experts, cluster)
    if cluster.expert == 1:
        return []
    note = f"Each rank has 1/{cluster.expert:,} of the experts, and an equal share of their tokens."
    if cluster.expert_batches > 1:
        note += f" They serve {cluster.expert_batches:,} batches, which exchange tokens."
    return [note]


def _slice_width(experts: nn.Module, ranks: int) -> None:
    """Give this rank a slice of every expert's inner width, as for an MLP."""
    for name, is_transposed in stacked_experts(experts).items():
        is_last = name.startswith(("down", "w2", "output"))
        axis = 1 if is_last == is_transposed else 2
        size = getattr(experts, name).size(axis)
        if size % (ranks * (2 if name.startswith("gate_up") else 1)):
            raise OpcostError(
                f"{ranks} tensor-parallel ranks don't divide the experts' inner width; try --ep"
            )
        exchange.resize(experts, name, axis, size // ranks)
        if not is_last:
            exchange.resize(experts, f"{name}_bias", 1, size // ranks)


def _keep_own_experts(experts: Any, ranks: int) -> None:
    count = getattr(experts, next(iter(stacked_experts(experts)))).size(0)
    if count % ranks:
        raise OpcostError(f"--ep {ranks} doesn't divide the model's {count} experts")
    for name, weight in list(experts.named_parameters(recurse=False)):
        if weight.dim() > 1:
            exchange.resize(experts, name, 0, count // ranks)
    experts.num_experts = count // ranks


def _run(
    own: Callable[..., Tensor], experts: Any, cluster: Cluster, hidden: Tensor, *routing: Any, **named: Any
) -> Tensor:
    """Run this rank's part of the experts, with the collectives that bring its tokens and join results."""
    hidden = exchange.shared(hidden, cluster.tensor)
    if cluster.expert == 1:
        return exchange.summed(own(hidden, *routing, **named), cluster.tensor)
    routing = inspect.signature(own).bind(hidden, *routing, **named).args[1:]
    if not routing:  # Every expert takes every token, in a block of rows of its own.
        rows = hidden.size(0) // cluster.expert
        sent = exchange.swapped(hidden[:rows].repeat(cluster.expert_batches, 1), cluster.expert_batches)
        part = exchange.swapped(own(sent), cluster.expert_batches)[:rows]
        return exchange.summed(part, cluster.tensor).repeat(cluster.expert, 1)
    choices, weights = routing
    # A row is one token for one expert. The ranks that share a batch each take the rows of their own experts.
    rows = ceil_div(choices.numel(), min(cluster.tensor, cluster.expert))
    order = torch.arange(rows, device=hidden.device)
    tokens = order % hidden.size(0)
    received = exchange.swapped(hidden[tokens], cluster.expert_batches)
    part = own(received, (order % experts.num_experts)[:, None], weights.reshape(-1, 1)[:rows])
    part = exchange.swapped(part, cluster.expert_batches)
    return exchange.summed(torch.zeros_like(hidden).index_add(0, tokens, part), cluster.tensor)
