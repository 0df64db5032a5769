"""What `accelerate` did to a model, in words."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from opcost.reports import units
from opcost.reports.render.grid import Table
from opcost.reports.swaps import Swap, Swaps


def headline(result: Swaps) -> str:
    """Say how many kernels were swapped in, and what the whole model gained."""
    if not result.swaps:
        return "Swapped nothing"
    swapped = f"Swapped in {units.plural(len(result.swaps), 'kernel')}"
    passes = ", forward and backward" if result.backward else ""
    if result.speedup is None:
        saved = sum(swap.seconds_before - swap.seconds_after for swap in result.swaps)
        return f"{swapped}: timed alone, they save {units.duration(saved)}{passes}"
    before, after = units.duration(result.seconds_before), units.duration(result.seconds_after)
    frozen = f". Frozen weights take {units.size(result.frozen_bytes)}" if result.frozen_bytes else ""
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
        if match := re.search(r"\b\d+\b", name):
            numbers[name[: match.start()], name[match.end() :]].append(match[0])
        else:
            numbers[name, ""].append("")
    patterns = []
    for (head, tail), found in numbers.items():
        middle = found[0] if len(found) == 1 else "{" + ",".join(found) + "}"
        patterns.append(head + middle + tail)
    return ", ".join(patterns)


def table(result: Swaps) -> Table:
    """The swaps by kind, the one that saves most first."""
    groups: dict[str, list[Swap]] = defaultdict(list)
    mixed = len({swap.trains for swap in result.swaps}) > 1
    for swap in result.swaps:
        star = " *" if mixed and not swap.trains else ""
        groups[units.printable(swap.kind) + star].append(swap)
    rows = []
    for kind, swaps in groups.items():
        before, after = sum(s.seconds_before for s in swaps), sum(s.seconds_after for s in swaps)
        gain = units.ratio(before / after if after else None)
        cells = kind, str(len(swaps)), units.duration(before), units.duration(after), gain
        rows.append((before - after, cells))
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
