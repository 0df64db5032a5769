"""What `accelerate` did to a model, as data and in words."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from opcost.reports import units
from opcost.reports.grid import Table


@dataclass(frozen=True)
class Swap:
    """One region of a model's graph that a kernel runs. Its times are for all its calls on the example."""

    modules: tuple[str, ...]  # Those whose operators it holds.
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
    seconds_after: float | None  # Its time with them.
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


def headline(result: Swaps) -> str:
    """Say how many kernels were swapped in, and what the whole model gained."""
    if not result.swaps:
        return "Swapped nothing"
    swapped = f"Swapped in {units.plural(len(result.swaps), 'kernel')}"
    passes = ", forward and backward" * result.backward
    if result.speedup is None:
        saved = sum(swap.seconds_before - swap.seconds_after for swap in result.swaps)
        return f"{swapped}: timed alone, they save {units.duration(saved)}{passes}"
    before, after = units.duration(result.seconds_before), units.duration(result.seconds_after)
    frozen = f". Frozen weights take {units.size(result.frozen_bytes)}" * bool(result.frozen_bytes)
    if result.within_noise:
        return f"{swapped}: the model's time of {before} changed only within the noise{passes}{frozen}"
    return (
        f"{swapped}: the model went from {before} to {after} ({units.ratio(result.speedup)}){passes}{frozen}"
    )


def accuracy(result: Swaps) -> Iterator[str]:
    """Say what quantising did to the sizes and to the outputs, in a line for each fact."""
    if (found := result.quantization) is None:
        return
    sizes = f"{units.size(found.bytes_before)} to {units.size(found.bytes_after)}"
    layers = units.plural(found.layers, "layer")
    yield f"Quantised {layers} to int{found.bits}: their weights went from {sizes}"
    error = f"{(result.error or 0) * 100:.2g}%, within the tolerance of {found.tolerance * 100:.3g}%"
    yield f"The example's outputs differ from the original's by {error}"
    if found.divergence is not None and found.agreement is not None:
        share = units.percent(found.agreement, 1)
        yield f"The logits' KL divergence is {found.divergence:.2g}, and {share} of the top choices agree"
    for dtype, verb in (("int8", "Kept in int8"), ("float", "Not quantised")):
        if names := [layer.module or "the model itself" for layer in found.wider if layer.dtype == dtype]:
            yield units.printable(f"{verb}, to meet the tolerance: {_by_pattern(names)}")


def _by_pattern(names: list[str]) -> str:
    """List modules, with those that differ only in their first number together, as in `layers.{0,3}.fc`."""
    numbers: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in names:
        head, number, tail = (
            parts if len(parts := re.split(r"\b(\d+)\b", name, maxsplit=1)) > 1 else (name, "", "")
        )
        numbers[head, tail].append(number)
    return ", ".join(
        f"{head}{found[0] if len(found) == 1 else '{' + ','.join(found) + '}'}{tail}"
        for (head, tail), found in numbers.items()
    )


def table(result: Swaps) -> Table:
    """The swaps by kind, the one that saves most first."""
    groups: dict[str, list[Swap]] = defaultdict(list)
    mixed = len({swap.trains for swap in result.swaps}) > 1
    for swap in result.swaps:
        groups[units.printable(swap.kind) + " *" * (mixed and not swap.trains)].append(swap)
    rows = []
    for kind, swaps in groups.items():
        before, after = sum(s.seconds_before for s in swaps), sum(s.seconds_after for s in swaps)
        gain = units.ratio(before / after if after else None)
        rows.append(
            (before - after, (kind, str(len(swaps)), units.duration(before), units.duration(after), gain))
        )
    caption = (
        "Each kernel's forward time on the example, and that of the operators which it replaces. "
        "A row covers a module's own operators, and not its children's."
    )
    if mixed:
        caption += " * Acts only where no gradient is needed."
    header = ("Module", "Swaps", "Before", "After", "Gain")
    return Table(header, tuple((0, cells) for _, cells in sorted(rows, reverse=True)), caption)


def reasons(result: Swaps) -> Iterator[str]:
    """Say why modules were left as they were, in a line for each reason."""
    kinds: dict[str, Counter[str]] = defaultdict(Counter)
    large: dict[str, list[str]] = defaultdict(list)
    for left in result.left:
        if left.operator:
            large[left.kind].append(left.operator.removeprefix("aten.").strip("_"))
        else:
            kinds[left.reason][left.kind] += 1
    for reason, counts in kinds.items():
        yield units.printable(f"{', '.join(_times(*item) for item in counts.items())}: {reason}")
    if large:
        names = (f"{_times(kind, len(ops))} ({', '.join(dict.fromkeys(ops))})" for kind, ops in large.items())
        yield units.printable(f"No kernel can hold the operators of {', '.join(names)}")


def _times(kind: str, count: int) -> str:
    return f"{kind} x{count}" if count > 1 else kind
