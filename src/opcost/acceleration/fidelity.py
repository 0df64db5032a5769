"""Measuring how far a quantised call's outputs are from the original's.

A function that chooses from logits again and again, as `generate` does, is *led*: it is handed the original's
logits at each step, so that both runs follow the same tokens. It is then judged by the outputs of its
modules.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opcost.measure.agreement import Deviation, is_discrete
from opcost.runtime.call import Call
from opcost.torch_private.module_state import calls_wrapped
from opcost.trials.discovery import Participants
from opcost.trials.values import copy_of, held_data, is_object, parts_of

_MOST_BYTES = 64 << 20  # A module's later calls aren't recorded once its outputs take this much.
_GUESSED = ".guessed logits"  # The name of a bare tensor that seems to come from a classifier.
_CLASSIFIERS = frozenset({"fc", "head", "heads", "classifier", "lm_head"})
Outputs = dict[str, Tensor]


class Fidelity(NamedTuple):
    """How a quantised run differs from the original."""

    error: float
    """The largest relative distance of an output, over all the calls that gave it."""
    divergence: float | None = None
    """The mean Kullback-Leibler divergence of the logits' distributions from the original's, in nats."""
    agreement: float | None = None
    """The share of those distributions whose likeliest choice is the original's."""


@dataclass
class Recording:
    """Copies of the outputs of one run."""

    calls: dict[nn.Module, list[Outputs]] = field(default_factory=lambda: defaultdict(list))
    """The outputs of the first calls of each outermost module."""
    result: Outputs = field(default_factory=dict)
    """The function's own outputs, unless the run ended early."""
    is_led: bool = False
    """Whether a later run is handed these logits, and so is judged by its modules and not by its result."""


class _Enough(BaseException):
    """Ends a run that has nothing more to record. The caller's `except Exception` mustn't catch it."""


