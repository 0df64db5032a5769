"""Cost rules for quantised operators. A layer counts as its floating-point form does, without rescaling."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from opcost.costs import Cost
from opcost.counting.registry import formula
from opcost.counting.rules import activations, elementwise, norms, recurrent
from opcost.counting.rules.common import (
    Results,
    count_given,
    first_tensor,
    per_element,
    per_input,
    reduction_steps,
    with_bytes,
    work,
)
from opcost.counting.rules.convolution import convolution_of
from opcost.counting.rules.products import linear_of
from opcost.runtime.tensors import size
from opcost.torch_private.scripted import unpacked

per_element("quantize_per_tensor quantize_per_channel", "clamp(round(x / scale) + zero)", work(5))
per_element("quantize_per_tensor_dynamic", "two comparisons for the range, and quantising", work(7))
per_element("dequantize", "(q - zero) * scale", work(2))
per_element(
    "fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask "
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams _fake_quantize_learnable_per_tensor_affine "
    "_fake_quantize_learnable_per_channel_affine",
    "quantising and dequantising",
    work(7),
)
per_input(
    "_fused_moving_avg_obs_fq_helper _fused_moving_avg_obs_fq_helper_functional",
    "two comparisons for the range, quantising and dequantising",
    work(9),
)
per_input(
    "_fake_quantize_learnable_per_tensor_affine_backward "
    "_fake_quantize_learnable_per_channel_affine_backward",
    "quantising again, and 3 each for the gradients of the scale and the zero point",
    work(11),
)
per_element("quantized.add quantized.add_scalar quantized.mul quantized.mul_scalar", "one operation", work(1))
per_element(
    "quantized.add_relu quantized.add_scalar_relu quantized.mul_relu quantized.mul_scalar_relu",
    "one operation and ReLU",
    work(2),
)
per_element("quantized.cat_relu", "ReLU", work(1))
per_element("quantized.relu6", "two comparisons", work(2))
_BATCH_NORMS = [f"quantized.batch_norm{dims}" for dims in ("", "1d", "2d", "3d")]
per_element(" ".join(["quantized_batch_norm", *_BATCH_NORMS]), "(x - mean) * rstd * weight + bias", work(4))
per_element(" ".join(f"{name}_relu" for name in _BATCH_NORMS), "batch norm and ReLU", work(5))
per_element("quantized.elu quantized.celu", "a comparison and alpha * expm1(x)", work(2, expm1=1))
per_element("quantized.leaky_relu quantized.prelu", "a comparison and a multiplication", work(2))
per_element("quantized.hardswish", "x * clamp(x + 3, 0, 6) / 6", work(5))
per_element("quantized.threshold", "one comparison", work(1))
per_element("quantized.sigmoid", "1 / (1 + exp(-x))", activations.SIGMOID)
formula("quantized.softmax", "as softmax")(activations.softmax)
formula("quantized.clamp", "as clamp")(elementwise.clamp)


@formula("quantized.group_norm quantized.instance_norm", "as group norm")
def group_norm(
    x: Tensor, *, num_groups: int | None = None, weight: Tensor | None, bias: Tensor | None
) -> Cost:
    return norms.layer_norm_of(size(x), x.size(0) * (num_groups or x.size(1)), count_given(weight, bias))


@formula(
    "int_repr _make_per_tensor_quantized_tensor _make_per_channel_quantized_tensor "
    "_convert_weight_to_int4pack _convert_weight_to_int4pack_for_cpu _dyn_quant_pack_4bit_weight "
    "quantized.cat quantized.dropout quantized.linear_prepack quantized.linear_prepack_fp16 "
    "quantized.linear_unpack quantized.linear_unpack_fp16 quantized.conv1d_prepack "
    "quantized.conv2d_prepack quantized.conv3d_prepack onednn.qlinear_prepack onednn.qconv_prepack",
    "free: it copies or rearranges",
)
def repack() -> Cost:
    return work()


@formula(
    "_weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu "
    "_weight_int4pack_mm_with_scales_and_zeros _dyn_quant_matmul_4bit quantized.int4mm_packed_weight_cpu "
    "quantized.linear_dynamic_fp16_unpacked_weight onednn.qlinear_pointwise onednn.linear_dynamic_fp16",
    "inputs x outputs MACs for each row, and one addition for each result if there is a bias",
)
def packed_product(x: Tensor, *, bias: Tensor | None = None, out: Tensor) -> Cost:
    return linear_of(x, out, bias is not None)


def _packed_bytes(*layers: Any) -> int:
    return sum(stored for layer in layers for _, stored in unpacked(layer))


def _linear(names: str, activation: Cost) -> None:
    """Register quantised linear operators that do ``activation`` for each result."""

    @formula(names, "as linear, with its activation if it has one")
    def _(x: Tensor, packed: Any, *, out: Tensor) -> Cost:
        bias = torch.ops.quantized.linear_unpack(packed)[1]
        cost = linear_of(x, out, bias is not None) + activation * size(out)
        return with_bytes(cost, reads=x, writes=out, extra=_packed_bytes(packed))


_linear("quantized.linear quantized.linear_dynamic quantized.linear_dynamic_fp16", work())
_linear("quantized.linear_relu quantized.linear_relu_dynamic quantized.linear_relu_dynamic_fp16", work(1))
_linear("quantized.linear_leaky_relu", work(2))
_linear("quantized.linear_tanh", activations.TANH)


def _convolution(names: str, ops_after: int) -> None:
    """Register quantised convolutions that do ``ops_after`` operations for each result."""

    @formula(names, "as convolution, with its residual and ReLU if it has them")
    def _(x: Tensor, *args: Any, out: Tensor) -> Cost:
        packed = next(value for value in args if not isinstance(value, Tensor))
        weight, bias = packed.unpack()
        cost = convolution_of(x, weight.shape, out, transposed=packed.transpose(), bias=bias)
        return with_bytes(cost + work(ops_after * size(out)), reads=[x, args, weight, bias], writes=out)


for _dims in (1, 2, 3):
    for _kind in ("conv", "conv_transpose"):
        _convolution(f"quantized.{_kind}{_dims}d quantized.{_kind}{_dims}d_dynamic", 0)
    _convolution(f"quantized.conv{_dims}d_relu", 1)
_convolution("quantized.conv2d_add", 1)
_convolution("quantized.conv2d_add_relu", 2)


@formula(
    "onednn.qconv_pointwise onednn.qconv1d_pointwise onednn.qconv2d_pointwise onednn.qconv3d_pointwise",
    "as convolution",
)
def onednn_convolution(x: Tensor, *, qw: Tensor, bias: Tensor | None, out: Tensor) -> Cost:
    return convolution_of(x, qw.shape, out, transposed=False, bias=bias)


def _recurrent_step(mode: int, inputs: int, hidden: int, has_biases: bool) -> Cost:
    """Return the cost of one token in one direction of a recurrent layer. ``mode`` is the kind of cell."""
    gates = recurrent.GATES[mode] * hidden
    return Cost(macs=gates * (inputs + hidden), ops=2 * gates * has_biases) + recurrent.CELL[mode] * hidden


def _recurrent_layers(name: str, mode: int) -> None:
    """Register the rule of a quantised LSTM or GRU, which counts as the floating-point layer does."""

    @formula(name, "as the floating-point layer")
    def _(
        x: Tensor,
        *,
        hx: Any,
        params: Any,
        has_biases: bool,
        num_layers: int,
        bidirectional: bool,
        out: Results,
    ) -> Cost:
        hidden, directions = first_tensor(hx).size(-1), 1 + bidirectional
        widths = [x.size(-1)] + [hidden * directions] * (num_layers - 1)
        step = Cost.total(_recurrent_step(mode, width, hidden, has_biases) for width in widths)
        weights = _packed_bytes(*params)
        return with_bytes(
            step * (directions * math.prod(x.shape[:-1])), reads=[x, hx], writes=out, extra=weights
        )


def _recurrent_cell(name: str, mode: int) -> None:
    @formula(f"quantized.quantized_{name}_cell_dynamic", "as the floating-point cell")
    def _(x: Tensor, hx: Any, w_ih: Any, w_hh: Any, *, out: Results) -> Cost:
        cost = _recurrent_step(mode, x.size(-1), first_tensor(hx).size(-1), True) * x.size(0)
        return with_bytes(cost, reads=[x, hx], writes=out, extra=_packed_bytes(w_ih, w_hh))


_recurrent_layers("quantized_lstm", recurrent.LSTM)
_recurrent_layers("quantized_gru", recurrent.GRU)
_recurrent_cell("lstm", recurrent.LSTM)
_recurrent_cell("gru", recurrent.GRU)
_recurrent_cell("rnn_relu", recurrent.RELU)
_recurrent_cell("rnn_tanh", recurrent.TANH_RNN)


@formula(
    "quantized.embedding_byte quantized.embedding_4bit quantized.embedding_bag_byte "
    "quantized.embedding_bag_4bit",
    "dequantising each row taken, and summing each bag",
)
def embedding(packed: Any, indices: Tensor, *, out: Tensor) -> Cost:
    values = indices.numel() * out.size(-1)
    return with_bytes(
        work(2 * values + reduction_steps(values, size(out))), reads=indices, writes=out, extra=values
    )
