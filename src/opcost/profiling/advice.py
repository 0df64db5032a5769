"""What to do about a finding. A figure goes into the advice only if a race measured it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from opcost.measure.timers import Race
from opcost.profiling import snippets
from opcost.profiling.chains import Chain
from opcost.profiling.gains import Racer
from opcost.profiling.records import OperatorCall
from opcost.reports import units
from opcost.reports.measurement import Bound, Finding

_WORTH_SAYING = 1.1
_THIN = 256  # A product with a side shorter than this can't reuse what it loads often enough.
_LAYOUT_SENSITIVE = (
    "aten.convolution",
    "aten.max_pool2d",
    "aten.avg_pool2d",
    "aten.upsample",
    "aten._adaptive_avg",
)
_COPIES = (
    "aten.clone",
    "aten.copy_",
    "aten._to_copy",
    "aten.cat",
    "aten.stack",
    "aten.repeat",
    "aten.constant_pad_nd",
)


@dataclass(frozen=True)
class Case:
    """One run of a chain, with the backward work that it caused."""

    chain: Chain
    seconds: float
    floor_seconds: float
    bound: Bound

    @property
    def has_backward(self) -> bool:
        return any(step.effects for step in self.chain.steps)


@dataclass(frozen=True)
class _Gain:
    speedup: float
    saved_seconds: float
    has_backward: bool

    def __str__(self) -> str:
        passes = ", forward and backward" * self.has_backward
        saved = units.duration(self.saved_seconds)
        return f"measured {units.ratio(self.speedup)} faster{passes}, saving {saved}"


def advise(finding: Finding, cases: Sequence[Case], position: int, racer: Racer) -> Finding:
    """The finding with its advice. ``position`` is that of the worst operator in each case's chain."""
    chain, backward = cases[0].chain, cases[0].has_backward
    lead = chain.working[position]

    def advised(advice: str, gain: _Gain, replacement: str = "") -> Finding:
        return replace(
            finding,
            advice=advice,
            replacement=replacement,
            speedup=gain.speedup,
            saved_seconds=gain.saved_seconds,
        )

    def measure(race: Callable[[Case], Race | None], seconds: Callable[[Case], float]) -> _Gain | None:
        return _gain([(result, seconds(case)) for case in cases if (result := race(case))], backward)

    call = snippets.kernel_call(lead)
    kernel = measure(
        lambda case: racer.kernel(case.chain.working[position], case.has_backward),
        lambda case: _seconds(case.chain.working[position]),
    )
    swap = "opcost.accelerate(model, args) makes"
    if chain.fusable and not (call and len(chain.working) == 1):
        fused = measure(lambda case: racer.fused(case.chain, case.has_backward), lambda case: case.seconds)
        if fused and not (kernel and kernel.saved_seconds > fused.saved_seconds):
            alone = f" Or, for that operator alone, {call}: {units.ratio(kernel.speedup)}." if kernel else ""
            if not chain.accelerable:
                advice = f"Replace it with the @opcost.fuse function below: {fused}.{alone}"
                return advised(advice, fused, snippets.fused_snippet(chain).text)
            what = (
                "this part of the product before it; as a kernel apart it"
                if chain.is_epilogue
                else "this one kernel:"
            )
            if chain.is_inline:
                advice = f"{swap} {what} {fused}. Or use the @opcost.fuse function below.{alone}"
                return advised(advice, fused, snippets.fused_snippet(chain).text)
            return advised(f"{swap} {what} {fused}.{alone}", fused)
    if kernel:
        also = f" {swap} the swap for you." if chain.accelerable and len(chain.working) == 1 else ""
        return advised(f"Call {call}: {kernel}.{also}", kernel)
    if lead.name.startswith(_LAYOUT_SENSITIVE):
        relaid = measure(
            lambda case: racer.channels_last(case.chain, case.has_backward), lambda case: case.seconds
        )
        if relaid:
            change = "Move the model and its input .to(memory_format=torch.channels_last)"
            return advised(f"{change}: {relaid} in this operator.", relaid)
    return replace(finding, advice=_general_advice(finding, lead))


def _gain(raced: Sequence[tuple[Race, float]], backward: bool) -> _Gain | None:
    """The gain over the cases that were raced, each beside its time in the model; None unless it is clear."""
    if not any(race.wins for race, _ in raced):
        return None
    speedup = sum(race.seconds[0] for race, _ in raced) / sum(race.seconds[1] for race, _ in raced)
    # A race can run slower than the model did, and no more can be saved than the model spent.
    saved = sum(min(race.seconds[0], seconds) * (1 - 1 / race.speedup) for race, seconds in raced)
    return _Gain(speedup, saved, backward) if speedup >= _WORTH_SAYING and saved > 0 else None


def _seconds(step: OperatorCall) -> float:
    return step.seconds + sum(effect.seconds for effect in step.effects)


def _general_advice(finding: Finding, lead: OperatorCall) -> str:
    assert lead.cost is not None  # An operator with no rule has no floor, and so no finding.
    if finding.bound == "overhead":
        text = "These calls are too small for their overhead. Use a larger batch, or fewer, larger calls."
    elif len(finding.ops) > 1:
        text = "Try a larger batch, or torch.compile, which can merge these with their neighbours."
    elif lead.name in _COPIES:
        text = "This only copies. Keep the data in one layout and dtype, or write into a tensor made once."
    elif lead.name == "aten.embedding" and lead.effects:
        text = "Its gradient fills the whole table. Make it sparse=True, freeze it, or use a larger batch."
    elif "random" in lead.cost.special:
        text = "Drawing random numbers is the cost. Draw fewer, such as one dropout mask for a whole channel."
    elif "attention" in lead.name:
        mask = "" if lead.cost.masked_macs else ", and is_causal in place of a causal mask"
        text = f"Attention does better with wider heads and longer sequences{mask}."
    elif "conv" in lead.name:
        text = "Small or depthwise convolutions reuse little of what they load. Use a larger batch."
    elif lead.cost.macs:
        text = _product_advice(finding, lead)
    else:
        text = "Try contiguous inputs, an in-place form, or smaller pieces that stay in cache."
    return f"{text} (Not measured.)"


def _product_advice(finding: Finding, lead: OperatorCall) -> str:
    narrower = ", or a narrower dtype" * any(value.dtype.itemsize > 2 for value in lead.inputs)
    sides = [size for value in lead.inputs if len(value.shape) > 1 for size in value.shape[-2:]]
    if finding.bound == "memory":
        return f"It does little arithmetic for each byte. Use a larger batch{narrower}."
    if sides and min(sides) < _THIN:
        return f"A side of {min(sides)} makes a thin product. Use a larger batch, or fewer, wider layers."
    return f"The matrices are large enough. Try contiguous operands with sides in multiples of 64{narrower}."
