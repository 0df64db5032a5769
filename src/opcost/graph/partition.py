"""Partition a graph into regions and calls left to torch, and put those steps in running order.

Calls are visited in the graph's order, and each tries to join the regions that compute its operands. A region
is *open* until a step outside it needs one of its values. It is then *closed*, and takes its *place*, which
is its index in the running order. So an open region depends only on steps that have places, and merging open
regions can't make a cycle. A closed region can still take a call whose other operands are ready before it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations, islice

from torch.fx import Graph, Node

from opcost.compiler.program import TensorSpec
from opcost.graph.aliasing import Aliasing
from opcost.graph.epilogues import epilogue_strides, may_share_input
from opcost.graph.excitation import fold_excitation
from opcost.graph.gradients import GradientFlow
from opcost.graph.grouping import GroupBuilder
from opcost.graph.kinds import KINDS
from opcost.graph.nodes import (
    Effects,
    aten_name,
    base_and_offset,
    effects_of,
    first_arg,
    is_getitem,
    is_inlined_view,
    notes_of,
    origin_of,
    producer,
    readers,
    results_of,
    spec_of,
    written_by,
)
from opcost.graph.passes import simplify
from opcost.graph.regions import FusionGroup, GraphStep, Region, TorchCall, factors_of
from opcost.graph.stored_weights import read_stored_weights
from opcost.graph.support import Policy, region_kind_for
from opcost.lowering.refusals import Reason, Refusal

# A region that grows node by node stops here, as longer code compiles slowly and spills registers.
MAX_REGION_NODES = 64
# A fused function is first tried as one kernel, of up to this many nodes.
MAX_FUSED_FUNCTION_NODES = 256
# A call with many open producers tries to join this many pairs of them.
_MOST_PAIRS = 6
# With a gradient, one of these operators alone is as fast in torch as in a kernel.
_CHEAP_OPS = frozenset(("add", "sub", "mul", "div", "neg", "relu", "clone", "_to_copy", "cat", "where"))


@dataclass(eq=False)
class _PendingRegion:
    """A region that may still gain or lose nodes."""

    kind: str
    group: FusionGroup
    ready: int
    """The place of the last step that the region has to follow."""
    place: float = math.inf
    """The region's index in the running order, which is infinite while the region is open."""


