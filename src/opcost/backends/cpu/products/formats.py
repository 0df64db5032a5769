"""The formats in which a product's kernel reads its weights and activations.

The GEMM kernel counts a sum's length in *steps*. A step is one term in a float format, two in the format for
AVX-512's bfloat16 dot product, and a *scale group* of 32 terms in an integer format.
"""

from __future__ import annotations

from typing import NamedTuple

GROUP = 32
"""The number of terms that share a scale, in the weights and in the activations."""
QUAD = 4
"""The number of 8-bit terms that an instruction adds into one 32-bit lane."""
SCALE_OFFSET, CORRECTION_OFFSET = GROUP, GROUP + 4
"""A group of activations is its bytes, a float32 scale, and an int32 that cancels the weights' offset."""
PAIRS = "bfloat16 pairs"


class ProductFormat(NamedTuple):
    """How one step of a product is stored."""

    terms: int
    weight_bytes: int
    """The bytes for one column, with its scale if it has one."""
    activation_bytes: int
    """The bytes for one row."""
    instructions: int = 1
    """The multiplying instructions for one vector of sums."""
    bits: int = 0
    """The width of an integer format's weights, or 0 for a format that is summed as floats."""


def _integer_format(bits: int) -> ProductFormat:
    return ProductFormat(GROUP, GROUP * bits // 8 + 2, GROUP + 8, GROUP // QUAD + 2, bits)


FORMATS = {
    "float32": ProductFormat(1, 4, 4),
    "bfloat16": ProductFormat(1, 2, 4),
    "float16": ProductFormat(1, 2, 4),
    "int8": ProductFormat(1, 1, 4),
    PAIRS: ProductFormat(2, 4, 4),
    "int8 groups": _integer_format(8),
    "int4 groups": _integer_format(4),
}
"""Each format, by the name that stands for it as a weight's dtype."""
