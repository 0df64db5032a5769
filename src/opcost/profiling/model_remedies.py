"""Choosing the changes to try on the whole call, and keeping those that agree and are faster."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from opcost.acceleration.forwards import installed_on
from opcost.acceleration.interface import acceleration_of
from opcost.counting.counter import count_call
from opcost.counting.pricing import Pricer
from opcost.errors import OpcostError
from opcost.hardware import memory_bytes
from opcost.measure.timers import HostTimer, Timer
from opcost.profiling import call_remedies, changes
from opcost.profiling.benchmarks import Benchmarks
from opcost.profiling.changes import Proposal
from opcost.profiling.frames import is_plain_tensor
from opcost.profiling.records import OperatorCall
from opcost.profiling.runs import TimedRun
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
    attempted_accelerations: dict[bool, Swaps] = field(default_factory=dict)  # By `freeze`, won or not.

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
        dtype = self.dtype[0] if self.dtype else None
        others = dtype, self.quantization, self.optimizer, self.checkpoints
        return tuple(sorted([*self.for_model, *filter(None, others)], key=lambda r: -r.saved_seconds))


class _Dismissed(Exception):
    """A change is no remedy. The message is the reason."""


class RemedySearch:
    """A search among the changes that suit a timed run, the quickest to try first."""

    def __init__(
        self,
        participants: Participants,
        snapshot: Snapshot,
        run: TimedRun,
        peak_bytes: int,
        timer: Timer,
        benchmarks: Benchmarks,
    ) -> None:
        self._participants, self._snapshot = participants, snapshot
        self._timer, self._benchmarks = timer, benchmarks
        self._call = participants.call
        self._calls, self._device = run.calls, run.device
        self._seconds = run.whole.median
        self._peak_bytes = peak_bytes
        self._phases = {call.place.phase for call in run.calls}
        self._found = ModelRemedies()
        self._deadline = timer.now() + _SECONDS_ALLOWED

    def search(self) -> ModelRemedies:
        """Try each change that suits the run, and return the outcomes."""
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
        """Return False for code that is compiled, exported or accelerated, which a change would make miss."""
        modules = [] if self._call.module is None else list(self._call.module.modules())
        fixed = (torch.jit.ScriptModule, torch.fx.GraphModule, torch.export.UnflattenedModule)
        is_fixed = any(isinstance(module, fixed) for module in modules) or installed_on(modules)
        return not (is_fixed or is_compiled(self._call.model) or is_compiled(self._call.module))

    def _try_optimizer(self) -> None:
        for flag in ("fused", "foreach"):
            change = changes.optimizer_flag(self._call, self._participants.optimizers, flag)
            if change and "optimizer" in self._phases and not self._found.optimizer:
                self._found.optimizer = self._try(change, more_bytes=4 * distinct_bytes(self._call.state))

    def _try_checkpoints(self) -> None:
        """Try the call without checkpointing. If that is faster, keep it with its cost in memory."""
        repeated = [call for call in self._calls if call.place.phase == "recompute" and not call.is_free]
        if not self._matters(repeated):
            return
        change = changes.no_checkpoints(self._call)
        if remedy := self._try(change, more_bytes=sum(t.bytes for call in repeated for t in call.outputs)):
            with change.applied() as call:
                peak = count_call(call, Pricer(), snapshot=self._snapshot).peak_bytes or 0
            before, after = units.size(self._peak_bytes), units.size(peak)
            caveat = f"The peak memory is then {after}, where it is now {before}."
            self._found.checkpoints = replace(remedy, caveat=caveat, costs_memory=True)

    def _try_layout(self) -> None:
        if self._matters([call for call in self._calls if call_remedies.prefers_channels_last(call)]):
            self._found.layout = self._try(changes.channels_last(self._call))

    def _try_dtype(self) -> None:
        """Try another dtype: on one product first, as a processor without it can be 100 times slower."""
        products = [
            c for c in self._calls if c.place.phase == "forward" and c.cost and c.cost.macs and c.inputs
        ]
        if not (self._matters(products) and self._call.state):
            return
        alike: dict[tuple[str, ...], list[OperatorCall]] = defaultdict(list)
        for call in products:
            alike[call.signature].append(call)
        probe = max(alike.values(), key=lambda calls: sum(call.seconds for call in calls))[0]
        old = probe.inputs[0].dtype
        # Under autocast, or where the weights are quantised, the dtype isn't the model's to choose.
        if old not in _OTHER_DTYPE or all(tensor.dtype != old for tensor in self._call.state):
            return
        new = _OTHER_DTYPE[old]
        change = changes.other_dtype(self._call, old, new, self._device, trains="backward" in self._phases)
        timings = call_remedies.time_dtype(probe, new, False, self._benchmarks)
        if not (timings and timings.before.best > timings.after.best):
            self._dismiss(change.name, "the costliest product is no faster in it")
        elif remedy := self._try(change, more_bytes=2 * distinct_bytes(self._call.state)):
            self._found.dtype = remedy, new

    def _try_accelerate(self) -> None:
        """Try `accelerate`, plain, frozen and in int8. As the likeliest remedy, it has its own time."""
        start = self._timer.now()
        self._deadline = start + _SECONDS_ALLOWED
        self._attempt(
            "accelerate", partial(self._accelerate, freeze=False), _RUNS_FOR_A_CHANGE * self._seconds
        )
        if False not in self._found.attempted_accelerations or not self._may_gain_by_freezing():
            return
        weight_bytes = distinct_bytes(self._call.state)
        frozen = partial(self._accelerate, freeze=True)
        self._attempt("accelerate with freeze", frozen, self._timer.now() - start, weight_bytes)
        likely_seconds = (self._timer.now() - start) / 2
        self._found.quantization = self._attempt(
            "accelerate in int8", self._quantize, likely_seconds, weight_bytes // 2
        )

    def _may_gain_by_freezing(self) -> bool:
        """Return whether the run is inference on a CPU, with products that take weights."""
        products = (call for call in self._calls if call.cost and call.cost.macs)
        has_weights = any(value.weight for call in products for value in call.inputs)
        return has_weights and "backward" not in self._phases and self._device.type == "cpu"

    def _accelerate(self, freeze: bool) -> Remedy:
        """Try `accelerate` on the call, and keep it as a remedy if it wins."""
        result = self._found.attempted_accelerations[freeze] = acceleration_of(self._call, freeze)
        if freeze:
            remedy = self._as_remedy(result, ["freeze=True"], [_frozen_caveat(result)])
        else:
            remedy = self._as_remedy(result, [], [])
        self._found.accelerations.append((remedy, result))
        return remedy

    def _quantize(self) -> Remedy:
        """Try int8, which is advised only if it beats every acceleration that keeps the numbers."""
        result = acceleration_of(self._call, True, "int8")
        changed = f"This changes the numbers: the outputs differ by {units.percent(result.error, 1)}."
        remedy = self._as_remedy(result, ['quantize="int8"'], [changed, _frozen_caveat(result)])
        return replace(remedy, changes_numbers=True)

    def _as_remedy(self, result: Swaps, options: list[str], caveats: list[str]) -> Remedy:
        """Describe the call of `accelerate`, with ``options``, that gave a result. Dismiss it if it lost."""
        speedup = result.speedup
        if not result.swaps or speedup is None:
            reasons = {left.reason for left in result.left if not left.operator}
            raise _Dismissed(reasons.pop() if len(reasons) == 1 else "it swaps nothing")
        if result.within_noise or speedup < _LEAST_GAIN:
            raise _Dismissed(_NO_GAIN)
        if any(speedup < _LEAST_GAIN * plain.speedup for plain, _ in self._found.accelerations):
            raise _Dismissed("no faster than without")
        call = self._call
        arguments = ["model" if call.model is call.module else "function", "args"]
        if call.kwargs:
            arguments.append("kwargs")
        if call.backward:
            arguments.append("backward=True")
        if "backward" not in self._phases and any(one.grad_enabled for one in self._calls):
            caveats = [*caveats, "Both were timed under torch.no_grad(), which the gain needs."]
        text = f"Call opcost.accelerate({', '.join(arguments + options)})"
        return Remedy(text, speedup, self._seconds * (1 - 1 / speedup), caveat=" ".join(caveats))

    def _try(self, change: Proposal, more_bytes: int = 0) -> Remedy | None:
        """Return the change as a remedy, if it agrees with the original and wins."""
        likely_seconds = _RUNS_FOR_A_CHANGE * self._seconds
        return self._attempt(change.name, partial(self._run_trial, change), likely_seconds, more_bytes)

    def _run_trial(self, change: Proposal) -> Remedy:
        with Trial(self._participants, change, self._snapshot) as trial:
            verdict = trial.check()
            if verdict.difference:
                raise _Dismissed(f"its results don't agree: {verdict.difference}")
            if verdict.gap in _UNCHECKED:
                raise _Dismissed(_UNCHECKED[verdict.gap])
            # Wall times, so that a device's wait for the host counts too.
            timings = trial.time(HostTimer(self._timer.now), _TIMING_SECONDS)
        if not is_clear_gain(timings) or timings.speedup < _LEAST_GAIN:
            raise _Dismissed(_NO_GAIN)
        share_saved = 1 - 1 / timings.speedup
        remedy = Remedy(change.instruction, timings.speedup, self._seconds * share_saved)
        if change.is_in_optimizer:
            step = sum(call.seconds for call in self._calls if call.place.phase == "optimizer")
            remedy = replace(remedy, saved_seconds=step * share_saved, timed="the optimizer's step")
        if change.changes_numbers:
            amount = f": the outputs differ by {units.percent(verdict.error, 1)}" if verdict.error else ""
            remedy = replace(remedy, changes_numbers=True, caveat=f"This changes the numbers{amount}.")
        return remedy

    def _attempt(
        self, name: str, attempt: Callable[[], Remedy], likely_seconds: float, more_bytes: int = 0
    ) -> Remedy | None:
        """Run an attempt if there is time and room, and return its remedy. Otherwise note why not."""
        memory = memory_bytes(self._device)
        if self._timer.now() + likely_seconds > self._deadline:
            reason = "not tried, as it would take too long"
        elif more_bytes and memory and self._peak_bytes + more_bytes > _SHARE_OF_MEMORY * memory:
            reason = "not tried, as it might not fit in memory"
        else:
            log.info("trying %s", name)
            try:
                return attempt()
            except _Dismissed as dismissal:
                reason = str(dismissal)
            except Exception as error:
                raise_if_internal(error)
                log.debug("the call fails with %s", name, exc_info=error)
                is_ours = isinstance(error, OpcostError)
                reason = str(error) if is_ours else f"it raises {type(error).__name__}"
            finally:
                self._snapshot.restore()
        self._dismiss(name, reason)
        return None

    def _dismiss(self, name: str, reason: str) -> None:
        self._found.dismissed.append(f"{name} ({reason})")

    def _matters(self, calls: Sequence[OperatorCall]) -> bool:
        seconds = sum(part.seconds for call in calls for part in (call, *call.backward_calls))
        return bool(calls) and seconds >= _LEAST_SHARE * sum(call.seconds for call in self._calls)


def _frozen_caveat(result: Swaps) -> str:
    size = units.size(result.frozen_bytes)
    return f"The weights must then stay as they are, and their packed copies take {size}."
