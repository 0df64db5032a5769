"""Measuring how far a quantised call's outputs are from the original's.

A function such as `generate` is judged by the outputs of the modules that it calls. It is handed the
original's logits at each step, so that both runs follow the same tokens.
"""

from __future__ import annotations

import math
from collections import defaultdict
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

_MOST_BYTES = 64 << 20  # A run ends early once its modules' outputs take this much.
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

    calls: list[Outputs] = field(default_factory=list)
    """Those of each call of an outermost module."""
    result: Outputs = field(default_factory=dict)
    """The function's own, unless the run ended early."""


class _Enough(BaseException):
    """Ends a run whose recording is full. The caller's `except Exception` mustn't catch it."""


def record(
    example: Participants, call: Call, like: Recording | None = None, most_calls: float = math.inf
) -> Recording:
    """Run a call once. Its logits are replaced by those of the recording that it should be `like`."""
    recording, names, size, is_inside = Recording(), example.names(), 0, False
    expected = iter(like.calls if like else ())

    def around(module: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal size, is_inside
        if is_inside:
            return run(*args, **kwargs)
        if len(recording.calls) >= most_calls or size > _MOST_BYTES:
            raise _Enough
        is_inside = True
        try:
            output = run(*args, **kwargs)
        finally:
            is_inside = False
        is_classifier = isinstance(output, Tensor) and _ends_in_classifier(module)
        parts = _parts(output, names[module] + ".logits" * is_classifier)
        wanted = next(expected, {})
        recording.calls.append(_copies(parts))
        size += sum(copy.nbytes for copy in recording.calls[-1].values())
        for name in filter(_is_logits, wanted.keys() & parts.keys()):
            if isinstance(parts[name], Tensor) and parts[name].shape == wanted[name].shape:
                parts[name].data.copy_(wanted[name])
        return output

    with suppress(_Enough), call.grad_mode(), calls_wrapped(example.outermost, around):
        recording.result = _copies(_parts(call.forward(), "output"))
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
    return (
        parts
        if any(isinstance(part, Tensor) for part in parts.values())
        else parts | dict(held_data(output, path))
    )


def _copies(parts: dict[str, Any]) -> Outputs:
    copies = {name: copy_of(part) for name, part in parts.items()}
    return {name: copy.detach() for name, copy in copies.items() if isinstance(copy, Tensor) and copy.numel()}


def compare(original: Recording, found: Recording) -> Fidelity | None:
    """Compare two runs, as far as both went. Returns None if there is nothing to compare."""
    pairs = _paired(list(zip(original.calls, found.calls, strict=False)))
    logits = [pair for name in filter(_is_logits, pairs) for pair in pairs[name] if not is_discrete(pair[0])]
    if found.result and not logits and _has_floats(own := _paired([(original.result, found.result)])):
        pairs = own
    if not pairs:
        return None
    has_floats = _has_floats(pairs)  # A label that a near tie has tipped would hide their error.
    error = max(_distance(each) for each in pairs.values() if is_discrete(each[0][0]) != has_floats)
    choices = [pair for pair in logits if pair[0].dim() and pair[0].size(-1) > 1]
    return (
        Fidelity(error, *_compare_choices(choices)) if choices and math.isfinite(error) else Fidelity(error)
    )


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