class _Recorder:
    """Stands around each call of an outermost module, and records its outputs."""

    def __init__(self, example: Participants, original: Recording | None, most_calls: float) -> None:
        self.recording, self._original, self._names = Recording(), original, example.names()
        self._bytes: Counter[nn.Module] = Counter()
        self._is_inside = False
        self._wanted: dict[nn.Module, float] = {}
        """How many of each module's calls can be compared with the original's."""
        if original:
            self._wanted = {module: min(len(calls), most_calls) for module, calls in original.calls.items()}

    def __call__(self, module: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside:
            return run(*args, **kwargs)
        if self._original and self._original.is_led and not any(map(self._has_room_for, self._wanted)):
            raise _Enough
        self._is_inside = True
        try:
            output = run(*args, **kwargs)
        finally:
            self._is_inside = False
        if self._has_room_for(module):
            self._record(module, output)
        return output

    def _has_room_for(self, module: nn.Module) -> bool:
        if self._original:
            return len(self.recording.calls[module]) < self._wanted.get(module, 0)
        return self._bytes[module] < _MOST_BYTES

    def _record(self, module: nn.Module, output: Any) -> None:
        name = self._names[module]
        if isinstance(output, Tensor) and _ends_in_classifier(module):
            name += _GUESSED
        parts, calls = _parts(output, name), self.recording.calls[module]
        calls.append(_copies(parts))
        self._bytes[module] += sum(copy.nbytes for copy in calls[-1].values())
        if self._original and self._original.is_led:
            _replace_logits(parts, self._original.calls[module][len(calls) - 1])


def _replace_logits(parts: dict[str, Any], original: Outputs) -> None:
    """Overwrite an output's logits with the original's, unless they have another shape or are broadcast."""
    for name in filter(_is_logits, original):
        found = parts.get(name)
        if isinstance(found, Tensor) and found.shape == original[name].shape and all(found.stride()):
            found.data.copy_(original[name])


def record(
    example: Participants, call: Call, original: Recording | None = None, most_calls: float = math.inf
) -> Recording:
    """Run a call once. Beside an `original`, no more than `most_calls` calls of each module are recorded."""
    recorder = _Recorder(example, original, most_calls)
    recording = recorder.recording
    with suppress(_Enough), call.grad_mode(), calls_wrapped(example.outermost, recorder):
        recording.result = _copies(_parts(call.forward(), "output"))
    names = [
        name for calls in recording.calls.values() if len(calls) > 1 for name in calls[0] if _is_logits(name)
    ]
    if not all(map(is_discrete, recording.result.values())):  # The function may be a regressor's loop.
        names = [name for name in names if not name.endswith(_GUESSED)]
    recording.is_led = bool(names)
    return recording


def _ends_in_classifier(module: nn.Module) -> bool:
    """Return whether a module's last linear layer has a name that is usual for one that gives logits."""
    paths = [name for name, part in module.named_modules() if isinstance(part, nn.Linear)]
    return bool(paths) and not _CLASSIFIERS.isdisjoint(paths[-1].split("."))


def _is_logits(name: str) -> bool:
    return name.rstrip("']").endswith("logits")


def _parts(output: Any, path: str) -> dict[str, Any]:
    """Take an output apart. Objects, such as a key-value cache, are opened only if it has no tensor else."""
    parts = {name: part for name, part in parts_of(output, path) if not is_object(part)}
    if not any(isinstance(part, Tensor) for part in parts.values()):
        parts.update(held_data(output, path))
    return parts


def _copies(parts: dict[str, Any]) -> Outputs:
    copies = {name: copy_of(part) for name, part in parts.items()}
    return {name: copy.detach() for name, copy in copies.items() if isinstance(copy, Tensor) and copy.numel()}


def compare(original: Recording, found: Recording) -> Fidelity | None:
    """Compare two runs, as far as both were recorded. Returns None if there is nothing to compare."""
    runs = [
        pair
        for module, calls in original.calls.items()
        for pair in zip(calls, found.calls[module], strict=False)
    ]
    pairs = _paired(runs)
    logits = [pair for name in filter(_is_logits, pairs) for pair in pairs[name] if not is_discrete(pair[0])]
    if not original.is_led:
        own = _paired([(original.result, found.result)])
        # A function that gives only labels or text hides most of the error, so its modules count too.
        pairs = own if _has_floats(own) else pairs | own
        if any(len(calls) > 1 for calls in original.calls.values()):
            logits = []
    if not pairs:
        return None
    error = max(map(_distance, pairs.values()))
    choices = [pair for pair in logits if pair[0].dim() and pair[0].size(-1) > 1]
    if choices and math.isfinite(error):
        return Fidelity(error, *_compare_choices(choices))
    return Fidelity(error)


def _paired(runs: Sequence[tuple[Outputs, Outputs]]) -> dict[str, list[tuple[Tensor, Tensor]]]:
    """Gather each output's values from both sides. One that a run lacks is paired with an empty tensor."""
    pairs = defaultdict(list)
    for expected, found in runs:
        for name, value in expected.items():
            pairs[name].append((value, found.get(name, value.new_empty(0))))
    return pairs


def _has_floats(pairs: dict[str, list[tuple[Tensor, Tensor]]]) -> bool:
    return not all(is_discrete(each[0][0]) for each in pairs.values())


def _distance(pairs: Sequence[tuple[Tensor, Tensor]]) -> float:
    """Return the norm of the error over that of the values, or for integers the share that differ."""
    if any(expected.shape != found.shape for expected, found in pairs):
        return math.inf
    expected, found = (torch.cat([tensor.flatten() for tensor in side]) for side in zip(*pairs, strict=True))
    deviation = Deviation.between(expected, found, tolerance=1.0)
    return deviation.count / len(expected) if is_discrete(expected) else deviation.relative


def _compare_choices(pairs: Sequence[tuple[Tensor, Tensor]]) -> tuple[float, float]:
    """Return the mean divergence of rows of logits, and the share of rows with the same largest one."""
    divergence = agreeing = rows = 0.0
    for pair in pairs:
        expected, found = (logits.float().log_softmax(-1) for logits in pair)
        terms = torch.where(expected > -math.inf, expected.exp() * (expected - found), 0)
        divergence += float(terms.sum(dtype=torch.float64))
        agreeing += float((expected.argmax(-1) == found.argmax(-1)).sum())
        rows += expected.numel() // expected.size(-1)
    return min(max(divergence / rows, 0.0), 1e30), agreeing / rows
