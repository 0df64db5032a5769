"""What a report holds about `accelerate`: the kernels that it swapped in, and what they gained."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Swap:
    """One region of a model's graph that a kernel runs. Its times are for all its calls on the example."""

    modules: tuple[str, ...]  # The modules whose operators it holds.
    kind: str  # The classes of its modules, such as "Linear + GELU".
    calls: int  # How often it runs in one call of the model.
    seconds_before: float  # The forward time of the operators that it replaces.
    seconds_after: float  # The kernel's forward time.
    trains: bool  # Whether it acts when a gradient is needed.
    ops: tuple[str, ...] = ()  # The operators that it replaces, such as "addmm" and "gelu".

    @property
    def module(self) -> str:
        """The first of its modules."""
        return self.modules[0]

    @property
    def speedup(self) -> float:
        """The replaced operators' time divided by the kernel's."""
        return self.seconds_before / self.seconds_after


@dataclass(frozen=True)
class Left:
    """A module that stays as it was."""

    module: str  # Its name in named_modules().
    kind: str  # The name of its class.
    reason: str  # Why no kernel took it, in words.
    operator: str = ""  # The operator that it runs, if the reason is that no kernel has that.


@dataclass(frozen=True)
class WiderLayer:
    """A layer that has more bits than the others, to keep the error within the tolerance."""

    module: str  # Its name in named_modules().
    dtype: str  # "int8", or "float" if it isn't quantised.


@dataclass(frozen=True)
class Quantization:
    """Which layers run in integers, and what that did to the example's logits."""

    bits: int  # Of the layers that aren't wider.
    tolerance: float  # The most relative error that was allowed.
    layers: int  # How many distinct weights are quantised.
    bytes_before: int  # Their size as floats.
    bytes_after: int  # That of the rounded copies, with their scales and padding.
    wider: tuple[WiderLayer, ...] = ()  # The layers that cost most accuracy.
    divergence: float | None = None  # The mean KL divergence from the original, in nats. None without logits.
    agreement: float | None = None  # The share of rows of logits whose top choice is the original's.


@dataclass(frozen=True)
class Swaps:
    """The swaps in a model, and its time before and after them."""

    swaps: tuple[Swap, ...]  # The regions that kernels now run.
    left: tuple[Left, ...]  # The modules that stay as they were, each with the reason.
    seconds_before: float | None  # The model's time without the kernels. None if nothing was swapped.
    seconds_after: float | None  # The model's time with the kernels.
    backward: bool  # Whether those times include the backward pass.
    within_noise: bool = False  # Whether the model's time varied between runs by more than the gain.
    frozen_bytes: int = 0  # The size of the packed and folded copies of weights that `freeze` keeps.
    error: float | None = None  # The outputs' relative distance from the original's, on the example.
    quantization: Quantization | None = None  # What `quantize` did.

    @property
    def speedup(self) -> float | None:
        """The whole model's gain, where it was measured."""
        before, after = self.seconds_before, self.seconds_after
        return before / after if before and after else None
