"""Regions: the nodes that one of our kernels runs, and their translation."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from torch.fx import Node

from opcost.compiler.graph import walk
from opcost.graph.nodes import (
    aten_name,
    origin_of,
    results_of,
)
from opcost.lowering.products import FACTOR_POSITIONS
from opcost.lowering.sizes import hint, product
from opcost.lowering.translation import Translation

RegionKind = Literal["kernel", "product", "convolution", "attention", "pooling", "lookup", "concatenation"]


@dataclass(eq=False)
class FusionGroup:
    """Calls that translate to one program."""

    nodes: list[Node]
    translation: Translation
    fragment_inputs: list[Node]
    outputs: list[Node]
    products: list[Node]
    """The calls behind the program's accumulators."""
    inputs: list[Node] = field(default_factory=list)
    """The program's other inputs, once `Translator.bind` has made them."""
    packed: list[Node] = field(default_factory=list)
    """Packed copies of the products' weights, if they are frozen."""

    @property
    def iteration_count(self) -> int:
        """The size of its iteration space, in the call that was traced."""
        return hint(product(self.translation.sizes[axis] for axis in self.translation.program.axes))

    @cached_property
    def is_costly(self) -> bool:
        """Whether its work is too much to repeat for each element that its results are broadcast to."""
        program = self.translation.program
        slow = any(node.op in ("call", "sqrt", "div") for node in walk(program.results))
        return slow or bool(program.row) or any(slot.index_map for slot in program.inputs)


@dataclass(eq=False)
class Region:
    """One job of ours. Products that share an input are several groups; attention and its like have none."""

    kind: RegionKind
    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]
    groups: list[FusionGroup] = field(default_factory=list)
    in_place: list[Node] = field(default_factory=list)
    """For a kernel whose outputs are the new values of the graph's inputs, the copies that say so."""

    @property
    def needs_grad(self) -> bool:
        return any(origin_of(node).needs_grad for node in self.nodes)


@dataclass(eq=False)
class TorchCall:
    """A node that is left to torch."""

    node: Node
    reason: str

    @property
    def nodes(self) -> list[Node]:
        return [self.node]

    @property
    def inputs(self) -> list[Node]:
        return self.node.all_input_nodes

    @property
    def outputs(self) -> list[Node]:
        return results_of(self.node)

    @property
    def needs_grad(self) -> bool:
        return origin_of(self.node).needs_grad


GraphStep = Region | TorchCall


def factors_of(call: Node) -> list[Node]:
    """The two tensors that a product or a convolution multiplies."""
    return [call.args[at] for at in FACTOR_POSITIONS[aten_name(call)]]  # type: ignore[misc]
