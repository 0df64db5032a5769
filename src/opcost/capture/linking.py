"""Linking an `Executable`: packing its weights, and writing the function that runs it."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from opcost.capture.executable import Executable
from opcost.graph.freezing import FrozenValues, PackedWeights, freeze_weights
from opcost.graph.observed import ObservedCodegen
from opcost.graph.runner import GraphFunction, WrapperCodegen, inputs_of, outputs_of
from opcost.graph.widths import Widths
from opcost.torch_private.tensor_state import total_version


class Link:
    """One way to run an executable. It can have several, with weights of different widths."""

    def __init__(self, executable: Executable, packed: PackedWeights | None, widths: Widths) -> None:
        """If `packed` is given, the weights are frozen and their copies are kept there."""
        self._executable, self.steps = executable, executable.steps
        self.frozen: FrozenValues | None = None
        known = set(executable.graph.nodes)
        if packed:
            self.steps, self.frozen = freeze_weights(executable.graph, self.steps, packed, widths)
        self._own_nodes = [node for node in executable.graph.nodes if node not in known]
        self.run = self._generate(WrapperCodegen)

    @cached_property
    def observed(self) -> GraphFunction:
        """The variant of `run` that reports each step to a watcher, such as the profiler."""
        return self._generate(ObservedCodegen)

    def _generate(self, writer: type[WrapperCodegen]) -> GraphFunction:
        module, graph, _ = self._executable
        inputs, outputs, codegen = inputs_of(graph), outputs_of(graph), writer(graph, self.steps, native=True)
        if not (parts := [node.meta["part"] for node in inputs if "part" in node.meta]):
            return codegen.function(inputs, outputs, module.forward)
        # The graph's last inputs are attributes of Dynamo's.
        run = codegen.function(inputs, outputs, lambda *given: module.forward(*given[: -len(parts)]))
        frozen, versions = self.frozen, dict[tuple[int, ...], int]()

        def with_parts(*given: Any) -> Any:
            wholes = [given[index] for index, _ in parts]
            if frozen:  # torch records a write to a quantised weight on the whole, and not on its parts.
                key, version = tuple(map(id, wholes)), total_version(wholes)
                if versions.setdefault(key, version) != version:
                    frozen.clear()
                    versions[key] = version
            return run(*given, *[getattr(given[index], name) for index, name in parts])

        return with_parts

    def discard(self) -> None:
        """Free this link's copies of weights, and take the nodes that it added out of the graph."""
        if self.frozen:
            self.frozen.clear()
        while self._own_nodes:
            self._executable.graph.erase_node(self._own_nodes.pop())
