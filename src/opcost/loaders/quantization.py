"""Giving weights the size that a quantised checkpoint stores them in, with no quantisation library.

A weight keeps its shape and dtype, so that parameters and MACs stay those of the model. It gets a storage of
the quantised size, and strides that make its rows overlap to fit. Memory and bytes read then come out right,
as both count each distinct byte once.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from opcost.reports import units

_BIT_KEYS = ("bits", "nbits", "num_bits", "weight_bits", "w_bit")
_SKIP_KEYS = ("modules_to_not_convert", "llm_int8_skip_modules", "ignore", "exclude_modules", "skip_modules")


@dataclass(frozen=True)
class WeightFormat:
    """How quantised weights are stored: ``bits`` for each weight, and ``scale_bytes`` for each group."""

    name: str
    bits: float
    group: int | None  # The weights that share a scale. None means a whole row.
    scale_bytes: float = 2
    skipped: tuple[str, ...] = ()  # Names or patterns of the modules that stay as they are.

    def stored_bytes(self, elements: int, row: int) -> int:
        """Return the bytes of ``elements`` weights in rows of ``row``, with their scales."""
        return math.ceil(
            elements * self.bits / 8 + math.ceil(elements / (self.group or row)) * self.scale_bytes
        )


def of_bits(bits: int) -> WeightFormat:
    """Return the usual format: 8 bits with a scale for each row, or 4 bits with one for each 128 weights."""
    return WeightFormat(f"{bits}-bit", bits, None if bits == 8 else 128)


def from_config(written: Mapping[str, Any], notes: list[str]) -> WeightFormat | None:
    """Return the format in a config's ``quantization_config``, if any.

    An unreadable one adds to ``notes``.
    """
    parts = (written, *(part for part in written.values() if isinstance(part, dict)))
    settings = next(filter(None, (part.get("quantization_config") for part in parts)), None)
    if settings is None:
        return None
    try:
        skipped = tuple(str(name) for key in _SKIP_KEYS for name in settings.get(key) or ())
        found = replace(_format(settings), skipped=skipped)
        if 0 < found.bits <= 16 and found.stored_bytes(1, 1) > 0:
            return found
    except (LookupError, TypeError, ValueError, AttributeError, StopIteration):
        pass
    notes.append("opcost can't read the config's quantization_config, so weights count at their full size.")
    return None


def _format(settings: Mapping[str, Any]) -> WeightFormat:
    """Read a ``quantization_config``, whose keys differ from one quantisation library to the next."""
    method = str(settings.get("quant_method") or "bitsandbytes").lower()
    if settings.get("load_in_4bit"):
        nested = settings.get("bnb_4bit_use_double_quant")  # A byte for a scale, and a float for 256 scales.
        return WeightFormat("4-bit bitsandbytes", 4, 64, 1 + 4 / 256 if nested else 4)
    if settings.get("load_in_8bit"):
        return WeightFormat("8-bit bitsandbytes", 8, None, 4)
    if groups := settings.get("config_groups"):
        weights = next(iter(groups.values()))["weights"]
        return _grouped(method, weights["num_bits"], weights)
    if bits := next((settings[key] for key in _BIT_KEYS if key in settings), None):
        has_zeros = method in ("gptq", "awq", "auto-round")
        return _grouped(method, bits, settings, zero_bytes=has_zeros * bits / 8)
    scheme = " ".join(
        str(settings.get(key, "")) for key in ("quant_method", "quant_algo", "quant_type", "weights")
    )
    if block := re.search("(mx|nv)fp([468])", scheme.lower()):
        return WeightFormat(block[0], int(block[2]), 32 if block[1] == "mx" else 16, 1)
    widths = re.findall(r"(?:int|fp|float)_?([248])(?!\d)", scheme.lower())
    return _grouped(method, min(map(int, widths)), settings)


def _grouped(method: str, bits: float, settings: Mapping[str, Any], zero_bytes: float = 0) -> WeightFormat:
    """Return a format whose scales cover the block or group that ``settings`` gives, or else a row."""
    name = method if str(bits) in method else f"{bits:g}-bit {method}"
    if block := settings.get("weight_block_size") or settings.get("block_structure"):
        return WeightFormat(name, bits, math.prod(block), 4)
    group = settings.get("group_size") or settings.get("q_group_size") or 0
    return WeightFormat(name, bits, group if group > 0 else None, 2 + zero_bytes)


def quantize(model: nn.Module, form: WeightFormat) -> str:
    """Shrink the weights of linear layers and experts, but not of the head, and return a note."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    kept = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    done: dict[int, tuple[nn.Parameter, nn.Parameter]] = {}
    for path, module in model.named_modules():
        if module is head or any(_matches(path, pattern) for pattern in form.skipped):
            continue
        for name, weight in list(module.named_parameters(recurse=False)):
            if id(weight) not in kept and _is_product_weight(module, weight):
                if id(weight) not in done:
                    done[id(weight)] = weight, _packed(weight, form)
                setattr(module, name, done[id(weight)][1])
    weights = sum(weight.numel() for weight, _ in done.values())
    stored = sum(packed.untyped_storage().nbytes() for _, packed in done.values())
    return (
        f"{units.parameters(weights)} weights of linear layers count as {form.name}: {units.size(stored)} "
        "with their scales. Other weights and activations keep their dtype, and unpacking isn't counted."
    )


def _is_product_weight(module: nn.Module, weight: nn.Parameter) -> bool:
    """Return whether a weight is the matrix of a linear layer, or the stacked matrices of experts."""
    kind = type(module).__name__
    if weight.dim() == 2:  # Conv1D is transformers' transposed linear layer.
        return isinstance(module, nn.Linear | nn.MultiheadAttention) or kind == "Conv1D"
    return weight.dim() == 3 and "Experts" in kind


def _matches(path: str, pattern: str) -> bool:
    """Return whether a module's path matches a pattern of whole names, with * for any text.

    Simple regular expressions are read as such patterns too.
    """
    text = re.sub(r"\.\*|\*|\\d\+", "*", pattern.removeprefix("re:")).replace("\\.", ".").strip("^$")
    position = 0
    for piece in (f".{text}." if "*" not in text else text + "." * (text[-1] not in "*.")).split("*"):
        if (position := f".{path}.".find(piece, position)) < 0:
            return False
        position += len(piece)
    return True


def _packed(weight: nn.Parameter, form: WeightFormat) -> nn.Parameter:
    """Return a parameter with the weight's shape, whose overlapping rows fit a storage of the stored size."""
    *experts, rows, row = weight.shape
    stored = form.stored_bytes(rows * row, row) // weight.element_size()
    # The longer axis gets a stride of 1, and the other the largest stride that fits, which wastes the least.
    short, long = sorted((rows, row))
    elements = max(stored, long)
    step = min((elements - long) // max(short - 1, 1), long)
    strides = (step, 1) if row == long else (1, step)
    storage = weight.new_empty(math.prod(experts) * elements)
    if not weight.is_meta:
        storage.normal_(std=row**-0.5)
    packed = torch.as_strided(storage, weight.shape, (*[elements] * len(experts), *strides))
    return nn.Parameter(packed, weight.requires_grad)
