"""Cost rules for bitsandbytes' operators. A product has the MACs of its floating-point form."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from opcost.costs import Cost
from opcost.counting.registry import formula
from opcost.counting.rules.common import count_given, per_input, work
from opcost.runtime.tensors import size

per_input(
    "bitsandbytes.int8_vectorwise_quant bitsandbytes.quantize_4bit bitsandbytes.quantize_blockwise",
    "a comparison for the range, a scaling and a rounding",
    work(3),
)
per_input("bitsandbytes.int8_double_quant", "quantising by rows and by columns", work(6))
per_input("bitsandbytes.int8_vectorwise_dequant bitsandbytes.dequantize_blockwise", "a scaling", work(1))


@formula("bitsandbytes.dequantize_4bit", "a scaling for each value of the result")
def dequantize_4bit(*, shape: Sequence[int]) -> Cost:
    return work(math.prod(shape))


@formula("bitsandbytes.int8_mm_dequant", "two scalings and the bias, for each element")
def dequantize_product(x: Tensor, *, bias: Tensor | None) -> Cost:
    return work(size(x) * (2 + count_given(bias)))


def _product(x: Tensor, weights: int, ops_for_each_result: int) -> Cost:
    rows, depth = math.prod(x.shape[:-1]), max(x.size(-1), 1)
    return Cost(macs=rows * weights, ops=rows * weights // depth * ops_for_each_result)


@formula("bitsandbytes.gemm_4bit bitsandbytes.gemv_4bit", "inputs x outputs MACs for each row, and the bias")
def product_4bit(x: Tensor, *, shapeB: Sequence[int], bias: Tensor | None = None) -> Cost:
    return _product(x, math.prod(shapeB), count_given(bias))


@formula("bitsandbytes.int8_linear_matmul", "inputs x outputs MACs for each row")
def product_8bit(x: Tensor, weight: Tensor) -> Cost:
    return _product(x, size(weight), 0)


@formula(
    "bitsandbytes.int8_scaled_mm bitsandbytes.int8_mixed_scaled_mm",
    "inputs x outputs MACs for each row, outliers included; and for each result two scalings and the bias",
)
def scaled_product_8bit(x: Tensor, *, arguments: dict[str, Any], bias: Tensor | None) -> Cost:
    return _product(x, size(arguments["CB" if "CB" in arguments else "B"]), 2 + count_given(bias))
