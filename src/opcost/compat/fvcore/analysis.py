"""`FlopCountAnalysis` and `ActivationCountAnalysis`."""

from __future__ import annotations

import copy
import logging
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

from opcost.compat.common import checked_module
from opcost.compat.fvcore.jit_handles import Handle, generic_activation_jit
from opcost.compat.fvcore.run import AnalysisRun
from opcost.errors import CountError
from opcost.reports.report import lineage

_log = logging.getLogger(__package__)
_AnalysisT = TypeVar("_AnalysisT", bound="Analysis")


class Analysis:
    """The base of fvcore's analyses, which count something in ``model(*inputs)`` by module and operator.

    The model runs when a result is first needed. A method that takes a ``module_name`` raises KeyError if
    there is no such module, and "" names the whole model.
    """

    def __init__(self, model: nn.Module, inputs: Any) -> None:
        self._model = checked_module(model)
        self._inputs = inputs
        self._handles: dict[str, Handle | None] = {}
        self._builtin = True
        self._warns_of_unsupported = True
        self._run: AnalysisRun | None = None

    def total(self, module_name: str = "") -> int:
        """Return the count of the module ``module_name``, including its children."""
        return sum(self.by_operator(module_name).values())

    def by_operator(self, module_name: str = "") -> Counter[str]:
        """Return the count of the module ``module_name`` by operator, under keys such as "conv"."""
        return self._within(self._result().counts, module_name)

    def by_module(self) -> Counter[str]:
        """Return the count of each module by name, including its children."""
        return Counter({name: sum(ops.values()) for name, ops in self.by_module_and_operator().items()})

    def by_module_and_operator(self) -> dict[str, Counter[str]]:
        """Return `by_operator` for each module, by name."""
        return self._rolled_up(self._result().counts)

    def unsupported_ops(self, module_name: str = "") -> Counter[str]:
        """Count the calls in ``module_name`` of each operator that has neither a cost rule nor a handle."""
        return self._within(self._result().unsupported, module_name)

    def uncalled_modules(self) -> set[str]:
        """Return the names of the modules that weren't called, and hold no module that was."""
        reached = {ancestor for name in self._result().called for ancestor in lineage(self._prefix + name)}
        return {name for name, _ in self._model.named_modules()} - reached

    def canonical_module_name(self, name: str) -> str:
        """Return the first name of the module called ``name``, since a shared module has several."""
        module = dict(self._model.named_modules(remove_duplicate=False)).get(name)
        if module is None:
            raise KeyError(f"the model has no module {name!r}")
        return next(str(first) for first, other in self._model.named_modules() if other is module)

    def set_op_handle(self: _AnalysisT, *args: Any, **kwargs: Handle | None) -> _AnalysisT:
        """Set how operators are counted, and return this analysis.

        Args:
            *args: Pairs of an operator's name, such as "aten::add", and its handle. A handle takes the lists
                ``(inputs, outputs)`` and returns a number or a Counter. A handle of None counts nothing.
            **kwargs: More handles, by name.

        Raises:
            TypeError: The arguments aren't pairs of a name and a function or None.
        """
        if len(args) % 2:
            raise TypeError(f"set_op_handle takes a handle after each name, but got {len(args)} arguments")
        handles = {**kwargs, **dict(zip(args[::2], args[1::2], strict=True))}
        for name, handle in handles.items():
            if not (isinstance(name, str) and (handle is None or callable(handle))):
                raise TypeError(
                    f"set_op_handle takes a name and a function or None, not {name!r} and {handle!r}"
                )
        self._handles, self._run = {**self._handles, **handles}, None
        return self

    def clear_op_handles(self: _AnalysisT) -> _AnalysisT:
        """Remove all handles and the built-in counts, and return this analysis."""
        self._handles, self._builtin, self._run = {}, False, None
        return self

    def copy(self: _AnalysisT, new_model: nn.Module | None = None, new_inputs: Any = None) -> _AnalysisT:
        """Return an analysis with the same settings, for ``new_model`` and ``new_inputs`` if given."""
        duplicate = copy.copy(self)
        duplicate._model = self._model if new_model is None else checked_module(new_model)
        duplicate._inputs = self._inputs if new_inputs is None else new_inputs
        duplicate._run = None
        return duplicate

    def unsupported_ops_warnings(self: _AnalysisT, enabled: bool) -> _AnalysisT:
        """Set whether the `unsupported_ops` are logged, and return this analysis."""
        self._warns_of_unsupported = enabled
        return self

    def uncalled_modules_warnings(self: _AnalysisT, enabled: bool) -> _AnalysisT:
        """Return this analysis. ``enabled`` is ignored, as an uncalled module never makes the total wrong."""
        return self

    def tracer_warnings(self: _AnalysisT, mode: str) -> _AnalysisT:
        """Return this analysis. ``mode`` is ignored, as nothing is traced.

        Raises:
            CountError: ``mode`` isn't "all", "no_tracer_warning" or "none".
        """
        _check_choice(mode, "all", "no_tracer_warning", "none")
        return self

    def ancestor_mode(self: _AnalysisT, mode: str) -> _AnalysisT:
        """Return this analysis. Work always counts for a module's owners, so "caller" only logs a warning.

        Raises:
            CountError: ``mode`` isn't "owner" or "caller".
        """
        _check_choice(mode, "owner", "caller")
        if mode == "caller":
            _log.warning(
                "opcost counts a module's work for its owners, not its callers; the total is the same"
            )
        return self

    @property
    def _prefix(self) -> str:
        """The prefix of names inside a parallel wrapper, which is skipped as one rank may count alone."""
        is_wrapper = isinstance(self._model, nn.DataParallel | nn.parallel.DistributedDataParallel)
        return "module." if is_wrapper else ""

    def _result(self) -> AnalysisRun:
        """Run the model on first use, and return its counts."""
        if self._run is None:
            model = self._model.get_submodule("module") if self._prefix else self._model
            self._run = AnalysisRun(model, self._inputs, self._handles, self._builtin)
            if self._warns_of_unsupported:
                for name, calls in self.unsupported_ops().items():
                    _log.warning(
                        "no cost rule or handle for %s (calls: %d), so the total is too low", name, calls
                    )
        return self._run

    def _within(self, own: Mapping[str, Counter[str]], module_name: str) -> Counter[str]:
        return self._rolled_up(own)[self.canonical_module_name(module_name)]

    def _rolled_up(self, own: Mapping[str, Counter[str]]) -> dict[str, Counter[str]]:
        """Add each module's own counts to those of all its ancestors."""
        totals: dict[str, Counter[str]] = {name: Counter() for name, _ in self._model.named_modules()}
        for name, counts in own.items():
            for ancestor in lineage((self._prefix + name).rstrip(".")):
                totals[ancestor] += counts
        return totals


