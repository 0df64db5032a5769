"""The steps of a partitioned graph: regions, which our kernels run, and calls that are left to torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from torch.fx import Node

from opcost.compiler.graph import walk
from opcost.graph.nodes import (
    aten_name,
    origin_of,
    results_of,
)
from opcost.lowering.products import FACTOR_POSITIONS
from opcost.lowering.refusals import NO_KERNEL, Reason
from opcost.lowering.sizes import hint, product
from opcost.lowering.translation import Translation


@dataclass(eq=False)
class FusionGroup:
    """Calls that were translated together into one program: a whole kernel, or a product's epilogue."""

    nodes: list[Node]
    translation: Translation
    fragment_inputs: list[Node]
    """The values from outside that the calls use. `translation.sources` indexes this list."""
    outputs: list[Node]
    """The values that are used outside the group, in the order of the program's outputs."""
    products: list[Node]
    """The products or convolutions whose sums are the program's first inputs."""
    inputs: list[Node] = field(default_factory=list)
    """The program's other inputs, once `GroupBuilder.add_inputs` has added them to the graph."""

    @property
    def iteration_count(self) -> int:
        """The number of points in the program's loops, at the traced sizes."""
        return hint(product(self.translation.sizes[axis] for axis in self.translation.program.axes))

    @cached_property
    def is_costly(self) -> bool:
        """Whether the work is too slow to repeat for each element that its results are broadcast to."""
        program = self.translation.program
        slow = any(node.op in ("call", "sqrt", "div") for node in walk(program.results))
        return slow or bool(program.row) or any(slot.index_map for slot in program.inputs)


class GatedInput(NamedTuple):
    """Images, and a gate to multiply them by, which has one factor for each image and channel."""

    images: Node
    gate: Node


@dataclass(eq=False)
class Region:
    """Nodes that opcost runs as one step."""

    kind: str
    """The region's key in `KINDS`. A "kernel" is generated from the region's operators."""
    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]
    groups: list[FusionGroup] = field(default_factory=list)
    """One group for a kernel or a convolution, one or more for products on one input, or else none."""
    in_place: list[Node] = field(default_factory=list)
    """The write-backs that a kernel has absorbed: `copy_` nodes from its outputs to the graph's inputs."""
    packed: dict[Node, Node] = field(default_factory=dict)
    """The packed copy of each weight that is frozen."""
    stored: dict[Node, Node] = field(default_factory=dict)
    """The call of `dequantize` behind each weight, if the kernel reads that call's operands instead."""
    format: str = ""
    """The format of the packed copies, if it isn't the weights' own dtype."""
    gated: GatedInput | None = None
    """The factors of a convolution's input, if the region multiplies them itself."""
    mean: Node | None = None
    """A `mean` of a convolution's output over each image, which the region also computes."""

    @property
    def needs_grad(self) -> bool:
        return any(origin_of(node).needs_grad for node in self.nodes)


class FrozenNodes(NamedTuple):
    """What the call of a `FrozenValues` gives to later steps."""

    values: list[Node]
    addressed: list[Node]
    """The values and the weights whose addresses it lists, so that native calls needn't be passed them."""


@dataclass(eq=False)
class TorchCall:
    """A node that is left to torch, with the reason. Its properties match those of `Region`."""

    node: Node
    reason: Reason = NO_KERNEL
    frozen: FrozenNodes | None = None
    """Set if this is the call that fetches the frozen values."""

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
    """Return the two tensors that a product or a convolution multiplies: the input, then the weight."""
    return [call.args[at] for at in FACTOR_POSITIONS[aten_name(call)]]  # type: ignore[misc]
