"""`torch.compile(model, backend="opcost")`."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

from opcost.backends.fallback import LoadError, warn_once
from opcost.capture.tracing import Untraceable, trace
from opcost.errors import OpcostError
from opcost.graph.freezing import FrozenValues, PackedWeights, freeze_weights
from opcost.graph.listing import describe
from opcost.graph.observed import ObservedWriter, watch
from opcost.graph.partition import partition
from opcost.graph.regions import Step
from opcost.graph.runner import Function, Writer, inputs_of, outputs_of
from opcost.graph.support import Policy
from opcost.lowering.recording import MetadataChanged
from opcost.progress import shown_on_terminal
from opcost.torch_private.dynamo_graphs import checkpointed_body
from opcost.torch_private.kernels import intercepted, needs_torch_operators

_OPTIONS = ("freeze", "explain")
_PACKED = PackedWeights()

log = logging.getLogger("opcost")


class CompiledGraph:
    """One of Dynamo's graphs, partitioned and ready to run. If it can't be traced, it runs as it is."""

    def __init__(self, module: GraphModule, packed: PackedWeights | None) -> None:
        """With `packed`, the weights are frozen."""
        self.module, self.steps, self.reason = module, list[Step](), ""
        self.inner = list(_compile_checkpoints(module))
        """The graphs of its activation checkpoints."""
        self.frozen: FrozenValues | None = None
        self._run: Function = module.forward
        try:
            with shown_on_terminal():
                self._compile(packed)
        except (Untraceable, MetadataChanged) as error:
            self.reason = (
                str(error) if isinstance(error, Untraceable) else f"{error} changes a tensor's shape"
            )
            log.info("a graph runs as plain torch: %s", self.reason)
        except Exception as error:  # torch can always run the graph, so no fault of ours may stop the model.
            self.steps, self.reason = [], f"compiling it raised {type(error).__name__}: {error}"
            log.warning(
                "a graph runs as plain torch: %s", self.reason, exc_info=log.isEnabledFor(logging.DEBUG)
            )

    def _compile(self, packed: PackedWeights | None) -> None:
        log.info("tracing a graph of %d calls", len(self.module.graph.nodes))
        self._graph = graph = trace(self.module)
        log.info("partitioning a graph of %d operators", len(graph.nodes))
        self.steps = self._to_run = partition(graph, Policy())
        if packed:
            self._to_run, self.frozen = freeze_weights(graph, self.steps, packed)
        self._run = self._function(Writer)

    def _function(self, kind: type[Writer]) -> Function:
        graph = self._graph
        return kind(graph, self._to_run, native=True).function(
            inputs_of(graph), outputs_of(graph), self.module.forward
        )

    @cached_property
    def _observed(self) -> Function:
        return self._function(ObservedWriter) if self.steps else self.module.forward

    def reject(self) -> None:
        """Run Dynamo's graph as it is from now on."""
        self._run = self._observed = self.module.forward
        self.steps, self.reason, self.frozen = [], self.reason or "it wasn't kept", None
        vars(self).pop("_to_run", None)
        for inner in self.inner:
            inner.reject()

    def __call__(self, *inputs: Any) -> Any:
        try:
            if (watcher := watch.watcher) is not None:
                return watcher.run_graph(self, self._observed, inputs)
            if intercepted() or needs_torch_operators():
                return self.module.forward(*inputs)
            return self._run(*inputs)
        except LoadError as error:  # Native code is loaded before the graph's first effect.
            warn_once(torch.device("cpu"), error)
            self.reason = str(error)
            self.reject()
        return self.module.forward(*inputs)

    def __str__(self) -> str:
        own = f"It runs as plain torch: {self.reason}" if self.reason else describe(self.steps)
        return "\n\n".join([own, *(f"Inside a checkpoint:\n{inner}" for inner in self.inner)])


def _compile_checkpoints(module: GraphModule) -> list[CompiledGraph]:
    """Run each checkpoint as the user's code did. Dynamo's own node wouldn't repeat its random numbers."""
    bodies = []
    for node in module.graph.nodes:
        if found := checkpointed_body(module, node):
            bodies.append(CompiledGraph(found[0], None))
            node.target, node.args, node.kwargs = _checkpointed(bodies[-1], found[1]), node.args[1:], {}
            node.meta["opcost_whole"] = True
    if bodies:
        module.recompile()
    return bodies


def _checkpointed(body: CompiledGraph, options: dict[str, Any]) -> Function:
    run = partial(checkpoint, body, **options)

    def activation_checkpoint(*operands: Any) -> Any:
        return run(*operands)

    return activation_checkpoint


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Function:
    """The entry point. `options` may set "freeze", and "explain" to print each graph's partition."""
    options = options or {}
    if unknown := sorted(options.keys() - set(_OPTIONS)):
        raise OpcostError(
            f"the opcost back end has no option {unknown[0]!r}; it takes {' and '.join(_OPTIONS)}"
        )
    compiled = CompiledGraph(module, _PACKED if options.get("freeze") else None)
    if options.get("explain"):
        print(compiled)
    return compiled.__call__
