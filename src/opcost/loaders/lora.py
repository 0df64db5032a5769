"""Adding LoRA adapters with peft, to linear layers and to stacked experts.

An adapter doesn't run if a module reads its layer's weight directly, as ``nn.MultiheadAttention`` does. For
stacked experts, peft adds the adapters to a copy of the weights in every pass, which shows in the peak. The
report has a note for each case.
"""

from __future__ import annotations

import logging
import re
import warnings
from collections.abc import Sequence
from contextlib import ExitStack

from torch import nn

from opcost.errors import OpcostError
from opcost.loaders.blocks import is_linear, output_head, parts_of, stacked_experts
from opcost.loaders.failures import cause, suggest
from opcost.loaders.hub_guard import without_hub_kernels
from opcost.loaders.packages import require
from opcost.loaders.workload import Request
from opcost.reports import units
from opcost.reports.interface import Report
from opcost.torch_private.patching import patched

_KERNEL_LOGGER = "bitsandbytes.backends.cpu.ops"


def add_adapters(model: nn.Module, request: Request) -> str:
    """Add adapters to the layers that the request names, or else to all but the head, and return a note."""
    rank, targets = request.lora or 0, request.lora_targets
    layers, experts = _targeted(model, targets)
    # A fused matrix gets the adapters of the layers that it stands for, side by side.
    ranks = {name: rank * parts for name, parts in experts.items() if parts > 1}
    options = {"target_parameters": list(experts), "rank_pattern": ranks} if experts else {}
    try:
        with warnings.catch_warnings(), ExitStack() as stack:
            if not request.trust_remote_code:  # peft imports bitsandbytes, which then fetches a kernel.
                stack.enter_context(without_hub_kernels())
                stack.enter_context(patched(logging.getLogger(_KERNEL_LOGGER), "disabled", True))
            peft = require("peft", "--lora needs")
            stack.enter_context(next(model.parameters()).device)  # Or peft makes adapters on the CPU first.
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it itself, for GPT-2's layers.
            warnings.filterwarnings("ignore", "Unsupported layer type")  # Older ones say so of experts.
            # peft changes the model in place. Its wrapper is left out, so that modules keep their names.
            peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=layers, **options))
    except ValueError as error:
        raise OpcostError(f"peft can't add LoRA to this model ({cause(error)}); leave out --lora") from error
    model.train(request.backward)
    where = ", ".join(targets) if targets else "every linear layer but a language model's head"
    note = f"LoRA of rank {rank} is on {where}. The rest is frozen."
    if experts:
        note += " Each expert has adapters, which peft adds to a copy of the experts' weights in every pass."
    return note


def _targeted(model: nn.Module, targets: Sequence[str]) -> tuple[list[str], dict[str, int]]:
    """Return the linear layers to adapt, and the stacked experts with how many layers each stands for."""
    head = output_head(model)
    known: set[str] = set()
    unused = set(targets)

    def is_target(*names: str) -> bool:
        known.update(name.rpartition(".")[2] for name in names)
        found = {target for target in targets for name in names if f".{name}".endswith(f".{target}")}
        unused.difference_update(found)
        return bool(found) or not targets

    layers, experts = [], {}
    for path, module in model.named_modules():
        if is_linear(module) and is_target(path) and (targets or module is not head):
            layers.append(path)
        for name in stacked_experts(module):
            parts = [is_target(path, f"{path}.{name}", f"{path}.{part}") for part in parts_of(name)]
            if any(parts):
                experts[f"{path}.{name}"] = sum(parts)
    if unused:
        target = min(unused)
        names = sorted(name for name in known if not re.fullmatch(r"\d*", name))
        fix = suggest(target, names, f"it has {', '.join(names) or 'none'}")
        raise OpcostError(f"--lora-targets: the model has no linear layer {target!r}; {fix}")
    if not (layers or experts):
        raise OpcostError("the model has no linear layer to put LoRA on; leave out --lora")
    return layers, experts


def bypassed_adapters(report: Report) -> list[str]:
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
