"""Tensor parallelism: each rank has some of attention's heads and a slice of each MLP's inner width.

Norms and untied embeddings stay whole, as do the layers that transformers' plan leaves out. Those are whole
in memory and in the count, but the bound for any code divides their work among the ranks. Every rank holds
the whole cache of latent attention, and its share of a recurrent layer's state.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from opcost.counting.plan import Plan
from opcost.errors import OpcostError
from opcost.loaders.blocks import recurrent_layers, stacked_experts
from opcost.loaders.sharding import exchange
from opcost.reports import units

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_ATTENTION = {"q_proj": "colwise", "k_proj": "colwise", "v_proj": "colwise", "o_proj": "rowwise"}
_WHOLE_ACTIVATIONS = ("_rep", "gather_output", "split_input")  # These styles gather what they would split.
_NOTABLE_SHARE = 0.05
_HEAD_COUNTS = ("num_heads", "num_attention_heads")


def split_layers(model: PreTrainedModel, ranks: int, plan: Plan) -> list[str]:
    """Split the linear layers that transformers' plan names, and attention's. Return notes that say how."""
    styles = _styles(model)
    if not (any("." in path for path in styles) or any(map(stacked_experts, model.modules()))):
        raise OpcostError(
            f"transformers has no tensor-parallel plan for {type(model).__name__}; leave out --tp"
        )
    if ranks == 1:
        return ["With one tensor-parallel rank, every layer stays whole."]
    heads = getattr(model.config.get_text_config(decoder=True), "num_attention_heads", None)
    if isinstance(heads, int) and heads % ranks:
        raise OpcostError(f"--tp {ranks} doesn't divide the config's num_attention_heads of {heads}")
    tables = {id(module.weight): module for module in model.modules() if isinstance(module, nn.Embedding)}
    groups: dict[str, dict[str, str]] = {}
    for path, style in styles.items():
        parent, _, name = path.rpartition(".")
        groups.setdefault(parent, {})[name] = style
    copies = 1
    for path, own in groups.items():
        module = model.get_submodule(path)
        copies = max(copies, _split_group(module, own, ranks, tables))
        if hasattr(module, "layer_idx") and all(style.endswith(_WHOLE_ACTIVATIONS) for style in own.values()):
            plan.unsplit_heads[path] = ranks
    plan.unsplit_heads |= {path: ranks for path in recurrent_layers(model) if path not in groups}
    notes = [f"Linear layers and experts are split {ranks:,} ways, by transformers' plan."]
    if copies > 1:
        notes.append(f"There are fewer key-value heads than ranks, so up to {copies:,} ranks hold each one.")
    return notes


def whole_layers(model: nn.Module, shapes: Mapping[str, torch.Size]) -> dict[str, nn.Linear]:
    """Return the linear layers that still have their ``shapes``, by name."""
    return {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear) and module.weight.shape == shapes.get(f"{path}.weight")
    }


def whole_layers_note(model: nn.Module, layers: Mapping[str, nn.Linear]) -> list[str]:
    """Return a note if the layers that stay whole are a large part of the weights."""
    whole: Counter[str] = Counter()
    for path, layer in layers.items():
        whole[path.rpartition(".")[2]] += layer.weight.numel()
    if whole.total() < _NOTABLE_SHARE * sum(weight.numel() for weight in model.parameters()):
        return []
    return [
        f"transformers' plan leaves {units.parameters(whole.total())} weights of linear layers whole, "
        f"such as {whole.most_common(1)[0][0]}. An engine that splits them too needs less memory."
    ]


def _styles(model: nn.Module) -> dict[str, str]:
    """Return how to split each linear layer. The usual attention is split even if the plan omits it."""
    plan = {
        pattern: style
        for pattern, style in (getattr(model, "tp_plan", None) or {}).items()
        if "wise" in style
    }
    if not plan:
        return {}
    linears = [path for path, module in model.named_modules() if isinstance(module, nn.Linear)]
    styles = {
        path: style for path in linears for pattern, style in plan.items() if fnmatchcase(path, pattern)
    }
    for path, module in model.named_modules():
        children = dict(module.named_children())
        is_usual = children.keys() == _ATTENTION.keys() and hasattr(module, "num_key_value_groups")
        if is_usual and f"{path}.q_proj" not in styles and getattr(module, "is_causal", False):
            styles |= {f"{path}.{name}": style for name, style in _ATTENTION.items()}
    return styles


def _split_group(
    parent: nn.Module, styles: dict[str, str], ranks: int, tables: dict[int, nn.Embedding]
) -> int:
    """Split the layers of one module, such as an MLP, and return how many ranks share a key-value head."""
    is_closed = any("rowwise" in style for style in styles.values())
    if is_closed:  # Its layers share an input, whose gradient is then summed once.
        parent.register_forward_pre_hook(partial(_share_input, ranks), with_kwargs=True)
    splits_keys = "k_proj" in styles and not styles["k_proj"].endswith(_WHOLE_ACTIVATIONS)
    copies = _copies_of_heads(parent, ranks) if splits_keys else 1
    for name, style in styles.items():
        layer, is_whole = getattr(parent, name), style.endswith(_WHOLE_ACTIVATIONS)
        if "rowwise" in style:
            _split_inputs(layer, ranks, is_whole)
            continue
        table, width = tables.get(id(layer.weight)), layer.out_features
        held = width * copies if name in ("k_proj", "v_proj") else width  # By all the ranks together.
        _split_outputs(layer, math.ceil(held / ranks))
        if not is_closed:
            layer.register_forward_pre_hook(partial(_share_input, ranks), with_kwargs=True)
        if is_whole:
            layer.register_forward_hook(partial(_gather_output, ranks, width))
        if table is not None:  # A tied head takes its table with it, and each rank looks up its own tokens.
            table.weight = layer.weight
            table.padding_idx = None
            table.register_forward_hook(partial(_sum_output, ranks))
    if styles.get("q_proj") == "colwise" or styles.get("q_b_proj") == "colwise":
        _split_heads(parent, ranks, copies)
    return copies


def _copies_of_heads(attention: Any, ranks: int) -> int:
    """Return how many ranks hold each key-value head, which is 1 unless there are more ranks than heads."""
    width = attention.k_proj.out_features
    heads = width // getattr(attention, "head_dim", width // ranks or 1)
    if max(heads, ranks) % min(heads, ranks):
        raise OpcostError(
            f"--tp {ranks} can't share out {heads} key-value heads: one has to divide the other"
        )
    return max(ranks // heads, 1)


def _split_heads(attention: Any, ranks: int, copies: int) -> None:
    """Give an attention module this rank's numbers of heads."""
    if hasattr(attention, "num_key_value_groups"):
        attention.num_key_value_groups = max(attention.num_key_value_groups // copies, 1)
    for name in _HEAD_COUNTS:
        if isinstance(vars(attention).get(name), int):
            setattr(attention, name, getattr(attention, name) // ranks)
    if isinstance(vars(attention).get("num_key_value_heads"), int):
        attention.num_key_value_heads = max(attention.num_key_value_heads // ranks, 1)
    heads = getattr(getattr(attention, "config", None), "num_attention_heads", None)
    for name, weight in list(attention.named_parameters(recurse=False)):
        if name == "sinks" or weight.shape == (heads,):
            exchange.resize(attention, name, 0, len(weight) // ranks)


def _split_outputs(layer: nn.Linear, outputs: int) -> None:
    layer.out_features = outputs
    for name in ("weight", "bias"):
        exchange.resize(layer, name, 0, outputs)


def _split_inputs(layer: nn.Linear, ranks: int, takes_whole: bool) -> None:
    layer.in_features = math.ceil(layer.in_features / ranks)
    exchange.resize(layer, "weight", 1, layer.in_features)
    if takes_whole:
        layer.register_forward_pre_hook(lambda _, args: (exchange.scattered(args[0], ranks), *args[1:]))
    layer.register_forward_hook(partial(_sum_output, ranks))


def _share_input(
    ranks: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if args:
        return (exchange.shared(args[0], ranks), *args[1:]), kwargs
    name = "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
    return args, kwargs | {name: exchange.shared(kwargs[name], ranks)}


def _sum_output(ranks: int, _: nn.Module, args: object, output: Tensor) -> Tensor:
    return exchange.summed(output, ranks)


def _gather_output(ranks: int, width: int, _: nn.Module, args: object, output: Tensor) -> Tensor:
    return exchange.gathered(output, ranks, width)
