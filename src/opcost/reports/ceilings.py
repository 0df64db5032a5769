"""The best rates measured on a device, which a profile holds each operator against."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class MemoryLevel:
    """One cache level, or main memory."""

    name: str  # Such as "L2".
    capacity: int | None  # Bytes, over all the threads in use. Main memory has None.
    bytes_per_second: float  # The best rate of reading or rewriting a buffer that fits the level.


@dataclass(frozen=True)
class Ceilings:
    """The best rates measured on one device, in one dtype.

    They are measured once in a process for each device, dtype, thread count and precision setting, and again
    if an operator beats its floor. The probes are square products, 3x3 convolutions, a kernel of fused
    multiply-adds, and passes over a buffer that fits each cache level. Cache sizes come from the system on
    Linux and macOS, and are taken as 32 KiB, 1 MiB and 16 MiB elsewhere.

    A floor leaves out causally masked pairs, and prices special functions by the "executed" convention. It
    assumes the nearest cache that could hold the operands, except for the weights of a model too large to
    keep them there.
    """

    device: str  # The processor's name.
    dtype: str  # Such as "float32".
    threads: int  # The number of torch's threads while the rates were measured.
    matrix_flops: float  # Each second, in matrix products.
    vector_flops: float  # Each second, in elementwise multiplies and adds.
    levels: tuple[MemoryLevel, ...]  # Smallest first; the last is main memory.
    call_seconds: float  # The time of an operator that has next to nothing to do.
    product_flops: float | None = None  # Of torch.mm alone, whose library may not reach ``matrix_flops``.
    convolution_flops: float | None = None  # None in older reports, where ``matrix_flops`` stands for both.

    @property
    def compute_flops(self) -> dict[str, float]:
        """Each ceiling of arithmetic, by name. That of convolutions is left out if it is that of products."""
        convolution = self.convolution_flops or self.matrix_flops
        own = {} if convolution == self.matrix_flops else {"convolution": convolution}
        return {"matrix": self.matrix_flops, **own, "vector": self.vector_flops}
