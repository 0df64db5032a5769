"""Setting a model up to train or serve: quantised weights, LoRA, checkpointing, sharding and autocast."""

from __future__ import annotations

import warnings
from functools import partial, wraps
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from opcost.errors import OpcostError
from opcost.loaders import quantization
from opcost.loaders.blocks import repeated_blocks
from opcost.loaders.failures import cause
from opcost.loaders.options import flag
from opcost.loaders.workload import Request, Workload, require
from opcost.reports import Report, units

_OPTIONS = ("weight_bits", "lora", "checkpointing", "autocast", "tp", "fsdp")


def apply(workload: Workload, request: Request) -> None:
    """Change the model as the options ask, with a note for each change."""
    model = workload.model
    if not isinstance(model, nn.Module):
        if asked := [name for name in _OPTIONS if getattr(request, name)]:
            raise OpcostError(f"{flag(asked[0])} needs a module, and the model is a function")
        return
    _quantize(model, workload, request)
    if request.lora:
        workload.notes.append(_add_adapters(model, request.lora, request.backward))
        workload.remarks.append(_bypassed_adapters)
    if request.checkpointing:
        workload.notes.append(_checkpoint(model))
    if request.tp or request.fsdp:
        from opcost.loaders import sharding  # torch.distributed's parts take a second to import.

        workload.notes += sharding.split(model, request)
    if request.autocast and not request.fsdp:  # FSDP has mixed precision of its own.
        workload.notes.append(_autocast(model, request.autocast))
    if workload.prefill:
        workload.prefill()


def _quantize(model: nn.Module, workload: Workload, request: Request) -> None:
    """Shrink the weights as ``--weight-bits`` or the config asks, or add a note on why they
    stay full size.
    """
    form = quantization.of_bits(request.weight_bits) if request.weight_bits else workload.quantization
    if form is None:
        return
    if request.weight_bits and (request.timed or request.pretrained):
        raise OpcostError(
            "--weight-bits sizes weights for a count, and runs no quantised kernel; leave it out"
        )
    obstacles = {
        "a profile times random weights": request.timed,
        "quantised weights can't be trained without --lora": request.backward and not request.lora,
        "opcost doesn't shard quantised weights": request.fsdp or request.tp,
    }
    if why := next((why for why, holds in obstacles.items() if holds), None):
        workload.notes.append(f"The config's {form.name} weights count at their full size, as {why}.")
    else:
        workload.notes.append(quantization.quantize(model, form))


def _add_adapters(model: nn.Module, rank: int, training: bool) -> str:
    """Add LoRA adapters to the linear layers with peft, and return a note."""
    peft = require("peft", "--lora")
    try:
        with warnings.catch_warnings():  # peft sets this option itself, for GPT-2's transposed layers.
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            # peft changes the model in place. Its wrapper is left out, so that modules keep their names.
            peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))
    except ValueError as error:
        raise OpcostError(f"peft can't add LoRA to this model ({cause(error)}); leave out --lora") from error
    model.train(training)
    return f"LoRA of rank {rank} is on every linear layer but a language model's head. The rest is frozen."


def _bypassed_adapters(report: Report) -> list[str]:
    """Return a note on adapters that never ran, as when `nn.MultiheadAttention` reads a weight directly."""
    modules = report.modules
    layers = (name.removesuffix(".lora_A") for name in modules if name.endswith(".lora_A"))
    bypassed = [name for name in layers if not modules[name].calls and modules[name.rpartition(".")[0]].calls]
    if not bypassed:
        return []
    return [
        f"The model doesn't call {units.plural(len(bypassed), 'layer')} with LoRA, such as {bypassed[0]}. "
        "Adapters there count as trainable, but do no work and get no gradient."
    ]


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
