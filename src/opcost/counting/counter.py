"""`count` and `Counter`, the public ways to count a model's work."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import TracebackType
from typing import Any

from torch import nn

from opcost.costs import Convention, ConventionLike
from opcost.counting.assumptions import ORDINARY_INPUTS
from opcost.counting.meta import ASSUMED_WRONGLY, missing_values
from opcost.counting.model_tracker import by_name
from opcost.counting.pricing import Pricer
from opcost.counting.recorder import CostRecorder
from opcost.counting.registry import Rules
from opcost.counting.reporting import report_of
from opcost.errors import CountError
from opcost.reports.interface import Report
from opcost.runtime.call import Backward, Call, Model
from opcost.runtime.interrupts import safe_interrupts
from opcost.runtime.setup import describe_setup
from opcost.runtime.snapshot import Snapshot
from opcost.runtime.tensors import named_tensors
from opcost.torch_private.tensor_state import fake_mode_of


@contextmanager
def explaining_depth() -> Iterator[None]:
    """Turn a RecursionError into a CountError that says how to raise the limit."""
    try:
        yield
    except RecursionError as error:
        raise CountError(
            f"the model nests or recurses past Python's limit of {sys.getrecursionlimit()} frames; "
            "raise it with sys.setrecursionlimit"
        ) from error.with_traceback(None)


@safe_interrupts()
@explaining_depth()
def count(
    model: Model,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backward: Backward = False,
    convention: ConventionLike = "standard",
    strict: bool = False,
    rules: Rules | None = None,
) -> Report:
    """Run a model once and count its MACs, FLOPs, bytes and memory, leaving it and its inputs as they were.

    These are restored, even after an error or Ctrl-C:

    - Parameters, gradients, buffers, hooks, train or eval mode, and the random state.
    - The attributes of modules, of their tensors and of the arguments, such as a key-value cache.
    - The state that the code reaches through closures, globals and hooks: modules, tensors, optimizers,
      schedulers, random generators, objects with a ``load_state_dict``, and any object or container that
      holds tensors or has "cache" in its name.

    Other variables keep their changes, so the code can collect results in a list that starts empty. A warning
    names what couldn't be restored, such as an iterator. Files and the globals of installed libraries are
    neither checked nor restored.

    A lazy module is counted on a copy, with the random draws that initialise it. A TorchScript module, or an
    exported program's ``.module()``, has all its work in one row, so pass the exported program itself. torch
    can't call a tensor subclass's constructor during a count: make such a tensor beforehand, or use
    ``as_subclass``.

    Args:
        model: A module, an exported program or any function. A module runs in its current mode, train or
            eval.
        args: A tuple of positional arguments, or one value. A mapping, such as a tokenizer's output, is taken
            as keyword arguments.
        kwargs: Keyword arguments for the model.
        backward: Whether to run a backward pass too. It starts from the output's ``loss`` if there is one,
            and otherwise from the sum of its floating-point tensors, which isn't counted. It may also be a
            function from the output to the loss, whose work is counted.
        convention: How to turn the counts into FLOPs: ``"standard"``, ``"matmul"``, ``"executed"``, or a
            mapping of weights such as ``{"exp": 17}``.
        strict: Whether an operator with no cost rule is an error. Otherwise it gives a warning, and is listed
            in the report's ``uncounted``.
        rules: A mapping from operator to cost rule, in the forms that `rule` takes, for this count alone.

    Returns:
        A `Report` with the totals, and the cost of each operator in each module and phase.

    Raises:
        CountError: An argument or a rule is invalid, the model needs the values of a meta or fake tensor, or
            ``strict`` is set and an operator has no rule.
    """
    report = count_call(Call.of(model, args, kwargs, backward), Pricer(rules), convention)
    check_complete(report.uncounted, strict, stacklevel=5)
    return report


def count_call(
    call: Call, pricer: Pricer, convention: ConventionLike = "standard", snapshot: Snapshot | None = None
) -> Report:
    """Count one run of a call, and restore ``snapshot``, which by default is taken just before the run."""
    _check_convention(convention, pricer)
    setup = call.setup()
    recorder = CostRecorder(call.module, pricer)
    if recorder.plan.optimizer and not call.backward:
        call = replace(call, backward=True)
    snapshot = snapshot or Snapshot(call)
    function = call.model.forward if isinstance(call.model, nn.Module) else call.model
    arguments = by_name(function, call.args, call.kwargs)
    variables = {variable.name: variable.value for variable in snapshot.objects.variables}
    fake_mode = fake_mode_of([*call.inputs, *call.state])
    with snapshot.watching(), fake_mode, _recording(recorder, arguments, variables):
        with call.grad_mode():
            _run(call, recorder)
        return report_of(recorder, convention, setup)


class Counter:
    """A context manager that counts what this thread runs, such as a training step, without changing it.

    Each ``with`` block starts from zero. Read the result from `report`.

    Counters can be nested, and one that stays on doesn't grow in memory. On meta tensors, the values of masks
    and positions are computed only if the counter has the model.

    Backward work belongs to the module whose forward call caused it. A module's forward pre-hooks are its own
    work, and its forward hooks are its caller's. The loss and gradient clipping count as forward, as does the
    forward pass of an optimizer's closure.

    Args:
        model: The module whose submodules get rows in the report. With None, there are no rows for modules.
        convention: How to turn the counts into FLOPs, as in `count`.
        strict: Whether an operator with no cost rule is an error on leaving the block, and not a warning.
        rules: A mapping from operator to cost rule, as in `count`.

    Raises:
        CountError: An argument or a rule is invalid, the counter is entered while it is already counting, or
            ``strict`` is set and an operator has no rule.
    """

    _is_steady = False

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        convention: ConventionLike = "standard",
        strict: bool = False,
        rules: Rules | None = None,
    ) -> None:
        if not (model is None or isinstance(model, nn.Module)):
            raise CountError(f"Counter takes a module or nothing, not {type(model).__name__}")
        self._model = model
        _check_convention(convention, Pricer(rules))
        self._convention = convention
        self._strict = strict
        self._rules = rules
        self._recorder: CostRecorder | None = None
        self._block: ExitStack | None = None
        self._finished: Report | None = None

    @property
    def report(self) -> Report:
        """The `Report` of the count: so far if read inside the block, and final after it.

        Raises:
            CountError: The counter has never been entered.
        """
        if self._recorder is not None:
            setup = describe_setup(self._model, self._recorder.scopes.first_inputs)
            return report_of(self._recorder, self._convention, setup)
        if self._finished is None:
            raise CountError(
                "this Counter hasn't counted yet: use it as `with opcost.Counter(model) as counter:`"
            )
        return self._finished

    def __enter__(self) -> Counter:
        if self._block is not None:
            raise CountError("this Counter is already counting; make another to nest inside it")
        recorder = CostRecorder(self._model, Pricer(self._rules), steady=self._is_steady)
        block = _recording(recorder, {}, {})
        with ExitStack() as on_failure:
            with safe_interrupts():
                on_failure.enter_context(block)
            self._recorder, self._block = recorder, on_failure.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        assert self._block is not None
        block = self._block
        with safe_interrupts():
            try:
                self._finished = self.report
            finally:
                self._recorder = self._block = None
                block.__exit__(kind, error, traceback)
        if error is None:
            check_complete(self._finished.uncounted, self._strict)


class SteadyCounter(Counter):
    """A `Counter` that includes optimizer state from the start, so a first step shows later steps' memory."""

    _is_steady = True


