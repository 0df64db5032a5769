"""How a caller describes a product: its operands, its shape and its epilogue.

Strides are in elements. Operands need no more than their elements' alignment.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opcost.backends.cpu.builder import bits
from opcost.backends.cpu.primitives import STORAGE
from opcost.compiler.program import Program

ITEMSIZE = {dtype: bits(element) // 8 for dtype, element in STORAGE.items()}
HeightWidth = tuple[int, int]


class StridedOperand(NamedTuple):
    """A tensor operand of any rank. Each job says which dimensions the strides run along."""

    dtype: str
    strides: tuple[int, ...]

    @property
    def byte_strides(self) -> list[int]:
        size = ITEMSIZE[self.dtype]
        return [stride * size for stride in self.strides]


@dataclass(frozen=True)
class Epilogue:
    """An elementwise program whose first `accumulators` inputs stand for raw float32 products.

    The slots' dimensions are ignored: a `BoundEpilogue` gives the addressing.
    """

    program: Program
    accumulators: int


class BoundEpilogue(NamedTuple):
    """An epilogue, bound to one call."""

    epilogue: Epilogue
    numbers: Sequence[float]
    """The values of the program's `scalar` leaves."""
    strides: Sequence[Sequence[int]]
    """For each input after the accumulators, and then each output, its strides along the result's
    dimensions, 0 where it is broadcast. An output may not overlap an input."""


class WeightGroup(NamedTuple):
    """The weights, each `n` columns wide, whose products feed one epilogue."""

    n: int
    weights: Sequence[StridedOperand]
    """One for each accumulator, with strides along (batch, k, n)."""
    packed: bool
    """Whether the weights come from `pack_matmul_weight`. Their strides are then ignored."""
    bound_epilogue: BoundEpilogue


class ConvolutionShape(NamedTuple):
    """The shape of a convolution or a pooling. Pairs are (height, width), and `size` is the input's."""

    batch: int
    in_channels: int
    out_channels: int
    groups: int
    size: HeightWidth
    kernel: HeightWidth
    stride: HeightWidth
    padding: HeightWidth
    dilation: HeightWidth

    @property
    def out_size(self) -> HeightWidth:
        height, width = (
            (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
            for size, kernel, stride, padding, dilation in zip(*self[4:], strict=True)
        )
        return height, width


class AttentionShape(NamedTuple):
    """The shape of a scaled dot-product attention. `heads` is a multiple of `kv_heads`."""

    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    width: int
    value_width: int
    scale: float
    causal: bool
    """As torch's `is_causal`: query i sees keys 0 to i."""
