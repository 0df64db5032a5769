"""Reading TorchScript's state outside Python: a module's attributes, frozen constants and packed weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C
# The interpreter runs these itself, with no call to the dispatcher.
_UNDISPATCHED = ("prim::mkldnn_convolution", "prim::MKLDNN", "prim::oneDNNFusionGroup")


def attributes(module: torch.jit.ScriptModule) -> dict[str, Any]:
    """Return a scripted module's attributes, parameters and buffers, but not its children.

    Lists are copies.
    """
    listed = _C._jit_debug_module_iterators(module._c)["named_attributes"]
    return {name: value for name, value in listed if not isinstance(value, _C.ScriptModule)}


def set_attributes(module: torch.jit.ScriptModule, values: dict[str, Any]) -> None:
    for name, value in values.items():
        if module._c.getattr(name) is not value:
            module._c.setattr(name, value)


def unoptimised() -> AbstractContextManager[None]:
    """Return a context that turns off TorchScript's optimiser, which adds operators and fuses others."""
    return torch.jit._fuser.optimized_execution(False)


def module_of(function: object) -> torch.jit.ScriptModule | None:
    """Return the module that a scripted method belongs to, or None for any other function."""
    if not isinstance(function, torch.ScriptMethod):
        return None
    module: torch.jit.ScriptModule = torch.jit._recursive.wrap_cpp_module(function.owner)
    return module


def is_frozen(module: object) -> bool:
    """Return whether a module came from ``torch.jit.freeze``, which removes the ``training`` attribute."""
    return isinstance(module, torch.jit.ScriptModule) and not hasattr(module, "training")


def constants(module: torch.jit.ScriptModule) -> list[Tensor | torch.ScriptObject]:
    """Return the tensors and packed weights that freezing has moved into a module's graph."""
    found = []
    for node in _nodes(module):
        if node.kind().startswith("prim::Constant") and node.hasAttribute("value") and node.hasUses():
            if node.kindOf("value") == "t":
                found.append(node.t("value"))
            elif node.kindOf("value") == "ival":
                value = node.output().toIValue()
                found += value if isinstance(value, list | tuple) else [value]
    return [value for value in found if isinstance(value, Tensor | torch.ScriptObject)]


def undispatched_operators(module: torch.nn.Module) -> list[str]:
    """Name the nodes of a frozen module's graph that no dispatch mode sees."""
    kinds = (node.kind() for node in _nodes(module))
    return [kind.replace("::", ".") for kind in kinds if kind.startswith(_UNDISPATCHED)]


def unpacked(packed: Any) -> list[tuple[Tensor, int]]:
    """Return the weights and biases in one of torch's packed quantised layers, each with its stored bytes."""
    kind = packed._type().qualified_name().rpartition(".")[2]
    if kind == "CellParamsBase":  # A cell's state ends with its packed layers, which hold the biases too.
        return [pair for layer in packed.__getstate__()[0][-1] for pair in unpacked(layer)]
    if kind == "EmbeddingPackedParamsBase":
        table = torch.ops.quantized.embedding_bag_unpack(packed)
        return [(table, table.numel() * packed.bit_rate() // 8)]
    if kind == "LinearPackedParamsBase":
        weight, bias = torch.ops.quantized.linear_unpack(packed)
    elif kind.startswith("Conv") and kind.endswith("PackedParamsBase"):
        weight, bias = packed.unpack()
    else:
        return []
    width = 1 if weight.is_quantized else 2  # Weights kept in 16 bits unpack as float32.
    parts = [(weight, weight.numel() * width)]
    if bias is not None:
        parts.append((bias, bias.nbytes))
    return parts


def _nodes(module: Any) -> Iterator[Any]:
    """Yield the graph nodes of all a scripted module's methods, including those in nested blocks."""
    blocks = [module._c._get_method(name).graph for name in module._c._method_names()]
    for block in blocks:
        for node in block.nodes():
            blocks += node.blocks()
            yield node
