"""Finding the parts of a model that planning options act on: repeated blocks, linear layers and experts."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

from torch import nn

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the outermost modules that have weights and share a list with another module of their class."""
    blocks: list[nn.Module] = []
    pending = [model]
    for module in pending:
        children = [child for child in module.children() if any(True for _ in child.parameters())]
        kinds = Counter(map(type, children)) if isinstance(module, nn.ModuleList | nn.Sequential) else {}
        for child in children:
            is_repeated = kinds.get(type(child), 0) > 1 and not isinstance(child, nn.ModuleList)
            if is_repeated:
                blocks.append(child)
            else:
                pending.append(child)
    return list(dict.fromkeys(blocks))


def recurrent_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Return, by name, the linear attention and state-space layers of a model from transformers."""
    kinds = getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ()
    indices = {index for index, kind in enumerate(kinds) if kind == "linear_attention"}
    return {
        path: module
        for path, module in model.named_modules()
        if getattr(module, "layer_idx", None) in indices
        and any(isinstance(child, nn.Conv1d) for child in module.children())
    }


def output_head(model: Any) -> nn.Module | None:
    """Return the layer that makes a language model's logits, if the model says which that is."""
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


def is_linear(module: nn.Module) -> bool:
    """Return whether a module is a linear layer. Conv1D is transformers' transposed one."""
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def parts_of(name: str) -> tuple[str, ...]:
    """Name the linear layers of one expert that a stacked parameter stands for."""
    return ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)


def stacked_experts(module: nn.Module) -> dict[str, bool]:
    """Name a module's parameters that stack experts' matrices, each with whether its inputs come first."""
    if "Experts" not in type(module).__name__:
        return {}
    stacks = {name: weight for name, weight in module.named_parameters(recurse=False) if weight.dim() == 3}
    is_transposed = getattr(module, "is_transposed", None)
    if is_transposed is None and stacks.keys() == {"gate_up_proj", "down_proj"}:
        is_transposed = stacks["gate_up_proj"].size(2) == 2 * stacks["down_proj"].size(1)
    return dict.fromkeys(stacks, bool(is_transposed))
