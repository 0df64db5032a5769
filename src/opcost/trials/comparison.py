"""Comparing the results of a changed run with the original's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

import torch
from torch import Tensor

from opcost.measure.agreement import Deviation, is_discrete, median_size, tolerance_for
from opcost.trials.results import Key, ModuleCall, Results, Role, Values
from opcost.trials.values import Value, form_of

_LONGEST_FORM = 60


@dataclass(frozen=True)
class Difference:
    """A value that a change alters by more than rounding would."""

    key: Key
    amount: str

    def __str__(self) -> str:
        return f"{self.key.name} {self.amount}"


class Gap(Enum):
    """A reason why some of the results couldn't be compared."""

    UNREPEATABLE = auto()  # The original differs from itself.
    DIVERGED = auto()  # Rounding tipped a choice, such as a token's, and what follows differs with reason.
    NO_RESULTS = auto()
    OPAQUE = auto()  # An output is an object whose contents can't be read.


@dataclass(frozen=True)
class Verdict:
    """The outcome of a comparison."""

    difference: Difference | None = None
    gap: Gap | None = None
    error: float = 0.0  # The largest relative error of an output.


@dataclass
class Comparison:
    """The rules by which runs are held against the original's results."""

    expected: Results
    narrow: bool
    ignores_dtypes: bool = False
    noisy: Sequence[Results] = ()
    """Runs of the original with noise, which show what rounding can change."""

    def judge(self, found: Results) -> Verdict:
        """Find the first value that differs, in the order in which the run computed them."""
        expected, error = self.expected, 0.0
        for index, (theirs, ours) in enumerate(zip(expected.calls, found.calls, strict=False)):
            if index and self._compare(theirs.inputs, ours.inputs, ()).difference:
                return Verdict(gap=Gap.DIVERGED, error=error)
            noisy = [run.calls[index].outputs for run in self.noisy if index < len(run.calls)]
            verdict = self._compare(theirs.outputs, ours.outputs, noisy)
            if verdict.difference:
                return verdict
            error = max(error, verdict.error)
        chose_otherwise = self._compare(_choices(expected.values), found.values, ()).difference
        if chose_otherwise and expected.calls:  # The modules agreed, and the code around them is unchanged.
            return Verdict(gap=Gap.DIVERGED, error=error)
        # State that only one run changed is held against its value from before.
        changed_by_one = found.values.keys() & expected.unchanged
        wanted = expected.values | {key: expected.unchanged[key] for key in changed_by_one}
        noisy = [{**run.unchanged, **run.values} for run in self.noisy]
        verdict = self._compare(wanted, {**found.unchanged, **found.values}, noisy)
        verdict = replace(verdict, error=max(error, verdict.error))
        if chose_otherwise and not verdict.difference:
            return replace(verdict, gap=Gap.DIVERGED)
        if not (expected.calls or any(isinstance(value, Tensor) for value in wanted.values())):
            return replace(verdict, gap=Gap.NO_RESULTS)
        outputs = (expected.values, *(call.outputs for call in expected.calls))
        if any(key.is_opaque for values in outputs for key in values):
            return replace(verdict, gap=Gap.OPAQUE)
        return verdict

    @cached_property
    def _gradient_size(self) -> float:
        gradients = (value for key, value in self.expected.values.items() if key.role is Role.GRADIENT)
        return median_size([value for value in gradients if isinstance(value, Tensor)])

    def _compare(self, expected: Values, found: Values, noisy: Sequence[Values]) -> Verdict:
        error = 0.0
        for key, wanted in expected.items():
            if key.is_optional and key not in found:
                continue
            tolerance = tolerance_for(narrow=self.narrow, gradient=key.role in (Role.GRADIENT, Role.UPDATE))
            # A gradient that is truly zero, such as that of a bias before a norm, is all rounding.
            least_size = tolerance / 10 * self._gradient_size if key.role is Role.GRADIENT else 0.0
            value = found.get(key, "missing")
            if self.ignores_dtypes and isinstance(value, Tensor) and isinstance(wanted, Tensor):
                value = value.to(wanted.dtype)
            others = [run.get(key, "missing") for run in noisy]
            deviation = _deviation(wanted, value, tolerance, least_size)
            if deviation is None:
                if form_of(value) == form_of(wanted) or _changes_form(wanted, value, others):
                    continue
                ours, theirs = form_of(value)[:_LONGEST_FORM], form_of(wanted)[:_LONGEST_FORM]
                return Verdict(Difference(key, f"is {ours} in place of {theirs}"))
            is_close = deviation.is_within(tolerance)
            if not is_close and not _is_rounding(key, wanted, deviation, others, tolerance):
                return Verdict(Difference(key, str(deviation)))
            if key.role is Role.OUTPUT:
                error = max(error, deviation.relative)
        return Verdict(error=error)


def repeated_exactly(first: Results, second: Results) -> Results:
    """Return the floats that two runs share to the last bit. Integers might be equal by chance."""

    def shared(ours: Values, theirs: Values) -> Values:
        same: Values = {}
        for key, value in ours.items():
            if isinstance(value, Tensor) and not is_discrete(value):
                deviation = _deviation(value, theirs.get(key, "missing"), 1.0)
                if deviation is not None and not deviation.norm:
                    same[key] = value
        return same

    pairs = zip(first.calls, second.calls, strict=False)
    calls = [ModuleCall(ours.inputs, shared(ours.outputs, theirs.outputs)) for ours, theirs in pairs]
    return Results(calls, shared(first.values, second.values))


def _choices(values: Values) -> Values:
    """Return the outputs that aren't floats, such as tokens, labels and text."""
    return {
        key: value
        for key, value in values.items()
        if key.role is Role.OUTPUT and (isinstance(value, str) or is_discrete(value))
    }


def _deviation(expected: Value, found: Value, tolerance: float, least_size: float = 0.0) -> Deviation | None:
    """Compare two values' elements. Returns None if they have none, or differ in form."""
    if isinstance(expected, str) or isinstance(found, str) or form_of(expected) != form_of(found):
        return None
    with torch.no_grad():
        return Deviation.between(
            expected.to_dense(), found.to_dense().to(expected.device), tolerance, least_size
        )


def _changes_form(expected: Value, found: Value, noisy: Sequence[Value]) -> bool:
    """Return whether noise changes a value's form too, as it may the number of scores above a threshold."""
    if isinstance(expected, Tensor) and isinstance(found, Tensor) and expected.shape == found.shape:
        return False
    return any(form_of(value) != form_of(expected) for value in noisy)


def _is_rounding(
    key: Key, expected: Value, deviation: Deviation, noisy: Sequence[Value], tolerance: float
) -> bool:
    """Return whether noise explains a deviation. An output that rounding ruins is never accepted."""
    moves = [move for value in noisy if (move := _deviation(expected, value, tolerance))]
    if not moves or (key.role is Role.OUTPUT and deviation.is_ruinous(moves, tolerance)):
        return False
    return deviation.is_like(moves)
