"""Sharding a model by tensor parallelism and FSDP2, as rank 0 of a fake process group."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from opcost.errors import OpcostError
from opcost.loaders import limits
from opcost.loaders.blocks import repeated_blocks
from opcost.loaders.workload import Request
from opcost.torch_private.fake_ranks import fake_ranks

_HEADS = ("num_attention_heads", "num_key_value_heads")


@contextmanager
def ranks(request: Request) -> Iterator[Request]:
    """Act as rank 0 of the ranks that ``--fsdp`` and ``--tp`` need, and yield the request moved to meta."""
    size = (request.fsdp or 1) * (request.tp or 1)
    if size > limits.RANKS:
        raise OpcostError(f"--fsdp and --tp need {size:,} ranks, and the limit is {limits.RANKS:,}")
    if request.pretrained or (request.device and not request.on_meta):
        raise OpcostError("--fsdp and --tp count on meta tensors; leave out --device and --pretrained")
    with fake_ranks(size), warnings.catch_warnings():
        # Nothing here changes the model's output in place, which is what FSDP2 warns against.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        yield replace(request, device=torch.device("meta"))


def split(model: nn.Module, request: Request) -> list[str]:
    """Shard a model as requested, and return notes that say how. Call this inside `ranks`."""
    mesh = init_device_mesh("cpu", (request.fsdp or 1, request.tp or 1), mesh_dim_names=("data", "tensor"))
    notes = [f"The figures are those of one rank of {dist.get_world_size():,}, and the input is that rank's."]
    if request.tp:
        notes.append(_split_tensors(model, mesh["tensor"]))
    if request.fsdp:
        policy = MixedPrecisionPolicy(request.autocast, torch.float32 if request.autocast else None)
        for module in (*repeated_blocks(model), model):
            fully_shard(module, mesh=mesh["data"], mp_policy=policy)
        dtype = str(request.autocast).removeprefix("torch.")
        mixed = f" Weights are gathered in {dtype}, and gradients reduced in float32." * bool(
            request.autocast
        )
        notes.append(f"FSDP2 shards each block over {request.fsdp:,} ranks.{mixed}")
    return notes


def _split_tensors(model: Any, mesh: DeviceMesh) -> str:
    """Split the linear layers that transformers' own plan names, and each expert's inner width."""
    plan = getattr(model, "tp_plan", None) or {}
    linears = {
        path: style
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear)
        for pattern, style in plan.items()
        if fnmatchcase(path, pattern) and "wise" in style
    }
    layers = {path: style for path, style in linears.items() if "." in path}
    if not layers:
        raise OpcostError(
            f"transformers has no tensor-parallel plan for {type(model).__name__}; leave out --tp"
        )
    text = model.config.get_text_config(decoder=True)
    for key in _HEADS:
        if (heads := getattr(text, key, None)) and heads % mesh.size():
            raise OpcostError(f"--tp {mesh.size()} doesn't divide the config's {key} of {heads}")
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    for path, style in linears.items():
        layer = model.get_submodule(path)
        if id(layer.weight) not in embeddings:  # A tied head stays whole, with its table.
            parallelize_module(layer, mesh, _style(style), src_data_rank=None)
    for module in model.modules():
        if all(
            getattr(getattr(module, name, None), "ndim", 0) == 3 for name in ("gate_up_proj", "down_proj")
        ):
            _split_experts(module, mesh)
    if mesh.size() == 1:
        return "With one tensor-parallel rank, every layer stays whole."
    return (
        f"Linear layers and experts are split {mesh.size():,} ways, by transformers' plan. The rest is whole."
    )


def _style(name: str) -> ColwiseParallel | RowwiseParallel:
    """Return the parallel style for a name in transformers' plan."""
    # These styles gather the activations that would be sharded.
    is_whole = name.endswith(("_rep", "gather_output", "split_input"))
    layout = Replicate() if is_whole else None
    return (
        ColwiseParallel(output_layouts=layout) if "colwise" in name else RowwiseParallel(input_layouts=layout)
    )


def _split_experts(experts: Any, mesh: DeviceMesh) -> None:
    """Give each rank a slice of every expert's inner width, and sum the ranks' outputs as for a split MLP."""
    is_transposed = getattr(experts, "is_transposed", False)
    axes = {"gate_up_proj": 1 + is_transposed, "gate_up_proj_bias": 1, "down_proj": 2 - is_transposed}
    axes = {name: axis for name, axis in axes.items() if getattr(experts, name, None) is not None}
    for name, axis in axes.items():
        weight = getattr(experts, name)
        shards = distribute_tensor(weight, mesh, [Shard(axis)], src_data_rank=None)
        setattr(experts, name, nn.Parameter(shards, weight.requires_grad))
    whole = experts.forward

    def forward(hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        hidden = DTensor.from_local(hidden, mesh, [Replicate()]).to_local(grad_placements=[Partial()])
        vars(experts).update({name: getattr(experts, name).to_local() for name in axes})
        try:
            part = whole(hidden, *args, **kwargs)
        finally:
            for name in axes:
                del vars(experts)[name]
        return DTensor.from_local(part, mesh, [Partial()]).redistribute(mesh, [Replicate()]).to_local()

    experts.forward = forward
