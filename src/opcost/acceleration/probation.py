"""Checking a graph that was captured during a caller's call, while other threads may be serving.

A trial rolls the model and the random generators back, which would undo those threads' work. So this check
changes nothing that they can see: it runs on copies of the inputs, and stops before any other effect.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule

from opcost.capture.backend import CompiledGraph
from opcost.graph.freezing import PackedWeights
from opcost.graph.runner import GraphFunction
from opcost.graph.widths import Widths
from opcost.lowering.operators import is_random
from opcost.measure.agreement import Deviation, tolerance_for
from opcost.runtime.tensors import is_strided, storages_of, tensors_in
from opcost.runtime.weights import rounds_activations
from opcost.torch_private import dispatch
from opcost.torch_private.dispatch import Args, Kwargs, Operator
from opcost.torch_private.dynamo_graphs import is_torchs
from opcost.torch_private.dynamo_guards import Miss, MissKind
from opcost.torch_private.mode_switches import restoring_modes
from opcost.trials.failures import raise_if_internal
from opcost.trials.modes import ComparedRun

_DIFFERS = Miss(MissKind.NOT_CAPTURED, "the graph for this kind of call gave other results than torch")
_HAS_EFFECTS = Miss(
    MissKind.NOT_CAPTURED,
    "this kind of call can't be checked while serving, as it draws random numbers, writes to a weight, or "
    "has code or tensors that aren't torch's own",
)

log = logging.getLogger("opcost")


class Probation:
    """Holds a new graph against the operators that Dynamo recorded, on its first inputs."""

    def __init__(self, graph: CompiledGraph, packed: PackedWeights | None, widths: Widths | None) -> None:
        """A graph that passes is then quantised, if `widths` are given."""
        self._graph, self._lock = graph, threading.Lock()
        self._packed, self._widths = packed, widths
        self._is_over = not graph.steps
        self.failure: Miss | None = None

    def failure_on(self, inputs: Sequence[Any]) -> Miss | None:
        """Check the graph, unless that has been done. One that fails runs torch's operators from then on."""
        if not self._is_over:
            with self._lock:
                if not self._is_over:
                    self.failure = _check(self._graph, inputs)
                    if self.failure:
                        self._graph.reject()
                    elif self._packed and self._widths:
                        self._graph.quantize(self._packed, self._widths)
                    self._is_over = True
        return self.failure


class _Effect(Exception):
    """Raised in place of an operator whose effect other code could see."""


class _RunWithoutEffects(ComparedRun):
    """A mode that refuses to draw random numbers, to write to weights or to run an unknown operator."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__(in_any_layout=False)
        self._storages = {id(storage) for weight in weights for storage in storages_of(weight)}

    def dispatch(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        schema = dispatch.schema_of(op)
        written = schema.all_written(args, kwargs)
        if (
            not schema.name.startswith(("aten.", "prim.", "opcost."))
            or (is_random(op) and schema.bind(args, kwargs).get("dropout_p") != 0)
            or any(id(storage) in self._storages for tensor in written for storage in storages_of(tensor))
        ):
            raise _Effect
        return super().dispatch(op, args, kwargs)


def _check(graph: CompiledGraph, inputs: Sequence[Any]) -> Miss | None:
    parts = (part for part in graph.module.modules() if isinstance(part, GraphModule))
    calls = (node for part in parts for node in part.graph.nodes if node.op == "call_function")
    if not all(is_torchs(node.target) for node in calls):
        return _HAS_EFFECTS
    if not all(type(value) is Tensor and is_strided(value) for value in filter(_is_copied, inputs)):
        return _HAS_EFFECTS
    theirs = _copies(inputs)
    ours = _copies(theirs)  # Another thread may be writing to a buffer.
    mode = _RunWithoutEffects([value for value in inputs if isinstance(value, nn.Parameter)])
    try:
        with mode.pushed():
            expected = _results(restoring_modes(graph.module, graph.module.forward), theirs)
    except _Effect:
        return _HAS_EFFECTS
    try:
        found = _results(restoring_modes(graph.module, graph), ours)
    except Exception as error:
        raise_if_internal(error)
        log.debug("the graph failed", exc_info=error)
        return _DIFFERS
    tolerance = tolerance_for(narrow=mode.ran_narrow or any(map(rounds_activations, inputs)), gradient=False)
    for wanted, value in zip(expected, found, strict=True):
        if (wanted.shape, wanted.dtype) != (value.shape, value.dtype):
            return _DIFFERS
        if not Deviation.between(wanted.to_dense(), value.to_dense(), tolerance).is_within(tolerance):
            return _DIFFERS
    return None


def _results(run: GraphFunction, inputs: Sequence[Any]) -> list[Tensor]:
    """Run a graph, and return its outputs and the inputs that it may have written to."""
    return [*tensors_in(*run(*inputs)), *filter(_is_copied, inputs)]


def _is_copied(value: Any) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, nn.Parameter)


def _copies(inputs: Sequence[Any]) -> list[Any]:
    """Copy the tensors that aren't parameters, with their strides."""
    return [_copy_of(value) if _is_copied(value) else value for value in inputs]


def _copy_of(tensor: Tensor) -> Tensor:
    shape, strides = tensor.shape, tensor.stride()
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = tensor.detach().as_strided((span if tensor.numel() else 0,), (1,))
    return memory.clone().as_strided(shape, strides)