class FlopCountAnalysis(Analysis):
    """A drop-in for fvcore's class, which counts the MACs of ``model(*inputs)`` by module and operator.

    The model runs when a result is first needed.

    Args:
        model: The module to count.
        inputs: A tuple of arguments, or one value.

    Raises:
        CountError: ``model`` isn't a module.
    """


class ActivationCountAnalysis(Analysis):
    """A drop-in for fvcore's class, which counts the elements that convolutions and matrix products output.

    Args:
        model: The module to count.
        inputs: A tuple of arguments, or one value.

    Raises:
        CountError: ``model`` isn't a module.
    """

    def __init__(self, model: nn.Module, inputs: Any) -> None:
        super().__init__(model, inputs)
        self.clear_op_handles().set_op_handle("aten::_convolution", generic_activation_jit("conv"))
        for product in ("addmm", "bmm", "einsum", "matmul", "linear"):
            self.set_op_handle(f"aten::{product}", generic_activation_jit())


def flop_count(
    model: nn.Module, inputs: tuple[Any, ...], supported_ops: dict[str, Handle] | None = None
) -> tuple[defaultdict[str, float], Counter[str]]:
    """Count a model's MACs by operator, as fvcore's function does.

    Args:
        model: The module to count.
        inputs: A tuple of arguments.
        supported_ops: Handles by operator name, as `FlopCountAnalysis.set_op_handle` takes them.

    Returns:
        Billions of MACs by operator, and the calls of each unsupported operator.

    Raises:
        CountError: ``model`` isn't a module.
    """
    return _in_units(FlopCountAnalysis(model, inputs).set_op_handle(**supported_ops or {}), 1e9)


def activation_count(
    model: nn.Module, inputs: tuple[Any, ...], supported_ops: dict[str, Handle] | None = None
) -> tuple[defaultdict[str, float], Counter[str]]:
    """Count a model's activations by operator, as fvcore's function does.

    Args:
        model: The module to count.
        inputs: A tuple of arguments.
        supported_ops: Handles by operator name, as `ActivationCountAnalysis.set_op_handle` takes them.

    Returns:
        Millions of activations by operator, and the calls of each unsupported operator.

    Raises:
        CountError: ``model`` isn't a module.
    """
    return _in_units(ActivationCountAnalysis(model, inputs).set_op_handle(**supported_ops or {}), 1e6)


def _in_units(analysis: Analysis, unit: float) -> tuple[defaultdict[str, float], Counter[str]]:
    figures = defaultdict(float, {key: amount / unit for key, amount in analysis.by_operator().items()})
    return figures, analysis.unsupported_ops()


def _check_choice(mode: str, *choices: str) -> None:
    if mode not in choices:
        raise CountError(f"the mode must be one of {', '.join(map(repr, choices))}, not {mode!r}")
