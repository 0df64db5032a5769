"""The best rates measured on a device, which a profile holds each operator against."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class MemoryLevel:
    """One cache level, or main memory."""

    name: str
    capacity: int | None  # Bytes, over all the threads in use. Main memory has None.
    bytes_per_second: float


@dataclass(frozen=True)
class Ceilings:
    """The best rates measured on one device, in one dtype."""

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
