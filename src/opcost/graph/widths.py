"""The width, in bits, that each layer's frozen weights are rounded to."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple, get_args

from opcost.backends.cpu import products
from opcost.errors import OpcostError
from opcost.graph.nodes import origin_of
from opcost.graph.regions import Region

Quantize = Literal["int8", "int4"]
FLOAT = 32
"""The width that stands for a weight's own dtype."""
Layer = tuple[int, ...]
"""The `id` of each module whose product is in one region. They read one input, and so share a width."""


class Widths(NamedTuple):
    """The width for most layers, and that for each module that has another."""

    usual: int = FLOAT
    exceptions: Mapping[int, int] = {}
    packs_floats: bool = True
    """Whether the weights that stay floats get packed copies."""

    def of(self, layer: Layer) -> int:
        return max(self.exceptions.get(module, self.usual) for module in layer)


def layer_of(region: Region) -> Layer:
    modules = (origin_of(call).module_id for group in region.groups for call in group.products)
    return tuple(dict.fromkeys(modules))


def bits_for(quantize: Quantize | None) -> int:
    """Return the width that a user's `quantize` asks for, or raise `OpcostError` if it can't be had."""
    if quantize is None:
        return FLOAT
    if quantize not in get_args(Quantize):
        raise OpcostError(f'quantize must be "int8", "int4" or None, not {quantize!r}')
    if not products.has_integer_products():
        raise OpcostError("quantize needs a CPU with AVX2, or an Arm one with dot products; leave it out")
    return int(quantize.removeprefix("int"))
