"""Listing the weights that a checkpoint could quantise, under every name that its config may use."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Literal

from torch import nn

from opcost.loaders.blocks import is_linear, output_head, parts_of, stacked_experts

Kind = Literal["linear", "experts", "head", "embedding"]

_TOWER = re.compile(r"(^|\.)(vis(ual|ion\w*)|audio\w*|m(ulti_modal|m)_projector)\.")


@dataclass(frozen=True)
class Layer:
    """The matrix of a linear layer or an embedding, or the stacked matrices of experts."""

    module: nn.Module
    attribute: str
    kind: Kind
    names: tuple[str, ...]  # The module's names, here and in checkpoints. Experts have the first one's.
    is_transposed: bool  # Whether its inputs come before its outputs.
    is_kept_wide: bool  # Whether transformers never quantises it.

    @property
    def is_inner(self) -> bool:
        return self.kind in ("linear", "experts")

    @property
    def is_in_tower(self) -> bool:
        """Whether it belongs to a multimodal model's encoder of images or audio."""
        return bool(_TOWER.search(self.names[0]))


def layers_of(model: nn.Module) -> Iterator[Layer]:
    """Yield a model's layers. A head that is tied to the embeddings is left to those."""
    head = output_head(model)
    saved_names = _checkpoint_names(model)
    wide = [f".{name}." for name in getattr(model, "_keep_in_fp32_modules", None) or ()]
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    for path, module in model.named_modules():
        experts = stacked_experts(module)
        for attribute, weight in module.named_parameters(recurse=False):
            kind: Kind
            if attribute in experts:
                kind, is_transposed = "experts", experts[attribute]
            elif isinstance(module, nn.Embedding):
                kind, is_transposed = "embedding", False
            elif weight.dim() == 2 and id(weight) not in tables and _has_matrices(module):
                kind = "head" if module is head else "linear"
                is_transposed = type(module).__name__ == "Conv1D"
            else:
                continue
            saved = saved_names(f"{path}.{attribute}")
            names = [path, *(name.replace("*", "0").removesuffix(".weight") for name in saved)]
            if kind == "experts":
                homes = [re.sub(r"(?<=experts)\..*", "", name) for name in names]
                names += [*homes, *(f"{home}.0.{part}" for home in homes for part in parts_of(attribute))]
            names += [name.removeprefix("model.") for name in names]
            is_wide = any(name in f".{path}." for name in wide)
            yield Layer(module, attribute, kind, tuple(dict.fromkeys(names)), is_transposed, is_wide)


def _has_matrices(module: nn.Module) -> bool:
    return is_linear(module) or isinstance(module, nn.MultiheadAttention)


def _checkpoint_names(model: nn.Module) -> Callable[[str], list[str]]:
    """Return a function from a parameter's name to those that checkpoints may have for it."""
    steps = []
    if hasattr(model, "base_model_prefix"):
        with suppress(ImportError):  # transformers 4 keeps the checkpoint's names.
            mapping = import_module("transformers.conversion_mapping").get_model_conversion_mapping
            steps = [step.reverse_transform() for step in reversed(mapping(model, add_legacy=False))]
    steps.sort(key=lambda step: not getattr(step, "operations", None))  # Merging is undone before renaming.

    def saved_names(name: str) -> list[str]:
        # A renaming in reverse can also hit a name that never had it, so each is tried with and without.
        names = [name]
        for step in steps:
            renamed = (step.rename_source_key(known)[0] for known in names)
            names = list(dict.fromkeys([*names, *renamed]))
        return names

    return saved_names
