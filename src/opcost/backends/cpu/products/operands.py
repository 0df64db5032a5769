"""The types in which a caller describes a product: its operands, its shape and its epilogue.

Strides are in elements. An operand needs only the alignment of its element type.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opcost.backends.cpu.builder import bits
from opcost.backends.cpu.primitives import STORAGE
from opcost.backends.cpu.products.formats import PAIRS
from opcost.compiler.program import Program

ITEMSIZE = {dtype: bits(element) // 8 for dtype, element in STORAGE.items()} | {PAIRS: 4}
HeightWidth = tuple[int, int]


class StridedOperand(NamedTuple):
    """The dtype and strides of a tensor operand. Each planner says which dimensions the strides run along."""

    dtype: str
    strides: tuple[int, ...]

    @property
    def byte_strides(self) -> list[int]:
        size = ITEMSIZE[self.dtype]
        return [stride * size for stride in self.strides]


@dataclass(frozen=True)
class Epilogue:
    """An elementwise program that turns the results of one or more products into the outputs.

    The program's first `accumulators` inputs are those float32 results. The dimensions that it declares for
    its tensors are ignored, as a `BoundEpilogue` gives their strides.
    """

    program: Program
    accumulators: int


class BoundEpilogue(NamedTuple):
    """An epilogue together with the scalars and strides of one call."""

    epilogue: Epilogue
    numbers: Sequence[float]
    """The values of the program's `scalar` leaves."""
    strides: Sequence[Sequence[int]]
    """The strides of each input after the accumulators, and then of each output, along the result's
    dimensions. A stride of 0 broadcasts. No output may overlap an input, except that a matrix product
    may update one in place.
    """

    @property
    def operands(self) -> list[StridedOperand]:
        """The dtype and strides of each tensor that `strides` lists."""
        program, accumulators = self.epilogue.program, self.epilogue.accumulators
        specs = program.inputs[accumulators:] + program.outputs
        return [StridedOperand(spec.dtype, tuple(own)) for spec, own in zip(specs, self.strides, strict=True)]


class Scaling(NamedTuple):
    """How an int8 weight is scaled: each `group` of terms has a scale, and may have a zero point."""

    group: int
    dtype: str
    has_zeros: bool


class WeightGroup(NamedTuple):
    """One or more weights, each `n` columns wide, whose products feed one epilogue."""

    n: int
    weights: Sequence[StridedOperand]
    """One weight for each of the epilogue's accumulators, with strides along (batch, k, n)."""
    packed: bool
    """Whether the weights come from `pack_matmul_weight`. Their dtype then names their format, and their
    strides are ignored.
    """
    bound_epilogue: BoundEpilogue
    scalings: Sequence[Scaling] = ()
    """One for each weight, if those are dense (n, k) matrices of int8. Two operands then follow each weight:
    its scales, and its zero points or else any tensor.
    """

    @property
    def tensors_per_weight(self) -> int:
        return 3 if self.scalings else 1


class ConvolutionShape(NamedTuple):
    """The sizes of a convolution or a pooling. Pairs are (height, width), and `size` is the input's."""

    batch: int
    in_channels: int
    out_channels: int
    groups: int
    size: HeightWidth
    kernel: HeightWidth
    stride: HeightWidth
    padding: HeightWidth
    dilation: HeightWidth
    extra: HeightWidth = (0, 0)
    """How many more outputs there are at the far end, whose windows lie further out in the padding."""
    by_tap: bool = False
    """Whether each tap is summed from zero, as torch's transposed convolution does, which rounds less."""

    @property
    def out_size(self) -> HeightWidth:
        height, width = (
            (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1 + extra
            for size, kernel, stride, padding, dilation, extra in zip(*self[4:10], strict=True)
        )
        return height, width


class AttentionShape(NamedTuple):
    """The sizes of a scaled dot-product attention. `heads` is a multiple of `kv_heads`."""

    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    width: int
    value_width: int
    scale: float
    causal: bool
    """Whether query i sees only keys 0 to i, as with torch's `is_causal`."""
