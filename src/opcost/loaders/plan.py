"""Setting a model up to train or serve: quantised weights, LoRA, checkpointing, sharding and autocast."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping
from functools import partial, wraps
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from opcost.counting.plan import Plan
from opcost.errors import OpcostError
from opcost.loaders import lora
from opcost.loaders.blocks import repeated_blocks
from opcost.loaders.huggingface.chunked_loss import chunk_loss
from opcost.loaders.optimizers import optimizer_named, steady_optimizer
from opcost.loaders.options import flag
from opcost.loaders.quantization import packing
from opcost.loaders.quantization.formats import of_bits
from opcost.loaders.sharding.cluster import Cluster
from opcost.loaders.sharding.experts import split_experts
from opcost.loaders.sharding.tensors import split_layers, whole_layers, whole_layers_note
from opcost.loaders.workload import Request, Workload
from opcost.reports import units
from opcost.reports.interface import Report

_OPTIONS = ("weight_bits", "lora", "checkpointing", "autocast", "optimizer", "tp", "ep", "fsdp")
_ValueT = TypeVar("_ValueT")


def apply(workload: Workload, request: Request) -> None:
    """Change the model as the options ask, with a note for each change."""
    model = workload.model
    if not isinstance(model, nn.Module):
        if asked := [name for name in _OPTIONS if getattr(request, name)]:
            raise OpcostError(f"{flag(asked[0])} needs a module, and the model is a function")
        return
    plan, cluster = Plan(cache_dtype=_cache_dtype(workload, request)), Cluster.of(request)
    formats = _formats(model, workload, request)
    left_whole = _split(model, workload, request, cluster, plan) if request.is_sharded else []
    if request.lora:
        workload.notes.append(lora.add_adapters(model, request))
        workload.remarks.append(lora.bypassed_adapters)
    plan.whole_layers = _by_name(model, dict.fromkeys(left_whole, cluster.tensor))
    packed = packing.pack(model, formats)
    dtypes = {layer.module: form.dtype for layer, form in formats.items() if form.dtype}
    plan.narrow_dtypes = _by_name(model, dtypes)
    if request.checkpointing:
        workload.notes.append(_checkpoint(model))
    if request.chunked_loss:
        chunk_loss(workload)
    if request.fsdp:
        from opcost.loaders.sharding import fsdp  # torch.distributed's parts take a second to import.

        workload.notes.append(fsdp.shard(model, cluster, request.autocast, packed, plan))
    elif request.autocast:  # FSDP has mixed precision of its own.
        workload.notes.append(_autocast(model, request.autocast))
    if request.optimizer:
        with plan.cluster():
            plan.optimizer = steady_optimizer(optimizer_named(request.optimizer), model)
    plan.size_notes = tuple(workload.size_notes)
    plan.attach_to(model)
    if workload.prefill:
        workload.prefill()


def _by_name(model: nn.Module, values: Mapping[nn.Module, _ValueT]) -> dict[str, _ValueT]:
    """Key some modules' values by the names that the modules have now. Adapters change those names."""
    return {name: values[module] for name, module in model.named_modules() if module in values}


def _cache_dtype(workload: Workload, request: Request) -> str | None:
    """Return the dtype that the option or the config gives the cache, if it isn't the model's."""
    if request.cache_dtype:
        workload.remarks.append(_unused_cache_dtype)
        return request.cache_dtype
    is_served = not (request.timed or request.backward)
    return workload.quantization.cache_dtype if workload.quantization and is_served else None


def _unused_cache_dtype(report: Report) -> list[str]:
    if report.cache and report.cache.layers:
        return []
    return ["The model returned no cache of keys and values, so --cache-dtype changes nothing."]


def _formats(model: nn.Module, workload: Workload, request: Request) -> packing.Formats:
    """Choose the weights' formats as ``--weight-bits`` or the config asks, with a note on their size."""
    scheme = of_bits(request.weight_bits) if request.weight_bits else workload.quantization
    if scheme is None:
        return {}
    if request.weight_bits and (request.timed or request.pretrained):
        raise OpcostError(
            "--weight-bits sizes weights for a count, and runs no quantised kernel; leave it out"
        )
    if request.timed or (request.backward and not request.lora):
        why = "a profile times random weights" if request.timed else "they can't be trained without --lora"
        workload.size_notes.append(f"The config's {scheme.name} weights count at their full size, as {why}.")
        return {}
    formats = packing.formats_of(model, scheme)
    workload.size_notes.append(packing.describe(formats, scheme))
    return formats


def _split(
    model: nn.Module, workload: Workload, request: Request, cluster: Cluster, plan: Plan
) -> list[nn.Module]:
    """Leave the model with one rank's part of its layers and experts. Return the layers that stay whole."""
    plan.ranks, plan.data_ranks, plan.expert_batches = cluster.ranks, cluster.data, cluster.expert_batches
    workload.notes.append(
        f"The figures are those of one rank of {cluster.ranks:,}, and the input is that rank's."
    )
    if not (request.tp or request.ep):
        return []
    whole, shapes = model, _shapes(model)
    if request.lora:  # The adapters go on the split layers, and the report has the whole model's.
        whole = copy.deepcopy(model)
        lora.add_adapters(whole, request)
    plan.whole_shapes = _shapes(whole)
    if request.tp:
        workload.notes += split_layers(model, cluster.tensor, plan)
    workload.notes += split_experts(model, cluster)
    if request.backward and cluster.data > 1 and not request.fsdp:
        workload.notes.append("Averaging gradients over the batches isn't counted. --fsdp adds it.")
    layers = whole_layers(model, shapes) if cluster.tensor > 1 else {}
    workload.size_notes += whole_layers_note(model, layers)
    return list(layers.values())


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in model.named_parameters()}


def _checkpoint(model: Any) -> str:
    """Turn on activation checkpointing for each layer or repeated block, and return a note."""
    if getattr(model, "supports_gradient_checkpointing", False):  # transformers
        with warnings.catch_warnings():  # Most releases lack the method's newer name.
            warnings.filterwarnings("ignore", ".*is deprecated")
            model.gradient_checkpointing_enable({"use_reentrant": False})
    elif getattr(model, "_supports_gradient_checkpointing", False):  # diffusers
        model.enable_gradient_checkpointing()
    elif blocks := repeated_blocks(model):
        for block in blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        return f"Checkpointing recomputes {units.plural(len(blocks), 'block')} in the backward pass."
    else:
        raise OpcostError("--checkpointing found no list of repeated blocks in the model; leave it out")
    return "Checkpointing recomputes each layer in the backward pass."


def _autocast(model: nn.Module, dtype: torch.dtype) -> str:
    """Wrap the model's ``forward`` in autocast, and return a note."""
    device = next(model.parameters(), torch.empty(0)).device.type
    forward = model.forward

    @wraps(forward)
    def mixed(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast("cpu" if device == "meta" else device, dtype):
            return forward(*args, **kwargs)

    model.forward = mixed
    return f"The forward pass runs under autocast to {str(dtype).removeprefix('torch.')}."
