"""What a profile adds to a count: the machine's ceilings, the model's time, and the findings."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Protocol

from opcost.costs import Cost
from opcost.reports.ceilings import Ceilings
from opcost.reports.ranks import Phase

Bound = Literal["compute", "memory", "overhead"]


@dataclass(frozen=True)
class Finding:
    """An operator that loses time, or a chain that could be one kernel, or a layer, over all its calls.

    A layer is a module whose ``forward`` isn't torch's, and which runs no product or has no submodules, such
    as a norm. Each class of layer makes one finding. Other work is grouped into chains, by line of code. The
    optimizer's step makes one finding, whose floor is a single pass over the weights, gradients and state. So
    does recomputation, with a floor of 0.

    A profile has at most 12 findings. Each loses 1% of the operators' time, and either has a remedy or takes
    twice its floor. A product with no remedy has to run below 3/8 of ``torch.mm``'s best rate. If nothing
    qualifies, the worst chain that has a remedy is shown, down to 0.1%.
    """

    op: str  # In a chain, the operator whose own call loses most.
    module: str  # Of all ``modules``, the one that loses most.
    seconds: float  # Over all calls in one run of the model, with the backward work that they cause.
    floor_seconds: float  # The least time that the machine's ceilings allow for that work as one kernel.
    advice: str  # The measured remedies, in words. With none, it says what bounds the work.
    bound: Bound = "memory"  # What limits most of the time: "compute", "memory" or "overhead".
    calls: int = 1  # How often the layer, or the line's operator or chain, runs in one run of the model.
    ops: tuple[str, ...] = ()  # The whole chain, in order.
    modules: tuple[str, ...] = ()  # Every module in which it runs.
    shapes: tuple[str, ...] = ()  # The inputs of the call that loses most.
    source: str = ""  # "file:line" of the code that called ``op``.
    code: str = ""  # The text of that line.
    replacement: str = ""  # The code that was measured against it.
    speedup: float | None = None  # Measured on the same shapes. None when nothing was.
    saved_seconds: float | None = None  # What the first remedy saves in one run. None if there is none.
    phase: Phase = "forward"  # Or "optimizer" or "recompute", for a finding that covers all of that phase.
    kind: str = ""  # The class of the module that it runs in, or several, such as "BatchNorm2d + SiLU".
    is_layer: bool = False  # Whether it covers all the work of that class, and not one line of it.

    @property
    def lost_seconds(self) -> float:
        """The time above the floor."""
        return max(self.seconds - self.floor_seconds, 0.0)


@dataclass(frozen=True)
class Remedy:
    """A change to the whole call that was run, agreed with the original, and was faster beyond the noise.

    It has to be 1.05 times as fast. A change isn't tried if it might need over half of the device's memory,
    or if ten runs of the model wouldn't fit in the time that is left. `accelerate` has a minute, and the
    other changes share another. A compiled, scripted, exported or accelerated model gets only the optimizer's
    change.
    """

    change: str  # What to do, such as "Call opcost.accelerate(model, args)".
    speedup: float  # Of ``timed``.
    saved_seconds: float  # In one run.
    timed: str = "the whole call"  # Or "the optimizer's step".
    caveat: str = ""  # What the change costs or requires, as a sentence.
    changes_numbers: bool = False  # Whether results differ by more than rounding in the model's own dtype.
    costs_memory: bool = False  # Whether it gives up checkpointing.


@dataclass(frozen=True)
class TimedCall:
    """One operator call in a profile's timeline."""

    phase: Phase  # "forward", "backward", "recompute" or "optimizer".
    module: str  # As in named_modules().
    op: str  # Such as "aten.addmm".
    seconds: float  # The median over the repeats.
    shapes: tuple[str, ...] = ()  # Of its first few inputs.
    cost: Cost | None = None  # None when the operator has no rule.
    floor_seconds: float | None = None  # The least time that the machine's ceilings allow.
    bound: Bound | None = None  # What limits the time: "compute", "memory" or "overhead".
    begins: str | None = None  # The outermost module that has been called anew since the last operator.


@dataclass(frozen=True)
class Measurement:
    """The model's time with nothing observing it, and what the operators' times were held against.

    After three runs that warm the model up, observed and unobserved runs take turns: 25 of each for a quick
    model, down to 3 for a slow one. While either median's standard error is over 2%, they go on, up to 25
    runs or a minute. Operators are timed below autograd, so the kernels are those that usually run.

    Remedies overlap, so ``saved_seconds`` takes the larger of the best change to the whole call and the sum
    of the changes to single places, and adds the optimizer's saving.
    """

    seconds: float  # The median run.
    spread_seconds: float  # Half the range between the quartiles.
    repeats: int  # The number of timed runs.
    ceilings: Ceilings  # The machine's best rates, from which the floors come.
    findings: tuple[Finding, ...] = ()  # The places that lose time, worst first.
    remedies: tuple[Remedy, ...] = ()  # The greatest saving first.
    dismissed: tuple[str, ...] = ()  # The other changes to the whole call, each with the reason.
    saved_seconds: float | None = None  # Without other dtypes or checkpointing. None if no remedy was tried.


class Timed(Protocol):
    """One or more timed calls of an operator."""

    @property
    def seconds(self) -> float | None: ...
    @property
    def bound(self) -> Bound | None: ...
    @property
    def speedup(self) -> float | None: ...


def main_bound(parts: Iterable[Timed]) -> Bound | None:
    """What limits most of the parts' time."""
    times: dict[Bound, float] = defaultdict(float)
    for part in parts:
        if part.bound:
            times[part.bound] += part.seconds or 0.0
    return max(times, key=times.__getitem__, default=None)


def overall_speedup(parts: Iterable[Timed]) -> float | None:
    """The speedup of all the parts that have one, each weighted by its time."""
    timed = [(part.seconds, part.speedup) for part in parts if part.seconds and part.speedup]
    return sum(time for time, _ in timed) / sum(time / ratio for time, ratio in timed) if timed else None
