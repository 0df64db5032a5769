"""Linear layers whose weights torchao has quantised, written in plain tensors so that a graph can hold them.

Such a weight is a tensor subclass, whose *parts* are int8 values, their scales and their zero points. Any
class, part or option that isn't listed here leaves the layer to torchao.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_PARTS = frozenset({"qdata", "scale", "zero_point"})
_OPTIONS = {
    "Int8Tensor": {"block_size", "dtype", "act_quant_kwargs", "reduce_range"},
    "IntxUnpackedToInt8Tensor": {"block_size", "dtype", "target_dtype", "activation_quantization"},
}
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def parts_of(weight: Any) -> dict[str, Tensor]:
    """Return the parts of a weight that `linear` takes, by their attributes' names, or else nothing."""
    kind = type(weight)
    if not (kind.__module__.startswith("torchao.") and kind.__name__ in _OPTIONS):
        return {}
    names, options = weight.__tensor_flatten__()
    if not (_PARTS.issuperset(names) and _OPTIONS[kind.__name__].issuperset(options)):
        return {}
    parts = {name: getattr(weight, name) for name in names}
    integers, scales, zeros = parts["qdata"], parts["scale"], parts.get("zero_point", parts["qdata"])
    is_dense = all(part.is_cpu and part.is_contiguous() for part in parts.values())
    if not (is_dense and integers.dim() == 2 and integers.dtype == zeros.dtype == torch.int8):
        return {}
    is_by_row = weight.block_size[0] == 1 or tuple(weight.block_size) == integers.shape
    return parts if is_by_row and scales.dtype in _FLOATS else {}


def linear(weight: Any, x: Tensor, bias: Tensor | None, parts: Mapping[str, Tensor]) -> Tensor:
    """Compute what torchao's linear layer does. Only the options of `weight` are read, and not its parts."""
    integers, zeros = parts["qdata"], parts.get("zero_point")
    rows, terms = integers.shape

    def by_group(part: Tensor) -> Tensor:
        return part.view(-1, terms // weight.block_size[1]).expand(rows, -1).contiguous()

    # An Int8Tensor with one scale for each row is symmetric, and torchao reads no zero point of it.
    if type(weight).__name__ == "Int8Tensor" and weight.block_size[1] == terms:
        zeros = None
    scales, zeros = by_group(parts["scale"]), None if zeros is None else by_group(zeros)
    floats = torch.ops.opcost.dequantize(integers, scales, zeros, x.dtype)
    return torch.nn.functional.linear(_as_multiplied(weight, x), floats, bias)


def _as_multiplied(weight: Any, x: Tensor) -> Tensor:
    """Round the activations by torchao's own code, if the weight asks for that, and keep them as floats."""
    home, rounded = sys.modules[weight.dequantize.__module__], x
    if (options := getattr(weight, "act_quant_kwargs", None)) is not None:
        rounded = home._choose_quant_func_and_quantize_tensor(x, options).dequantize(x.dtype)
    elif (scheme := getattr(weight, "activation_quantization", None)) == "int8_asym_per_token":
        rounded = home._apply_int8_act_asym_per_token_quant_dequant(x)
    elif scheme is not None:
        raise NotImplementedError(scheme)
    return rounded
