"""Decompositions of ATen operators into simpler ones, which are applied while calls are recorded.

Each function mirrors its operator's signature, and returns NotImplemented to leave a call whole.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opcost.lowering.losses import LOSSES, one_hot
from opcost.lowering.rounding import rounding_once
from opcost.lowering.values import HALF_DTYPES
from opcost.lowering.views import MAX_SELECTED_PARTS
from opcost.torch_private.dispatch import Operator, schema_of
from opcost.torch_private.kernels import without_python_decompositions
from opcost.torch_private.tensor_state import is_fake

aten = torch.ops.aten


def _glu(x: Tensor, dim: int = -1) -> Any:
    if not x.dim() or x.shape[dim] % 2:
        raise RuntimeError(f"glu halves dimension {dim}, which must be even, of shape {tuple(x.shape)}")
    return _gated(*aten.split.Tensor(x, x.shape[dim] // 2, dim))


@rounding_once
def _gated(value: Tensor, gate: Tensor) -> Any:
    return aten.mul.Tensor(value, aten.sigmoid.default(gate))


def _converted(x: Tensor, dtype: torch.dtype) -> Any:
    return x if x.dtype == dtype else aten._to_copy.default(x, dtype=dtype)


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    """Decompose a training batch norm, so that its undeclared writes to the running statistics are seen."""
    if running_mean is None or running_var is None or not training:
        return NotImplemented
    dims = [0, *range(2, x.dim())]
    per_channel = [-1] + [1] * (x.dim() - 2)
    wide = _converted(x, torch.float32) if x.dtype in HALF_DTYPES else x
    var, mean = aten.var_mean.correction(wide, dims, correction=0, keepdim=True)
    scale = aten.rsqrt.default(aten.add.Tensor(var, eps))
    y = aten.mul.Tensor(aten.sub.Tensor(wide, mean), scale)
    if weight is not None:
        y = aten.mul.Tensor(y, aten.view.default(weight, per_channel))
    if bias is not None:
        y = aten.add.Tensor(y, aten.view.default(bias, per_channel))
    y = _converted(y, x.dtype)
    mean, var, scale = (aten.detach.default(aten.view.default(t, [-1])) for t in (mean, var, scale))
    count = x.numel() // x.shape[1]
    unbiased = aten.div.Tensor(aten.mul.Tensor(var, count), count - 1)
    for running, value in ((running_mean, mean), (running_var, unbiased)):
        aten.lerp_.Scalar(running, _converted(value, running.dtype), momentum)
    return y, mean, scale


def _as_native_batch_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: object) -> Any:
    """Call `native_batch_norm` for one of its variants, which may have no running statistics."""
    *statistics, training, momentum, eps = rest
    mean, var = statistics or (None, None)
    return aten.native_batch_norm.default(x, weight, bias, mean, var, training, momentum, eps)


def _batch_norm_in_evaluation(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    var: Tensor,
    momentum: float,
    eps: float,
) -> Any:
    return aten.native_batch_norm.default(x, weight, bias, mean, var, False, momentum, eps)


def _cudnn_batch_norm(*args: Any) -> Any:
    """Decompose cuDNN's variant, which has a workspace as one more result."""
    return *_as_native_batch_norm(*args), aten.empty.memory_format([0])


def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    """Decompose dropout. The mask is drawn as eager torch draws it on a CPU, so a seed gives the same one."""
    if not (x.is_cpu and train and 0 < p < 1 and x.is_floating_point()):
        return NotImplemented
    mask = aten.empty_like.default(x, dtype=torch.bool)
    aten.bernoulli_.float(mask, 1 - p)
    return aten.mul.Tensor(aten.mul.Tensor(x, mask), 1 / (1 - p)), mask


def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """Decompose the softmax in which a fully masked row gives zeros, with no NaN in its gradient."""
    x = _converted(x, dtype or x.dtype)
    if not x.numel():
        return NotImplemented
    masked = aten.eq.Scalar(aten.amax.default(aten.detach.default(x), [dim], True), -math.inf)
    weights = aten._softmax.default(aten.masked_fill.Scalar(x, masked, 0), dim, False)
    return aten.masked_fill.Scalar(weights, masked, 0)


