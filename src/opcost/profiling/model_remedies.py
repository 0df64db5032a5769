"""Choosing the changes to try on the whole call, and keeping those that agree and are faster."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch

from opcost.acceleration.forwards import installed_on
from opcost.acceleration.interface import acceleration_of
from opcost.counting import count
from opcost.errors import OpcostError
from opcost.hardware import memory_bytes
from opcost.measure.timers import HostTimer, Timer
from opcost.profiling import call_remedies, changes
from opcost.profiling.benchmarks import Benchmarks
from opcost.profiling.changes import Proposal
from opcost.profiling.frames import is_plain_tensor
from opcost.profiling.records import OperatorCall
from opcost.reports import units
from opcost.reports.measurement import Remedy
from opcost.reports.swaps import Swaps
from opcost.runtime.snapshot import Snapshot
from opcost.runtime.tensors import distinct_bytes, has_values
from opcost.torch_private.compiled import is_compiled
from opcost.trials.comparison import Gap
from opcost.trials.discovery import Participants
from opcost.trials.failures import raise_if_internal
from opcost.trials.timing import is_clear_gain
from opcost.trials.trial import Trial

# For `accelerate`, and again for the other changes. None is started that is likely to end later.
_SECONDS_ALLOWED = 60.0
_RUNS_FOR_A_CHANGE = 10
_TIMING_SECONDS = 0.5
_LEAST_SHARE = 0.05  # Of the operators' time, for the work that a change can speed up.
_LEAST_GAIN = 1.05
_SHARE_OF_MEMORY = 0.5
_OTHER_DTYPE = {
    torch.float64: torch.float32,
    torch.float32: torch.bfloat16,
    torch.bfloat16: torch.float32,
    torch.float16: torch.float32,
}
_NO_GAIN = "no faster beyond the noise"
_UNCHECKED = {
    Gap.UNREPEATABLE: "it can't be checked, as the call differs from run to run",
    Gap.NO_RESULTS: "it can't be checked, as the call gives no results",
}
_FREEZE = "The weights must then stay as they are, and their packed copies take {}."

log = logging.getLogger("opcost")


@dataclass
class ModelRemedies:
    """The changes to the whole call that won, and the reasons for the rest."""

    accelerations: list[tuple[Remedy, Swaps]] = field(default_factory=list)  # Without `freeze` first.
    quantization: Remedy | None = None
    layout: Remedy | None = None
    dtype: tuple[Remedy, torch.dtype] | None = None
    optimizer: Remedy | None = None
    checkpoints: Remedy | None = None
    dismissed: list[str] = field(default_factory=list)

    @property
    def for_model(self) -> list[Remedy]:
        """The remedies that speed up the forward and backward passes, and keep the numbers."""
        return [*(remedy for remedy, _ in self.accelerations), *filter(None, [self.layout])]

    def saved_in_all(self, saved_by_edits: float) -> float:
        """The best saving in the model, whose remedies overlap, plus the saving in the optimizer."""
        best = max([saved_by_edits, *(remedy.saved_seconds for remedy in self.for_model)])
        return best + (self.optimizer.saved_seconds if self.optimizer else 0.0)

    def ranked(self) -> tuple[Remedy, ...]:
        """All the remedies, the greatest saving first."""
        others = self.dtype and self.dtype[0], self.quantization, self.optimizer, self.checkpoints
        return tuple(sorted([*self.for_model, *filter(None, others)], key=lambda r: -r.saved_seconds))


@dataclass
class RemedySearch:
    """Tries the changes that suit a recorded run, the quickest to try first."""

    participants: Participants
    calls: Sequence[OperatorCall]
    seconds: float  # Of one run.
    peak_bytes: int
    device: torch.device
    snapshot: Snapshot
    timer: Timer
    benchmarks: Benchmarks
    accelerations: dict[bool, Swaps]  # Gains `accelerate`'s results, by ``freeze``.

    def run(self) -> ModelRemedies:
        """Try each change that suits the run, and return the outcomes."""
        self._call, self._found = self.participants.call, ModelRemedies()
        self._deadline = self.timer.now() + _SECONDS_ALLOWED
        self._phases = {call.place.phase for call in self.calls}
        self._try_optimizer()
        if self._is_plain_model():
            self._try_checkpoints()
            # Quantised and offloaded weights can't be converted as they lie.
            if all(is_plain_tensor(tensor) and has_values(tensor) for tensor in self._call.state):
                self._try_layout()
                self._try_dtype()
            if self._call.module is not None:
                self._try_accelerate()
        return self._found

    def _is_plain_model(self) -> bool:
        """False for code that is compiled, exported or accelerated, which a change would make miss."""
        modules = [] if self._call.module is None else list(self._call.module.modules())
        fixed = (torch.jit.ScriptModule, torch.fx.GraphModule, torch.export.UnflattenedModule)
        is_fixed = any(isinstance(module, fixed) for module in modules) or installed_on(modules)
        return not (is_fixed or is_compiled(self._call.model) or is_compiled(self._call.module))

    def _try_optimizer(self) -> None:
        for flag in ("fused", "foreach"):
            change = changes.optimizer_flag(self._call, self.participants.optimizers, flag)
            if change and "optimizer" in self._phases and not self._found.optimizer:
                self._found.optimizer = self._try(change, more_bytes=4 * distinct_bytes(self._call.state))

    def _try_checkpoints(self) -> None:
        """Try the call without checkpointing. If that is faster, keep it with its cost in memory."""
        repeated = [call for call in self.calls if call.place.phase == "recompute" and not call.is_free]
        if not self._matters(repeated):
            return
        change = changes.no_checkpoints(self._call)
        if remedy := self._try(change, more_bytes=sum(t.bytes for call in repeated for t in call.outputs)):
            with change.applied() as call:
                peak = count(call).peak_bytes or 0
            sizes = units.size(self.peak_bytes), units.size(peak)
            caveat = f"The peak memory is then {sizes[1]}, where it is now {sizes[0]}."
            self._found.checkpoints = replace(remedy, caveat=caveat, costs_memory=True)

    def _try_layout(self) -> None:
        if self._matters([call for call in self.calls if call_remedies.prefers_channels_last(call)]):
            self._found.layout = self._try(changes.channels_last(self._call))

    def _try_dtype(self) -> None:
        """Try another dtype: on one product first, as a processor without it can be 100 times slower."""
        products = [
            c for c in self.calls if c.place.phase == "forward" and c.cost and c.cost.macs and c.inputs
        ]
        if not (self._matters(products) and self._call.state):
            return
        times: Counter[tuple[str, ...]] = Counter()
        for call in products:
            times[(call.name, *map(str, call.inputs))] += call.seconds  # type: ignore[assignment]
        probe = max(products, key=lambda call: times[(call.name, *map(str, call.inputs))])
        old, trains = probe.inputs[0].dtype, "backward" in self._phases
        # Under autocast, or where the weights are quantised, the dtype isn't the model's to choose.
        if old not in _OTHER_DTYPE or all(tensor.dtype != old for tensor in self._call.state):
            return
        new = _OTHER_DTYPE[old]
        change = changes.other_dtype(self._call, old, new, self.device, trains)
        timings = call_remedies.time_dtype(probe, new, False, self.benchmarks)
        if not (timings and timings.before.best > timings.after.best):
            self._dismiss(change.name, "the costliest product is no faster in it")
        elif remedy := self._try(change, more_bytes=2 * distinct_bytes(self._call.state)):
            self._found.dtype = remedy, new

    def _try_accelerate(self) -> None:
        """Try `accelerate`, plain, frozen and in int8. As the likeliest remedy, it has its own time."""
        start = self.timer.now()
        self._deadline = start + _SECONDS_ALLOWED
        self._try_acceleration(False, "accelerate", _RUNS_FOR_A_CHANGE * self.seconds)
        plain = self.accelerations.get(False)
        has_weights = any(
            call.cost and call.cost.macs and any(t.weight for t in call.inputs) for call in self.calls
        )
        if plain is not None and has_weights and "backward" not in self._phases and self.device.type == "cpu":
            self._try_acceleration(True, "accelerate with freeze", self.timer.now() - start)
            self._try_quantization((self.timer.now() - start) / 2)

    def _try_quantization(self, likely_seconds: float) -> None:
        """Try int8. It is advised only if it beats every acceleration that keeps the numbers."""

        def attempt() -> str:
            result = acceleration_of(self._call, True, "int8")
            if reason := self._why_not_advised(result):
                return reason
            changed = f"This changes the numbers: the outputs differ by {units.percent(result.error, 1)}."
            remedy = self._accelerating(
                result, ', quantize="int8"', [changed, _FREEZE.format(units.size(result.frozen_bytes))]
            )
            self._found.quantization = replace(remedy, changes_numbers=True)
            return ""

        self._attempt("accelerate in int8", attempt, likely_seconds, distinct_bytes(self._call.state) // 2)

    def _try_acceleration(self, freeze: bool, name: str, likely_seconds: float) -> None:
        """Try `accelerate` on the call, and keep it as a remedy or note why it isn't advised."""
        call = self._call

        def attempt() -> str:
            result = self.accelerations[freeze] = acceleration_of(call, freeze)
            if reason := self._why_not_advised(result):
                return reason
            caveats = [_FREEZE.format(units.size(result.frozen_bytes))] * freeze
            self._found.accelerations.append(
                (self._accelerating(result, ", freeze=True" * freeze, caveats), result)
            )
            return ""

        self._attempt(name, attempt, likely_seconds, distinct_bytes(call.state) * freeze)

    def _why_not_advised(self, result: Swaps) -> str:
        """Return why an acceleration is no remedy, or nothing if it is one."""
        if not result.swaps or result.speedup is None:
            reasons = {left.reason for left in result.left if not left.operator}
            return reasons.pop() if len(reasons) == 1 else "it swaps nothing"
        if result.within_noise or result.speedup < _LEAST_GAIN:
            return _NO_GAIN
        if any(result.speedup < _LEAST_GAIN * plain.speedup for plain, _ in self._found.accelerations):
            return "no faster than without"
        return ""

    def _accelerating(self, result: Swaps, option: str, caveats: list[str]) -> Remedy:
        """Describe the call of `accelerate` that gave a result. `option` is its last keyword, as text."""
        call, speedup = self._call, result.speedup or 1.0
        subject = "model" if call.model is call.module else "function"
        options = ", kwargs" * bool(call.kwargs) + ", backward=True" * bool(call.backward) + option
        if "backward" not in self._phases and any(c.grad_enabled for c in self.calls):
            caveats = [*caveats, "Both were timed under torch.no_grad(), which the gain needs."]
        text = f"Call opcost.accelerate({subject}, args{options})"
        return Remedy(text, speedup, self.seconds * (1 - 1 / speedup), caveat=" ".join(caveats))

    def _try(self, change: Proposal, more_bytes: int = 0) -> Remedy | None:
        """The change as a remedy, if it agrees with the original and wins."""
        won = []

        def attempt() -> str:
            with Trial(self.participants, change, self.snapshot) as trial:
                verdict = trial.check()
                if verdict.difference:
                    return f"its results don't agree: {verdict.difference}"
                if verdict.gap in _UNCHECKED:
                    return _UNCHECKED[verdict.gap]
                # Wall times, so that a device's wait for the host counts too.
                timings = trial.time(HostTimer(self.timer.now), _TIMING_SECONDS)
            if not is_clear_gain(timings) or timings.speedup < _LEAST_GAIN:
                return _NO_GAIN
            timed = [call for call in self.calls if call.place.phase == "optimizer"]
            whole = sum(call.seconds for call in timed) if change.is_in_optimizer else self.seconds
            remedy = Remedy(change.instruction, timings.speedup, whole * (1 - 1 / timings.speedup))
            if change.is_in_optimizer:
                remedy = replace(remedy, timed="the optimizer's step")
            if change.changes_numbers:
                amount = f": the outputs differ by {units.percent(verdict.error, 1)}" * bool(verdict.error)
                remedy = replace(remedy, changes_numbers=True, caveat=f"This changes the numbers{amount}.")
            won.append(remedy)
            return ""

        self._attempt(change.name, attempt, _RUNS_FOR_A_CHANGE * self.seconds, more_bytes)
        return won[0] if won else None

    def _attempt(self, name: str, attempt: Callable[[], str], likely_seconds: float, more_bytes: int) -> None:
        """Run an attempt if there is time and room. It returns the reason for a failure, or nothing."""
        memory = memory_bytes(self.device)
        if self.timer.now() + likely_seconds > self._deadline:
            reason = "not tried, as it would take too long"
        elif more_bytes and memory and self.peak_bytes + more_bytes > _SHARE_OF_MEMORY * memory:
            reason = "not tried, as it might not fit in memory"
        else:
            log.info("trying %s", name)
            try:
                reason = attempt()
            except Exception as error:
                raise_if_internal(error)
                log.debug("the call fails with %s", name, exc_info=error)
                is_ours = isinstance(error, OpcostError)
                reason = str(error) if is_ours else f"it raises {type(error).__name__}"
            finally:
                self.snapshot.restore()
        if reason:
            self._dismiss(name, reason)

    def _dismiss(self, name: str, reason: str) -> None:
        self._found.dismissed.append(f"{name} ({reason})")

    def _matters(self, calls: Sequence[OperatorCall]) -> bool:
        seconds = sum(part.seconds for call in calls for part in (call, *call.backward_calls))
        return bool(calls) and seconds >= _LEAST_SHARE * sum(call.seconds for call in self.calls)
