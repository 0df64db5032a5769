"""Sharding a model's parameters by FSDP2, and its quantised weights in the same way.

``--autocast`` sets FSDP's mixed precision: weights are gathered in that dtype, and gradients are reduced in
float32.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from opcost.compiler.layout import ceil_div
from opcost.counting.plan import Plan
from opcost.loaders.blocks import repeated_blocks, stacked_experts
from opcost.loaders.sharding.cluster import Cluster
from opcost.runtime.tensors import named_tensors, on_gradient
from opcost.torch_private import fake_ranks


def shard(
    model: nn.Module, cluster: Cluster, dtype: torch.dtype | None, packed: list[nn.Parameter], plan: Plan
) -> str:
    """Shard each block over the data-parallel ranks, and return a note. Weights are gathered in ``dtype``."""
    plan.cluster = partial(_meshes, cluster)
    policy = MixedPrecisionPolicy(dtype, torch.float32 if dtype else None)
    blocks = repeated_blocks(model)
    # Experts that are spread over several batches' ranks have fewer ranks left to be sharded over.
    spread = [module for module in model.modules() if cluster.expert_batches > 1 and stacked_experts(module)]
    with _meshes(cluster) as (whole, rest):
        for module in (*spread, *blocks, model):
            mesh = rest if module in spread else whole
            fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=set(packed))
    if packed:
        ranks = {weight: rest.size() for module in spread for weight in module.parameters()}
        shards = _QuantisedShards(blocks, {weight: ranks.get(weight, cluster.data) for weight in packed})
        plan.cluster = partial(shards.released_after, plan.cluster)
    note = f"FSDP2 shards each block over {cluster.data:,} ranks."
    if dtype:
        note += (
            f" Weights are gathered in {str(dtype).removeprefix('torch.')}, and gradients reduced in float32."
        )
    return note


@contextmanager
def _meshes(cluster: Cluster) -> Iterator[tuple[DeviceMesh, DeviceMesh]]:
    """Act as one of the data-parallel ranks. Yield their mesh, and that of those with the same experts."""
    with fake_ranks.fake_ranks(cluster.data), warnings.catch_warnings():
        # Nothing here changes the model's output in place, which is what FSDP2 warns against.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        shape = cluster.expert_batches, cluster.data // cluster.expert_batches
        grid = init_device_mesh("cpu", shape, mesh_dim_names=("experts", "rest"))
        yield init_device_mesh("cpu", (cluster.data,)), grid["rest"]


class _QuantisedShards:
    """The blocks' quantised weights, of which a rank keeps a shard, and gathers one block's at a time.

    FSDP2 would gather them by their shapes, at their full size.
    """

    def __init__(self, blocks: list[nn.Module], ranks: dict[nn.Parameter, int]) -> None:
        self._gathered: nn.Module | None = None
        self._weights: dict[nn.Module, list[tuple[torch.UntypedStorage, Tensor, int]]] = {}
        for block in blocks:
            self._weights[block] = []
            for weight in block.parameters():
                if weight in ranks:
                    storage = weight.untyped_storage()
                    part = torch.empty(
                        ceil_div(storage.nbytes(), ranks[weight]), dtype=torch.uint8, device="meta"
                    )
                    block.register_buffer(f"shard_{len(self._weights[block])}", part, persistent=False)
                    self._weights[block].append((storage, part, ranks[weight]))
                    storage.resize_(0)
            block.register_forward_pre_hook(self._gather)
            block.register_forward_hook(self._gather_for_backward)

    @contextmanager
    def released_after(self, cluster: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
        """Run in a cluster, and leave no block gathered, so that each count starts as the first does."""
        try:
            with cluster():
                yield
        finally:
            self._release()

    def _release(self) -> None:
        if self._gathered is not None:
            for storage, *_ in self._weights[self._gathered]:
                storage.resize_(0)
        self._gathered = None

    def _gather(self, block: nn.Module, _: object) -> None:
        if block is self._gathered:
            return
        with torch.profiler.record_function("gather"):  # A count looks for freed storages after a range.
            self._release()
        for storage, part, ranks in self._weights[block]:
            fake_ranks.all_gather(part, ranks)
            storage.resize_(part.numel() * ranks)
        self._gathered = block

    def _gather_for_backward(self, block: nn.Module, args: object, output: object) -> None:
        for _, tensor in named_tensors(output):
            if tensor.requires_grad:
                on_gradient(tensor, partial(self._gather, block))
