"""What a report holds about memory: the bytes of each kind, at the peak and over the run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from opcost.reports.ranks import Phase

KINDS = ("weights", "gradients", "optimizer", "cache", "activations", "other")


@dataclass(frozen=True, eq=False)
class MemoryUse(Mapping[str, int]):
    """The bytes alive at one moment, by kind. Each is an attribute, and a key.

    A kind is 0 if none of it is alive at that moment, as gradients are at the end of a forward pass.
    Offloaded weights count only while they are loaded.

    A key-value cache is recognised by its name: a class whose name contains "Cache", an argument or result
    such as ``past_key_values`` or ``kv_cache``, or a buffer such as ``k_cache``. Under any other name it
    counts as activations, inputs or weights.
    """

    weights: int = 0  # Parameters and buffers, at their stored size.
    gradients: int = 0  # Of parameters.
    optimizer: int = 0  # The optimizer's state.
    cache: int = 0  # Keys and values kept for later tokens.
    activations: int = 0  # Results of the forward pass.
    other: int = 0  # Inputs, copies of weights, and temporaries of the backward pass and the optimizer.

    @property
    def total(self) -> int:
        """The sum of all the kinds, in bytes."""
        return sum(self.values())

    def __getitem__(self, kind: str) -> int:
        if kind not in KINDS:
            raise KeyError(kind)
        return int(getattr(self, kind))

    def __iter__(self) -> Iterator[str]:
        return iter(KINDS)

    def __len__(self) -> int:
        return len(KINDS)

    def __hash__(self) -> int:
        return hash(tuple(self.values()))


@dataclass(frozen=True)
class LiveTensor:
    """One of the largest tensors that were alive at the peak."""

    bytes: int  # The size of its storage.
    kind: str  # As in `MemoryUse`.
    module: str  # The module that made it, or whose weight it is or updates.
    op: str  # The operator that made it. Empty for a tensor that is older than the count.
    shape: str  # Such as "2x2048x128256".
    dtype: str  # Such as "float32".


@dataclass(frozen=True)
class MemorySample:
    """The fullest moment of one stretch of a run."""

    allocation: int  # How many allocations came before it.
    phase: Phase  # "forward", "backward", "recompute" or "optimizer".
    use: MemoryUse  # The bytes of each kind.
    batch_bytes: int  # The part that grows with the batch: all but weights, their copies and their updates.
