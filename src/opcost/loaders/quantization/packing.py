"""Giving weights the size that a quantised checkpoint stores them in.

A weight keeps its shape and dtype, so that parameters and MACs stay those of the model. It gets a storage of
the quantised size, and strides that make its rows overlap to fit. Memory and bytes read then come out right,
as both count each distinct byte once.
"""

from __future__ import annotations

import math
from collections import Counter

import torch
from torch import Tensor, nn

from opcost.loaders.quantization.formats import Scheme, WeightFormat
from opcost.loaders.quantization.layers import Layer, layers_of
from opcost.reports import units

Formats = dict[Layer, WeightFormat]


def formats_of(model: nn.Module, scheme: Scheme) -> Formats:
    """Return the format of each layer that a scheme quantises."""
    return {layer: form for layer in layers_of(model) if (form := scheme.format_of(layer))}


def describe(formats: Formats, scheme: Scheme) -> str:
    """Return a note on the quantised weights of a whole model."""
    if not formats:
        return (
            f"The config's {scheme.name} quantisation matches no layer, so weights count at their full size."
        )
    weights: Counter[str] = Counter()
    stored = 0
    untied = {_weight(layer): (layer, form) for layer, form in formats.items()}
    for weight, (layer, form) in untied.items():
        weights[form.name] += weight.numel()
        stored += math.prod(weight.shape[:-2]) * _matrix_bytes(layer, form)
    amounts = " and ".join(f"{units.parameters(n)} weights as {name}" for name, n in weights.items())
    return (
        f"Quantisation stores {amounts}: {units.size(stored)} with their scales. Other weights and "
        f"activations keep their dtype, and unpacking isn't counted. {scheme.caveat}"
    ).strip()


def pack(model: nn.Module, formats: Formats) -> list[nn.Parameter]:
    """Shrink the layers' weights, wherever the model uses them, and return the new parameters."""
    packed = {
        _weight(layer): _packed(_weight(layer), _matrix_bytes(layer, form)) for layer, form in formats.items()
    }
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight in packed:
                setattr(module, name, packed[weight])
    return list(packed.values())


def _weight(layer: Layer) -> Tensor:
    return layer.module.get_parameter(layer.attribute)


def _matrix_bytes(layer: Layer, form: WeightFormat) -> int:
    rows, columns = _weight(layer).shape[-2:]
    return form.stored_bytes(columns, rows) if layer.is_transposed else form.stored_bytes(rows, columns)


def _packed(weight: Tensor, matrix_bytes: int) -> nn.Parameter:
    """Return a parameter with the weight's shape, whose overlapping rows fit a storage of the stored size."""
    *experts, rows, row = weight.shape
    # The longer axis gets a stride of 1, and the other the largest stride that fits, which wastes the least.
    short, long = sorted((rows, row))
    elements = max(matrix_bytes // weight.element_size(), long)
    step = min((elements - long) // max(short - 1, 1), long)
    strides = (step, 1) if row == long else (1, step)
    storage = weight.new_empty(math.prod(experts) * elements)
    if not weight.is_meta:
        storage.normal_(std=row**-0.5)
    packed = torch.as_strided(storage, weight.shape, (*[elements] * len(experts), *strides))
    return nn.Parameter(packed, weight.requires_grad)
