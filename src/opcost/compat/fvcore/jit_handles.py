"""fvcore.nn.jit_handles: built-in handles for `set_op_handle`, and helpers for writing more.

A handle is a function that takes the lists of an operator's ``inputs`` and ``outputs``, and returns its count
as a number or as a Counter by name. These raise TypeError where they need a tensor and find none.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch

from opcost.counting import count
from opcost.torch_private.dispatch import unobserved

Handle = Callable[[list[Any], list[Any]], Any]


def get_shape(val: Any) -> list[int] | None:
    """Return the shape of ``val``, one of a handle's inputs or outputs, or None if it isn't a tensor."""
    return list(val.type().sizes()) if val.isCompleteTensor() else None


def _shape(value: Any) -> list[int]:
    shape = get_shape(value)
    if shape is None:
        raise TypeError(f"this handle needs a tensor where the operator has {value.toIValue()!r}")
    return shape


def generic_activation_jit(op_name: str | None = None) -> Handle:
    """Return a handle that counts the elements of the first output, under the key ``op_name`` if given."""

    def handle(inputs: list[Any], outputs: list[Any]) -> Any:
        elements = prod(_shape(outputs[0]))
        return elements if op_name is None else Counter({op_name: elements})

    return handle


def matmul_flop_jit(inputs: list[Any], outputs: list[Any]) -> int:
    """Return the MACs of a matrix product: one for each result and each step along the shared axis."""
    return prod(_shape(outputs[0])) * _shape(inputs[0])[-1]


bmm_flop_jit = linear_flop_jit = matmul_flop_jit


def addmm_flop_jit(inputs: list[Any], outputs: list[Any]) -> int:
    """Return the MACs of ``addmm``, a matrix product whose first input is a bias."""
    return matmul_flop_jit(inputs[1:], outputs)


def conv_flop_count(
    x_shape: Sequence[int], w_shape: Sequence[int], out_shape: Sequence[int], transposed: bool = False
) -> int:
    """Count a convolution's MACs from shapes.

    Args:
        x_shape: The shape of the input, with the batch first.
        w_shape: The shape of the weight.
        out_shape: The shape of the output.
        transposed: Whether the convolution is transposed.

    Returns:
        One MAC for each weight at each position of the output or, if transposed, of the input.
    """
    return x_shape[0] * prod(w_shape) * prod((x_shape if transposed else out_shape)[2:])


def conv_flop_jit(inputs: list[Any], outputs: list[Any]) -> Counter[str]:
    """Return the MACs of ``aten::_convolution`` under the key "conv"."""
    shapes = _shape(inputs[0]), _shape(inputs[1]), _shape(outputs[0])
    return Counter(conv=conv_flop_count(*shapes, transposed=inputs[6].toIValue()))


def einsum_flop_jit(inputs: list[Any], outputs: list[Any]) -> int:
    """Return the MACs of the products that torch runs for an einsum."""
    with unobserved():
        operands = [torch.empty(_shape(operand), device="meta") for operand in inputs[1].node().inputs()]
        return count(torch.einsum, (inputs[0].toIValue(), *operands)).macs


def norm_flop_counter(affine_arg_index: int) -> Handle:
    """Return a handle that counts 4 for each element of a norm, or 5 if input ``affine_arg_index`` is set."""

    def handle(inputs: list[Any], outputs: list[Any]) -> int:
        each = 5 if inputs[affine_arg_index].isCompleteTensor() else 4
        return each * prod(_shape(inputs[0]))

    return handle


def batchnorm_flop_jit(inputs: list[Any], outputs: list[Any]) -> Any:
    """Return a batch norm's count: as other norms in training, else 1 for each element or 2 with a weight."""
    if inputs[5].toIValue():
        return norm_flop_counter(1)(inputs, outputs)
    each = 2 if inputs[1].isCompleteTensor() else 1
    return each * prod(_shape(inputs[0]))


def elementwise_flop_counter(input_scale: float = 1, output_scale: float = 0) -> Handle:
    """Return a handle that counts elements of the first input and output, times their two scales."""

    def handle(inputs: list[Any], outputs: list[Any]) -> float:
        sides = (input_scale, inputs), (output_scale, outputs)
        return sum(scale * prod(_shape(values[0])) for scale, values in sides if scale)

    return handle