def _stack(parts: Sequence[Tensor], dim: int = 0) -> Any:
    if len(parts) > MAX_SELECTED_PARTS or any(part.shape != parts[0].shape for part in parts):
        return NotImplemented
    return aten.cat.default([aten.unsqueeze.default(part, dim) for part in parts], dim)


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    """Decompose two special rolls: one of the flattened tensor, and one by half a dimension, as a flip."""
    if len(shifts) == 1 and not dims and x.numel():
        return x.reshape(-1).roll(shifts, 0).view(x.shape)
    if len(shifts) != 1 or len(dims) != 1 or not (x.dim() and x.numel()):
        return NotImplemented
    size = x.shape[dims[0]]
    if not (isinstance(size, int) and 2 * (shifts[0] % size) == size and x.is_contiguous()):
        return NotImplemented
    dim = dims[0] % x.dim()
    return x.unflatten(dim, (2, size // 2)).flip(dim).flatten(dim, dim + 1)


def _self_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    weight: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    *_: object,
) -> Any:
    """Decompose the fused operator behind the fast path of `nn.MultiheadAttention`."""
    if need_weights or mask is not None or not (query is key is value and query.is_cpu):
        return NotImplemented
    packed = functional.linear(query, qkv_weight, qkv_bias).unflatten(-1, (3, heads, -1))
    q, k, v = packed.permute(2, 0, 3, 1, 4)
    mixed = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
    return functional.linear(mixed, weight, bias), None


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    weight: Tensor,
    bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm1_weight: Tensor,
    norm1_bias: Tensor,
    norm2_weight: Tensor,
    norm2_bias: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Any:
    """Decompose the fused operator behind the fast path of `nn.TransformerEncoderLayer`."""
    if not x.is_cpu or x.is_nested or mask is not None:
        return NotImplemented

    def attend(x: Tensor) -> Any:
        return _self_attention(x, x, x, width, heads, qkv_weight, qkv_bias, weight, bias, None, False)[0]

    def feed_forward(x: Tensor) -> Any:
        activation = functional.gelu if use_gelu else functional.relu
        hidden = activation(functional.linear(x, up_weight, up_bias))
        return functional.linear(hidden, down_weight, down_bias)

    for block, scale, shift in ((attend, norm1_weight, norm1_bias), (feed_forward, norm2_weight, norm2_bias)):
        norm = partial(functional.layer_norm, normalized_shape=(width,), weight=scale, bias=shift, eps=eps)
        x = x + block(norm(x)) if norm_first else norm(x + block(x))
    return x


_DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    **LOSSES,
    "aten.glu": _glu,
    "aten.stack": _stack,
    "aten.roll": _roll,
    "aten.native_batch_norm": _batch_norm,
    "aten._native_batch_norm_legit": _as_native_batch_norm,
    "aten._native_batch_norm_legit_no_training": _batch_norm_in_evaluation,
    "aten.cudnn_batch_norm": _cudnn_batch_norm,
    "aten.native_dropout": _dropout,
    "aten._safe_softmax": _safe_softmax,
    "aten._transformer_encoder_layer_fwd": _encoder_layer,
    "aten._native_multi_head_attention": _self_attention,
}


def decomposition_of(op: Operator) -> Callable[..., Any] | None:
    """Return our decomposition of an operator, or None if it has none."""
    schema = schema_of(op)
    return None if "out" in schema.overload else _DECOMPOSITIONS.get(schema.name)


def _global_average(input: Tensor, output_size: int | Sequence[int | None]) -> Any:
    """Replace pooling to 1x1 with a mean. torch's version restrides in place, which no graph can follow."""
    sizes = list(output_size) if isinstance(output_size, Sequence) else [output_size] * 2
    is_global = len(sizes) == 2 and all(type(size) is int and size == 1 for size in sizes)
    if not (is_global and input.dim() in (3, 4) and input.numel() and input.is_floating_point()):
        return NotImplemented
    return input.mean((-2, -1), keepdim=True)