def check_complete(uncounted: Mapping[str, int], strict: bool, stacklevel: int = 3) -> None:
    """Warn the user of operators that have no rule, or raise if ``strict``."""
    if not uncounted:
        return
    listed = ", ".join(
        f"{name} (1 call)" if calls == 1 else f"{name} ({calls} calls)" for name, calls in uncounted.items()
    )
    message = f"no cost rule for {listed}, so the totals are too low. Give one with @opcost.rule or rules="
    if strict:
        raise CountError(message)
    warnings.warn(message, stacklevel=stacklevel)


def _check_convention(convention: ConventionLike, pricer: Pricer) -> None:
    """Reject a bad convention before the run. With users' rules, unknown names are checked after it."""
    if pricer.has_users_rules and isinstance(convention, Mapping):
        Convention.of(convention, also_known=convention.keys())
    else:
        Convention.of(convention)


@contextmanager
def _recording(
    recorder: CostRecorder, arguments: Mapping[str, Any], variables: Mapping[str, Any]
) -> Iterator[None]:
    """Record the block, and turn errors about a meta tensor's missing values into a CountError."""
    try:
        with recorder.recording(arguments, variables):
            yield
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
        cause: Exception = error
        if ORDINARY_INPUTS in recorder.values.notes and not isinstance(error, CountError):
            cause = RuntimeError(f"{ASSUMED_WRONGLY}: {error}")
            cause.__cause__ = error
        module = recorder.scopes.failed_in(error)
        if clearer := missing_values(error, module):
            raise clearer from error
        if clearer := missing_values(cause, module):
            raise clearer from cause
        raise


def _run(call: Call, recorder: CostRecorder) -> None:
    """Run the call's forward pass and, if it asks for one, its backward pass."""
    try:
        output = call.forward()
    except (RuntimeError, TypeError, AttributeError) as error:
        if (clearer := call.mistake(error)) is None:
            raise
        raise clearer from error
    recorder.scopes.stamp(tensor for _, tensor in named_tensors(output))
    recorder.model.label_caches(output)
    if call.backward:
        call.run_backward(output)
    if recorder.plan.optimizer:
        del output  # A training loop keeps only the loss by now.
        recorder.plan.optimizer.step()
