"""Run a graph one step at a time, so that `profile` and `accelerate` can time each region.

Under a dispatch mode, each region then appears as a call of an operator for its kind, such as
`opcost::product`. The call carries the region's source ops, so that it is counted as those are.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.fx import Graph, Node

from opcost.graph.kinds import KINDS
from opcost.graph.memory import MemoryPlan
from opcost.graph.nodes import is_tensor, origin_of, spec_of, written_by
from opcost.graph.regions import GraphStep, Region
from opcost.graph.runner import GraphFunction, WrapperCodegen
from opcost.lowering.fragment import AtenCall, StridedSpec, TensorRef, map_leaves
from opcost.lowering.sizes import Size
from opcost.lowering.source_ops import serialize_source_ops
from opcost.torch_private.dispatch import any_active_mode, unobserved

REGION_OPERATORS = {kind: "fused.native" if kind == "kernel" else kind for kind in KINDS}
"""The operator in the `opcost` namespace that stands for each kind of region."""


class Watcher:
    """The base class of graph observers. Inside `watching()`, this thread's graphs run step by step."""

    def run_graph(self, graph: Any, stepwise: GraphFunction, inputs: Sequence[Any]) -> Any:
        """Run one call of a compiled graph. `stepwise` runs the graph one step at a time."""
        return stepwise(*inputs)

    def calling(self, module: torch.nn.Module) -> AbstractContextManager[object]:
        """Return a context that surrounds each call of a module whose `forward` is a graph."""
        return nullcontext()

    def around(self, step: GraphStep) -> AbstractContextManager[object]:
        """Return a context that surrounds one step."""
        return nullcontext()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Make this the current thread's watcher, for the length of the block."""
        before, watch.watcher = watch.watcher, self
        try:
            yield
        finally:
            watch.watcher = before


class _WatchState(threading.local):
    """Each thread's current watcher."""

    watcher: Watcher | None = None
    launch: Callable[[], list[torch.Tensor]] | None = None
    """The function that runs the region whose operator is now being dispatched."""


watch = _WatchState()


def module_id_of(step: GraphStep) -> int:
    """Return the `id` of the module to which a step is attributed: that of its first node."""
    return origin_of(step.nodes[0]).module_id


def _around(step: GraphStep) -> AbstractContextManager[object]:
    return watch.watcher.around(step) if watch.watcher else nullcontext()


def _launch(
    kind: str,
    operands: list[torch.Tensor],
    sizes: list[int],
    text: str,
    launch: Callable[[], list[torch.Tensor]],
) -> Any:
    """Call `launch` to run a region. If a dispatch mode is active, do so through the region's operator."""
    if not any_active_mode():
        return launch()
    name, _, overload = REGION_OPERATORS[kind].partition(".")
    watch.launch = launch
    try:
        return getattr(getattr(torch.ops.opcost, name), overload or "default")(operands, sizes, [], "", text)
    finally:
        watch.launch = None


def _source_ops_of(region: Region) -> tuple[list[Size], str]:
    """Return a region's distinct sizes, and its operators serialized with one axis for each size."""
    axes: dict[Size, int] = {}
    dims: dict[TensorRef, Any] = {}

    def described(spec: StridedSpec) -> TensorRef:
        dims[ref := TensorRef(spec)] = [[axes.setdefault(size, len(axes))] for size in spec.shape]
        return ref

    calls = []
    for node in region.nodes:
        args, kwargs = map_leaves(
            (node.args, node.kwargs), lambda v: described(spec_of(v)) if isinstance(v, Node) else v
        )
        specs = [spec_of(node)] if is_tensor(node) else node.meta["val"] or map(spec_of, written_by(node))
        calls.append(AtenCall(node.target, args, kwargs, tuple(map(described, specs))))  # type: ignore[arg-type]
    return list(axes), serialize_source_ops(calls, dims, len(axes))


class ObservedCodegen(WrapperCodegen):
    """Generates a function that runs each step by itself, inside the watcher's `around`.

    No tensor lies in the arena, so that a dispatch mode sees real inputs and outputs.
    """

    def __init__(self, graph: Graph, steps: Sequence[GraphStep], native: bool) -> None:
        super().__init__(graph, steps, native)
        self.memory = MemoryPlan()

    def native_run(self, regions: Sequence[Region]) -> None:
        """Emit a native call for each region, through the operator for its kind."""
        for region in regions:
            operands, (sizes, text) = self.literal(list(dict.fromkeys(region.inputs))), _source_ops_of(region)
            for node in region.outputs:
                self.lines.append(
                    f"with {self.call(unobserved)}: {self.define(node)} = {self.allocation(node)}"
                )
            launch = f"lambda: {self.native_call([region])} or {self.literal(region.outputs)}"
            arguments = (
                f"{self.name(region.kind)}, {operands}, {self.literal(sizes)}, {self.name(text)}, {launch}"
            )
            self.assign(region.outputs, f"{self.name(_launch)}({arguments})")
            self.lines[-1] = f"with {self.call(_around, region)}: {self.lines[-1]}"
            self.end_step()

    def step(self, step: GraphStep) -> None:
        """Emit a step as usual, inside the watcher's context."""
        start = len(self.lines)
        super().step(step)
        body = "".join(f"\n        {line}" for line in self.lines[start:])
        self.lines[start:] = [f"with {self.call(_around, step)}:{body}"]


_library = torch.library.Library("opcost", "FRAGMENT")
for _name in REGION_OPERATORS.values():
    _library.define(
        f"{_name}(Tensor[] inputs, SymInt[] sizes, float[] numbers, str program, str recipe) -> Tensor[]"
    )
    _library.impl(_name, lambda *_: watch.launch(), "CompositeExplicitAutograd")  # type: ignore[misc]
    _library.impl(_name, torch.library.fallthrough_kernel, "Autograd")