def _circular_pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Any:
    """Replace circular padding with `cat`. torch's version writes into slices, which no kernel can do."""
    sides = list(zip(pad[::2], pad[1::2], strict=False))
    if mode != "circular" or value or len(pad) % 2 or not 0 < input.dim() - len(sides) <= 2:
        return NotImplemented
    lengths = [input.shape[-back] + min(front, 0) + min(end, 0) for back, (front, end) in enumerate(sides, 1)]
    if not all(max(*pair, 1) <= length for pair, length in zip(sides, lengths, strict=True)):
        return NotImplemented
    for back, ((front, end), length) in enumerate(zip(sides, lengths, strict=True), 1):
        kept = input.narrow(-back, max(-front, 0), length)  # A negative pad crops.
        front, end = max(front, 0), max(end, 0)
        parts = kept.narrow(-back, length - front, front), kept, kept.narrow(-back, 0, end)
        input = torch.cat([part for part in parts if part.shape[-back]], -back)
    return input.contiguous()


def _interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """Record a CPU image's interpolation as one operator. Under a trace, torch's version is many."""
    is_image = input.dim() == 4 and input.is_cpu and input.is_floating_point() and is_fake(input)
    if not is_image or mode not in ("nearest", "bilinear") or recompute_scale_factor or antialias:
        return NotImplemented
    given = scale_factor if size is None else size
    pair = list(given) if isinstance(given, Sequence) else [given] * 2
    if any(isinstance(value, Tensor | torch.SymFloat) for value in pair):
        return NotImplemented
    scales: Sequence[float | None] = (None, None)
    if size is None:
        scales = factors = list(map(float, pair))
        pair = [_scaled(length, factor) for length, factor in zip(input.shape[2:], factors, strict=True)]
    with without_python_decompositions():
        if mode == "nearest":
            return aten.upsample_nearest2d.default(input, pair, *scales)
        return aten.upsample_bilinear2d.default(input, pair, bool(align_corners), *scales)


def _scaled(length: int, scale: float) -> Any:
    return length * int(scale) if scale.is_integer() else torch.sym_int(length * scale)


def _set_number(x: object, index: Any, value: Any) -> Any:
    """Replace `x[index] = number` with a fill. torch's version makes a tensor that no recording sees."""
    if not isinstance(x, Tensor) or type(value) not in (bool, int, float):
        return NotImplemented
    if x.dtype in HALF_DTYPES and torch.finfo(x.dtype).max < abs(value) < math.inf:
        return NotImplemented  # A fill would raise, where an assignment may not.
    parts = index if type(index) is tuple else (index,)
    if all(part is None or part is Ellipsis or type(part) in (int, slice) for part in parts):
        if any(type(stride) is int and stride == 0 for stride in x.stride()):
            return NotImplemented  # An assignment to an expanded tensor may raise, where a fill doesn't.
        x[index].fill_(value)
    elif isinstance(index, Tensor) and index.dtype == torch.bool and index.shape == x.shape[: index.dim()]:
        trailing = (None,) * (x.dim() - index.dim())
        x.masked_fill_(index[(..., *trailing)], value)
    else:
        return NotImplemented
    return None


def _or_else(ours: Callable[..., Any], torchs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call our version of a function, and torch's if ours returns NotImplemented."""
    result = ours(*args, **kwargs)
    return torchs(*args, **kwargs) if result is NotImplemented else result


_REPLACEMENTS = (
    (functional.one_hot, one_hot),
    (functional.adaptive_avg_pool2d, _global_average),
    (functional.pad, _circular_pad),
    (functional.interpolate, _interpolate),
    (Tensor.__setitem__, _set_number),
    (operator.setitem, _set_number),
)


def replacement_for(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function to trace in place of one of torch's: ours if we have one, or else the same."""
    for torchs, ours in _REPLACEMENTS:
        if function is torchs:
            return partial(_or_else, ours, torchs)
    return function
