"""Finding a module's weights, however they are stored: as parameters, quantised, or frozen in a graph."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from opcost.runtime.tensors import storages_of
from opcost.torch_private import scripted
from opcost.torch_private.module_state import own_parameters
from opcost.torch_private.tensor_state import PLAIN_TYPES, is_fake


class StoredWeight(NamedTuple):
    """The size and storage of one parameter, or of one quantised layer's packed parameters."""

    owner: object  # The parameter or packed object. Tied weights have the same owner.
    params: int
    is_trainable: bool = False
    tensors: tuple[Tensor, ...] = ()  # Every tensor that stores it, including quantisation scales.
    opaque_bytes: int = 0  # Bytes that no tensor exposes, such as those of a packed layer.


def own_weights(module: nn.Module) -> Iterator[StoredWeight]:
    """Yield a module's weights, without its children's."""
    for parameter in own_parameters(module):
        yield weight_of(parameter, getattr(vars(module).get("state"), "SCB", None))
    held = list(vars(module).values())
    if isinstance(module, torch.jit.ScriptModule):
        constants = scripted.constants(module) if scripted.is_frozen(module) else []
        for tensor in constants:
            if isinstance(tensor, Tensor) and _is_weight(tensor):
                opaque_bytes = 0 if storages_of(tensor) else tensor.nbytes
                yield StoredWeight(tensor, tensor.numel(), tensors=(tensor,), opaque_bytes=opaque_bytes)
        held = [*constants, *scripted.attributes(module).values()]
    for value in held:
        if type(value) is torch.ScriptObject and (parts := scripted.unpacked(value)):
            yield StoredWeight(value, sum(t.numel() for t, _ in parts), opaque_bytes=sum(n for _, n in parts))


def _is_weight(constant: Tensor) -> bool:
    """Return whether a frozen graph's constant is a weight, and not a scalar or an index."""
    return constant.dim() > 0 and (constant.is_floating_point() or constant.is_quantized)


def weight_of(parameter: Tensor, scales: object = None) -> StoredWeight:
    """Describe one parameter, with the scales and true shape that bitsandbytes keeps in its attributes."""
    if type(parameter) in PLAIN_TYPES or is_fake(parameter):
        return StoredWeight(parameter, parameter.numel(), parameter.requires_grad, (parameter,))
    if nn.parameter.is_lazy(parameter):
        return StoredWeight(parameter, 0)
    state = getattr(parameter, "quant_state", None)
    holders = (parameter, state, getattr(state, "state2", None))
    parts = [scales, *(value for holder in holders for value in getattr(holder, "__dict__", {}).values())]
    params = math.prod(getattr(state, "shape", None) or parameter.shape)
    tensors = (parameter, *(part for part in parts if isinstance(part, Tensor)))
    return StoredWeight(parameter, params, parameter.requires_grad, tensors)


def rounds_activations(weight: object) -> bool:
    """Return whether torchao rounds the inputs of this weight's layer to 8 bits.

    The least change of an input can then tip its rounding, so such a model is no steadier than one in 16
    bits.
    """
    if not type(weight).__module__.startswith("torchao."):
        return False
    return any(getattr(weight, name, None) for name in ("act_quant_kwargs", "activation_quantization"))