class _Partitioner:
    """The state of partitioning one graph. The module's docstring gives the algorithm."""

    def __init__(self, graph: Graph, policy: Policy) -> None:
        self.policy, self.aliasing = policy, Aliasing(graph)
        self.position = {node: index for index, node in enumerate(graph.nodes)}
        self.needs_grad = needs_grad = any(origin_of(node).needs_grad for node in graph.nodes)
        self.gradients = GradientFlow(graph, self.aliasing)
        self.builder = GroupBuilder(graph, self.gradients, share_views=needs_grad or not policy.whole_model)
        self.order: list[_PendingRegion | GraphStep] = []
        self.open: dict[_PendingRegion, None] = {}
        self.owner: dict[Node, _PendingRegion] = {}
        self.places: dict[Node, int] = {}
        """The places of the calls that belong to no pending region."""
        self.last_write: dict[Node, int] = {}
        """For each base that is written to, the place of the latest write."""
        self.fence = -1
        """The place of the latest step that no work may move across."""

    def run(self, calls: Sequence[Node]) -> list[GraphStep]:
        """Partition calls that are given in the graph's order, and return the steps."""
        for start in range(0, len(calls), MAX_FUSED_FUNCTION_NODES):
            batch = calls[start : start + MAX_FUSED_FUNCTION_NODES]
            if not self.policy.whole_model:
                batch = self._try_one_kernel(batch)
            for call in batch:
                self._add(call)
        self._close(self.open)
        self._sink_epilogue_nodes()
        return self._finish()

    def _try_one_kernel(self, calls: Sequence[Node]) -> Sequence[Node]:
        """Try to make one kernel of all these calls, and return those still to be added.

        Checks and write-backs follow the kernel. If no one kernel holds the rest, all the calls are returned.
        """
        work, after, written = list[Node](), list[Node](), set[Node]()
        for call in calls:
            if notes_of(call).is_write_back or effects_of(call) is Effects.READS:
                after.append(call)
                written.update(map(self.aliasing.base, written_by(call)))
            elif self._kind_for(call) == "kernel" and written.isdisjoint(self._bases_read_by([call])):
                work.append(call)
            else:
                return calls
        if work and isinstance(group := self.builder.group(work), FusionGroup):
            self._close(self.open)
            self._open(_PendingRegion("kernel", group, len(self.order) - 1))
            return after
        return calls

    def _kind_for(self, call: Node) -> str | Reason:
        if call in self.gradients.sees_hidden_write:
            return Reason(
                Refusal.GRADIENT, "saves a tensor for backward that is then changed through `.data`"
            )
        kind = region_kind_for(call, self.policy)
        if self.needs_grad and kind in ("scatter", "integer_sum"):  # There is no native run to keep whole.
            return Reason(Refusal.NO_GAIN, "is as fast in torch, alone")
        return kind

    def _add(self, call: Node) -> None:
        """Put a call into a region that exists, into a new region, or among those left to torch."""
        kind = self._kind_for(call)
        if isinstance(kind, Reason):
            self._append(TorchCall(call, kind))
        elif kind != "kernel" and (origin_of(call).needs_grad or not KINDS[kind].has_epilogue):
            results = [] if written_by(call) else results_of(call)
            self._append(Region(kind, [call], call.all_input_nodes, results))
        elif not (kind == "kernel" and self._join(call)):
            self._start_region(call, kind)

    def _start_region(self, call: Node, kind: str) -> None:
        """Give a call a region of its own, or leave it to torch if no kernel can hold it alone."""
        if isinstance(alone := self.builder.group([call]), Reason):
            self._append(self._fallback(call, alone))
        elif kind != "kernel" and epilogue_strides(alone) is None:
            self._append(TorchCall(call, Reason(Refusal.SHAPES, "has a bias that doesn't lie evenly")))
        else:
            self._close(self._producers(call))
            self._open(_PendingRegion(kind, alone, self._earliest_place(call)))

    def _fallback(self, call: Node, reason: Reason) -> GraphStep:
        """Return the step for a call that gets no generated kernel: torch's, or a native `cat`."""
        joins = aten_name(call) == "cat" and self.policy.whole_model and not origin_of(call).needs_grad
        if joins and spec_of(call).device.type == "cpu":
            return Region("concatenation", [call], call.all_input_nodes, [call])
        return TorchCall(call, reason)

    def _producers(self, call: Node) -> list[_PendingRegion]:
        """Return the regions that compute a call's operands, that of the latest operand first."""
        makers = (producer(base_and_offset(operand)[0]) for operand in call.all_input_nodes)
        found = sorted((n for n in makers if n in self.owner), key=self.position.__getitem__, reverse=True)
        return list(dict.fromkeys(self.owner[node] for node in found))

    def _earliest_place(self, call: Node, within: Iterable[_PendingRegion] = ()) -> int:
        """Return the place that a call must follow, ignoring the regions `within`.

        That is the last place at which one of its operands is computed or changed, or at which a fence
        stands.
        """
        places: list[float] = [self.fence, *(r.place for r in self._producers(call) if r not in within)]
        for operand in call.all_input_nodes:
            places.append(self.places.get(producer(base_and_offset(operand)[0]), -1))
            places.append(self.last_write.get(self.aliasing.base(operand), -1))
        return int(min(max(places), len(self.position)))

    def _join(self, call: Node) -> bool:
        """Try to add a call to the regions that compute its operands, and return whether it joined.

        The choices are tried in order: all the open producers merged, pairs of them, each alone, and each
        closed one.
        """
        sources = self._producers(call)
        opened = [region for region in sources if region in self.open]
        choices: list[Sequence[_PendingRegion]] = []
        if len(opened) > 1:
            choices.append(opened)
        if len(opened) > 2:
            choices += islice(combinations(opened, 2), _MOST_PAIRS)
        choices += [[region] for region in opened]
        choices += [[r] for r in sources if r not in self.open and self._earliest_place(call, [r]) < r.place]
        for regions in choices:
            if group := self._merged(call, regions):
                self._close(region for region in opened if region not in regions)
                kept = max(regions, key=lambda region: region.kind != "kernel")
                kept.ready = max(self._earliest_place(call, regions), *(region.ready for region in regions))
                kept.group = group
                self.owner |= dict.fromkeys(group.nodes, kept)
                for region in regions:
                    if region is not kept:
                        del self.open[region]
                return True
        return False

    def _merged(self, call: Node, regions: Sequence[_PendingRegion]) -> FusionGroup | None:
        """Return regions and a call as one group, or None if that is illegal or would repeat work."""
        calls = sorted((node for r in regions for node in r.group.nodes), key=self.position.__getitem__)
        products = [node for region in regions for node in region.group.products]
        if len(calls) >= MAX_REGION_NODES or not may_share_input(products):
            return None
        if products and (origin_of(call).needs_grad or any(origin_of(node).needs_grad for node in calls)):
            return None
        group = self.builder.group([*calls, call])
        if isinstance(group, Reason) or len(group.products) != len(products):
            return None
        if products and epilogue_strides(group) is None:
            return None
        for region in regions:
            # Work on a small tensor would be done again for each element of a large one.
            if group.iteration_count > region.group.iteration_count:
                kept = any(producer(value) in region.group.nodes for value in group.outputs)
                if kept or region.group.is_costly:
                    return None
        return group

    def _open(self, region: _PendingRegion) -> None:
        self.open[region] = None
        self.owner |= dict.fromkeys(region.group.nodes, region)

    def _close(self, regions: Iterable[_PendingRegion]) -> None:
        """Give each of these regions that is still open the next place."""
        for region in sorted(regions, key=lambda region: self.position[region.group.nodes[0]]):
            if region in self.open:
                del self.open[region]
                region.place = len(self.order)
                self.order.append(region)

    def _append(self, step: GraphStep) -> None:
        """Give a step of one call the next place, after closing the regions that must run before it."""
        [call] = step.nodes
        written = {self.aliasing.base(target) for target in written_by(call)}
        is_fence = self.aliasing.is_fence(call)
        self._close(self.open if is_fence else self._producers(call))
        if written:
            self._close(r for r in self.open if not written.isdisjoint(self._bases_read_by(r.group.nodes)))
        self.places[call] = len(self.order)
        self.last_write |= dict.fromkeys(written, len(self.order))
        if is_fence:
            self.fence = len(self.order)
        self.order.append(step)

    def _bases_read_by(self, calls: Iterable[Node]) -> list[Node]:
        return [self.aliasing.base(operand) for call in calls for operand in call.all_input_nodes]

    def _sink_epilogue_nodes(self) -> None:
        """Move nodes from epilogues to the kernels that use them, where that saves a store.

        For example, the square in a norm that follows a product first joins the product's epilogue, because
        the mean hasn't been visited yet. In the norm's kernel, the square needs no tensor of its own.
        """
        for region in self.order:
            while isinstance(region, _PendingRegion) and region.kind != "kernel":
                if not any(self._sink(value, region) for value in reversed(region.group.outputs)):
                    break

    def _sink(self, value: Node, region: _PendingRegion) -> bool:
        """Try to move one output of an epilogue to the only kernel that reads it. Return whether it moved."""
        consumers = {self.owner.get(reader) for reader in readers(value)}
        consumer = consumers.pop()
        if consumers or not consumer or consumer.kind != "kernel" or value in region.group.products:
            return False
        if any(place > region.place for place in self.last_write.values()) or self.fence > region.place:
            return False
        left = self.builder.group([node for node in region.group.nodes if node is not value])
        if isinstance(left, Reason) or len(left.outputs) >= len(region.group.outputs) or is_getitem(value):
            return False
        taken = self.builder.group(sorted([value, *consumer.group.nodes], key=self.position.__getitem__))
        if isinstance(taken, Reason) or epilogue_strides(left) is None:
            return False
        region.group, consumer.group, self.owner[value] = left, taken, consumer
        return True

    def _why_not_worth_a_kernel(self, group: FusionGroup) -> Reason | None:
        """Return why a group of one call gains nothing as a kernel, or None if it gains."""
        [call] = group.nodes
        name = aten_name(call)
        moves = group.translation.program.reads_elsewhere or name == "cumsum"
        if not self.policy.whole_model:
            return None
        if origin_of(call).needs_grad and (moves or name in _CHEAP_OPS):
            return Reason(Refusal.NO_GAIN, "is as fast in torch, alone and with a gradient")
        if moves:
            gathers = any(map(_is_read_lane_by_lane, group.translation.program.inputs))
            if gathers or name == "cat" or spec_of(call).device.type != "cpu":
                return Reason(Refusal.NO_GAIN, "is as fast in torch, alone")
        return None

    def _finish(self) -> list[GraphStep]:
        """Turn the pending regions into steps, and merge the products that share an input."""
        steps: list[GraphStep] = []
        sharing: dict[Node, tuple[float, Region]] = {}
        for item in self.order:
            if not isinstance(item, _PendingRegion):
                steps.append(item)
                continue
            group = item.group
            call = group.nodes[0]
            if len(group.nodes) == 1 and (reason := self._why_not_worth_a_kernel(group)):
                steps.append(self._fallback(call, reason))
                continue
            self.builder.add_inputs(group)
            factors = [factor for product in group.products for factor in factors_of(product)]
            region = Region(item.kind, group.nodes, [*factors, *group.inputs], group.outputs, [group])
            if item.kind == "product":
                place, host = sharing.get(factors[0], (-1, region))
                if item.ready < place:  # Products that share an input run as one.
                    host.nodes, host.outputs = host.nodes + region.nodes, host.outputs + region.outputs
                    host.inputs, host.groups = host.inputs + region.inputs, [*host.groups, group]
                    continue
                sharing[factors[0]] = item.place, region
            steps.append(region)
        return _absorb_write_backs(steps)


