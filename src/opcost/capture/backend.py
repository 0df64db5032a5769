"""The back end behind `torch.compile(model, backend="opcost")`."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

from opcost.backends.fallback import LoadError, warn_once
from opcost.capture.executable import Executable
from opcost.capture.linking import Link
from opcost.capture.tracing import Untraceable
from opcost.errors import OpcostError, raises_internal_errors
from opcost.frame_stack import with_room
from opcost.graph.freezing import FrozenValues, PackedWeights
from opcost.graph.listing import describe
from opcost.graph.nodes import is_repeatable
from opcost.graph.observed import watch
from opcost.graph.regions import GraphStep
from opcost.graph.runner import GraphFunction
from opcost.graph.widths import FLOAT, Widths, bits_for
from opcost.lowering.recording import MetadataChanged
from opcost.progress import shown_on_terminal
from opcost.torch_private.compiled import hidden_from_dynamo
from opcost.torch_private.dynamo_graphs import GlobalModeReplay, checkpointed_body
from opcost.torch_private.kernels import intercepted, needs_torch_operators
from opcost.torch_private.mode_switches import restoring_modes

_OPTIONS = ("freeze", "quantize", "explain")
_PACKED = PackedWeights()

log = logging.getLogger("opcost")


class CompiledGraph:
    """A callable that runs one of Dynamo's graphs with opcost's kernels.

    The graph is traced to ATen operators, partitioned into regions and turned into a Python function. If any
    of that fails, Dynamo's graph runs unchanged, and `reason` says why.
    """

    def __init__(
        self,
        module: GraphModule,
        packed: PackedWeights | None,
        executable_of: Callable[[GraphModule], Executable] = Executable.of,
    ) -> None:
        """Compile the graph. If `packed` is given, the weights are frozen and their copies are kept there."""
        self.module, self.steps, self.reason = module, list[GraphStep](), ""
        self.inner = list(_compile_checkpoints(module))
        """The compiled bodies of the graph's activation checkpoints."""
        self.link: Link | None = None
        """What runs the graph, unless torch does."""
        try:
            with shown_on_terminal():
                self._executable = executable = executable_of(module)
                self.link = self._unrounded = Link(executable, packed, Widths())
                self.steps = executable.steps
        except (Untraceable, MetadataChanged) as error:
            self.reason = str(error)
            if isinstance(error, MetadataChanged):
                self.reason += " changes a tensor's shape"
            log.info("a graph runs as plain torch: %s", self.reason)
        except Exception as error:  # torch can always run the graph, so a bug of ours mustn't stop the model.
            if raises_internal_errors():
                raise
            self.steps, self.reason = [], f"compiling it raised {type(error).__name__}: {error}"
            log.warning(
                "a graph runs as plain torch: %s", self.reason, exc_info=log.isEnabledFor(logging.DEBUG)
            )

    @property
    def frozen(self) -> FrozenValues | None:
        """The values that the graph has computed from frozen weights."""
        return self.link.frozen if self.link else None

    def quantize(self, packed: PackedWeights, widths: Widths | None) -> None:
        """Link the graph again with frozen weights of these widths. None restores its first link."""
        if (old := self.link) is not None:
            self.link = Link(self._executable, packed, widths) if widths else self._unrounded
            if old is not self._unrounded:
                old.discard()

    @contextmanager
    def unrounded(self) -> Iterator[None]:
        """Run the graph's first link inside the block, which can be checked against torch."""
        link = self.link
        try:
            if link:
                self.link = self._unrounded
            yield
        finally:
            if self.link:  # The block may have rejected the graph.
                self.link = link

    def is_repeatable(self) -> bool:
        """Return whether running the graph leaves nothing changed, so that its work can be done again."""
        return bool(self.steps) and all(map(is_repeatable, self._executable.graph.nodes))

    def reject(self) -> None:
        """Discard the compiled code, and run Dynamo's graph unchanged from now on."""
        self.link, self.steps, self.reason = None, [], self.reason or "it wasn't kept"
        for name in ("_executable", "_unrounded"):
            vars(self).pop(name, None)
        for inner in self.inner:
            inner.reject()

    @hidden_from_dynamo
    def __call__(self, *inputs: Any) -> Any:
        link = self.link
        try:
            if (watcher := watch.watcher) is not None:
                return watcher.run_graph(self, link.observed if link else self.module.forward, inputs)
            if link is None or intercepted() or needs_torch_operators():
                return self.module.forward(*inputs)
            return link.run(*inputs)
        except LoadError as error:  # Native code is loaded before the graph's first effect.
            warn_once(torch.device("cpu"), error)
            self.reason = str(error)
            self.reject()
        return self.module.forward(*inputs)

    def __str__(self) -> str:
        if self.link and not self.reason:
            own = describe(self.steps, self.link.steps)
        else:
            own = f"It runs as plain torch: {self.reason}"
        return "\n\n".join([own, *(f"Inside a checkpoint:\n{inner}" for inner in self.inner)])


def _compile_checkpoints(module: GraphModule) -> list[CompiledGraph]:
    """Compile the body of each activation checkpoint in the graph, and return the compiled bodies.

    Each checkpoint node is rewritten to call `torch.utils.checkpoint`, as the user's code did. Dynamo's own
    node wouldn't draw the same random numbers when it recomputes.
    """
    bodies = []
    with GlobalModeReplay() as state:
        for node in module.graph.nodes:
            if not state.follow(node) and (found := checkpointed_body(module, node)):
                bodies.append(CompiledGraph(found[0], None))
                node.target, node.args, node.kwargs = _checkpointed(bodies[-1], found[1]), node.args[1:], {}
    if bodies:
        module.recompile()
    return bodies


def _checkpointed(body: CompiledGraph, options: dict[str, Any]) -> GraphFunction:
    """Wrap a compiled body in `torch.utils.checkpoint`, as a named function that fx can call."""

    def activation_checkpoint(*operands: Any) -> Any:
        watcher = watch.watcher

        def run(*operands: Any) -> Any:
            """Run the body as the forward pass did, although another thread may recompute it."""
            with watcher.watching() if watcher else nullcontext():
                return body(*operands)

        return checkpoint(run, *operands, **options)

    return activation_checkpoint


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> GraphFunction:
    """Compile one of Dynamo's graphs. `torch.compile` finds this function through an entry point.

    Args:
        module: The graph that Dynamo captured.
        inputs: Dynamo's example inputs. They are unused, as the graph's nodes hold fake tensors.
        options: `"freeze"` allows packed copies of the weights. `"quantize"`, which is "int8" or "int4",
            also rounds those of all linear layers, with no check of the error. `"explain"` prints the graph's
            regions.
        mode: Accepted from `torch.compile`, and ignored.

    Returns:
        A function with the graph's inputs and outputs.
    """
    options = options or {}
    if unknown := sorted(options.keys() - set(_OPTIONS)):
        raise OpcostError(f"the opcost back end has no option {unknown[0]!r}; it takes {', '.join(_OPTIONS)}")
    if (bits := bits_for(options.get("quantize"))) < FLOAT:
        compiled = with_room(CompiledGraph, module, None, partial(Executable.of, quantizes=True))
        compiled.quantize(_PACKED, Widths(bits))
    else:
        compiled = with_room(CompiledGraph, module, _PACKED if options.get("freeze") else None)
    if options.get("explain"):
        print(compiled)
    return restoring_modes(module, compiled.__call__)