def _absorb_write_backs(steps: list[GraphStep]) -> list[GraphStep]:
    """Fold each `copy_` into an input into the kernel just before it that computes the value."""
    kept: list[GraphStep] = []
    for step in steps:
        region = kept[-1] if kept else None
        is_write_back = isinstance(step, TorchCall) and notes_of(step.node).is_write_back
        if is_write_back and isinstance(region, Region) and not (region.needs_grad or step.needs_grad):
            [copy] = step.nodes
            target, value = first_arg(copy), copy.all_input_nodes[1]
            sole = value in region.outputs and all(r is copy or r in region.nodes for r in readers(value))
            if region.kind == "kernel" and sole and spec_of(value).same_layout(spec_of(target)):
                region.in_place.append(copy)
                continue
        kept.append(step)
    return kept


def _is_read_lane_by_lane(spec: TensorSpec) -> bool:
    """Return whether an input is gathered, or is padded or rolled along its fastest dimension."""
    if spec.index_map is None or spec.index_map.adds:
        return False
    fastest = spec.order[-1] - len(spec.order)
    return any(along.dim == fastest for along in spec.index_map.dims) or spec.index_map.indices is not None


def partition(graph: Graph, policy: Policy) -> list[GraphStep]:
    """Simplify a graph in place, and return its regions and the calls left to torch, in running order."""
    simplify(graph, policy.whole_model)
    calls = [n for n in graph.nodes if n.op == "call_function" and not (is_getitem(n) or is_inlined_view(n))]
    steps = _Partitioner(graph, policy).run([call for call in calls if not notes_of(call).on_demand])
    steps = fold_excitation(graph, steps, folds_gates=not policy.quantizes)
    return steps if policy.quantizes else read_stored_weights(steps)
