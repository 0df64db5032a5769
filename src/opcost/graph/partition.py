"""The partitioner: it grows regions along the flow of data, and puts them and torch's calls in an order.

A region is open until a step outside it needs one of its values, and takes its place in the order only then.
So an open region depends only on steps that have their places, and merging open regions makes no cycle. A
closed region can still take a node whose other operands are ready before its place.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch.fx import Graph, Node

from opcost.graph.aliasing import Aliasing
from opcost.graph.epilogues import epilogue_strides, may_share_input
from opcost.graph.grouping import GroupBuilder
from opcost.graph.nodes import (
    aten_name,
    base_and_offset,
    first_arg,
    is_aten,
    is_barrier,
    is_getitem,
    is_inlined_view,
    origin_of,
    producer,
    readers,
    results_of,
    spec_of,
    written_by,
)
from opcost.graph.passes import simplify
from opcost.graph.regions import FusionGroup, GraphStep, Region, RegionKind, TorchCall, factors_of
from opcost.graph.support import FallbackReason, Policy, region_kind_for

MAX_REGION_NODES = (
    64  # in a region that is grown node by node: longer code compiles slowly and spills registers
)
MAX_FUSED_FUNCTION_NODES = 256  # of a fused function, in one kernel
_CHEAP_OPS = frozenset(("add", "sub", "mul", "div", "neg", "relu", "clone", "_to_copy", "cat", "where"))


@dataclass(eq=False)
class _PendingRegion:
    kind: RegionKind
    group: FusionGroup
    ready: int
    """The place of the last step that it has to follow."""
    place: float = math.inf


class _Partitioner:
    def __init__(self, graph: Graph, policy: Policy) -> None:
        self.policy, self.aliasing = policy, Aliasing(graph)
        self.position = {node: index for index, node in enumerate(graph.nodes)}
        needs_grad = any(origin_of(node).needs_grad for node in graph.nodes)
        self.builder = GroupBuilder(graph, share_views=needs_grad or not policy.whole_model)
        self.order: list[_PendingRegion | GraphStep] = []
        self.open: dict[_PendingRegion, None] = {}
        self.owner: dict[Node, _PendingRegion] = {}
        self.places: dict[Node, int] = {}
        """Those of the calls that belong to no growing region."""
        self.last_write: dict[Node, int] = {}
        self.fence = -1

    def run(self, calls: Sequence[Node]) -> list[GraphStep]:
        for start in range(0, len(calls), MAX_FUSED_FUNCTION_NODES):
            batch = calls[start : start + MAX_FUSED_FUNCTION_NODES]
            for call in batch if self.policy.whole_model else self._try_one_kernel(batch):
                self._add(call)
        self._close(self.open)
        self._sink_epilogue_nodes()
        return self._finish()

    def _try_one_kernel(self, calls: Sequence[Node]) -> Sequence[Node]:
        """Make one kernel of some calls, less the writes and checks at their end. Gives the calls left."""
        checks = [call for call in calls if not call.users and not is_aten(call)]
        work = [call for call in calls if not call.meta.get("write_back") and call not in checks]
        rest = [call for call in calls if call.meta.get("write_back")]
        fusible = work and all(region_kind_for(call, self.policy) == "kernel" for call in work)
        if fusible and isinstance(group := self.builder.group(work), FusionGroup):
            self._close(self.open)
            self._open(_PendingRegion("kernel", group, len(self.order) - 1))
            return [*checks, *rest]
        return calls

    def _add(self, call: Node) -> None:
        kind = region_kind_for(call, self.policy)
        if isinstance(kind, FallbackReason):
            self._append(TorchCall(call, kind))
        elif kind not in ("kernel", "product", "convolution"):
            self._append(Region(kind, [call], call.all_input_nodes, results_of(call)))
        elif isinstance(alone := self.builder.group([call]), str):
            if not (kind == "kernel" and self._join(call)):
                self._append(self._fallback(call, alone))
        elif kind != "kernel" and epilogue_strides(alone) is None:
            self._append(TorchCall(call, "its bias has no stride along the result"))
        elif kind != "kernel" or not self._join(call):
            self._close(self._producers(call))
            self._open(_PendingRegion(kind, alone, self._earliest_place(call)))

    def _fallback(self, call: Node, reason: str) -> GraphStep:
        joins = aten_name(call) == "cat" and self.policy.whole_model and not origin_of(call).needs_grad
        if joins and spec_of(call).device.type == "cpu":
            return Region("concatenation", [call], call.all_input_nodes, [call])
        return TorchCall(call, reason)

    def _producers(self, call: Node) -> list[_PendingRegion]:
        """The regions that compute a call's operands, the latest operand's first."""
        makers = (producer(base_and_offset(operand)[0]) for operand in call.all_input_nodes)
        found = sorted((n for n in makers if n in self.owner), key=self.position.__getitem__, reverse=True)
        return list(dict.fromkeys(self.owner[node] for node in found))

    def _earliest_place(self, call: Node, within: Iterable[_PendingRegion] = ()) -> int:
        """The last place at which one of a call's operands is made or changed, outside some regions."""
        places: list[float] = [self.fence, *(r.place for r in self._producers(call) if r not in within)]
        for operand in call.all_input_nodes:
            places.append(self.places.get(producer(base_and_offset(operand)[0]), -1))
            places.append(self.last_write.get(self.aliasing.base(operand), -1))
        return int(min(max(places), len(self.position)))

    def _join(self, call: Node) -> bool:
        sources = self._producers(call)
        opened = [region for region in sources if region in self.open]
        choices = [opened] * (len(opened) > 1) + [[region] for region in opened]
        if len(opened) > 2:
            choices[1:1] = [[a, b] for at, a in enumerate(opened) for b in opened[at + 1 :]][:6]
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
        calls = sorted((node for r in regions for node in r.group.nodes), key=self.position.__getitem__)
        products = [node for region in regions for node in region.group.products]
        if len(calls) >= MAX_REGION_NODES or not may_share_input(products):
            return None
        if products and (origin_of(call).needs_grad or any(origin_of(node).needs_grad for node in calls)):
            return None
        group = self.builder.group([*calls, call])
        if isinstance(group, str) or len(group.products) != len(products):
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
        for region in sorted(regions, key=lambda region: self.position[region.group.nodes[0]]):
            if region in self.open:
                del self.open[region]
                region.place = len(self.order)
                self.order.append(region)

    def _append(self, step: GraphStep) -> None:
        [call] = step.nodes
        written = {self.aliasing.base(target) for target in written_by(call)}
        is_fence = self.aliasing.is_fence(call)
        self._close(self.open if is_fence else self._producers(call))
        if written:
            self._close(r for r in self.open if not written.isdisjoint(self._bases_read_by(r)))
        self.places[call] = len(self.order)
        self.last_write |= dict.fromkeys(written, len(self.order))
        self.fence = len(self.order) if is_fence else self.fence
        self.order.append(step)

    def _bases_read_by(self, region: _PendingRegion) -> list[Node]:
        return [
            self.aliasing.base(operand) for node in region.group.nodes for operand in node.all_input_nodes
        ]

    def _sink_epilogue_nodes(self) -> None:
        """Move a node to the kernel that alone reads it, where that saves writing a tensor.

        The square in a norm that follows a product joins the product first, as its mean isn't known yet.
        """
        for region in self.order:
            while isinstance(region, _PendingRegion) and region.kind != "kernel":
                if not any(self._sink(value, region) for value in reversed(region.group.outputs)):
                    break

    def _sink(self, value: Node, region: _PendingRegion) -> bool:
        consumers = {self.owner.get(reader) for reader in readers(value)}
        consumer = consumers.pop()
        if consumers or not consumer or consumer.kind != "kernel" or value in region.group.products:
            return False
        if any(place > region.place for place in self.last_write.values()) or self.fence > region.place:
            return False
        left = self.builder.group([node for node in region.group.nodes if node is not value])
        if isinstance(left, str) or len(left.outputs) >= len(region.group.outputs) or is_getitem(value):
            return False
        taken = self.builder.group(sorted([value, *consumer.group.nodes], key=self.position.__getitem__))
        if isinstance(taken, str) or epilogue_strides(left) is None:
            return False
        region.group, consumer.group, self.owner[value] = left, taken, consumer
        return True

    def _why_not_worth_a_kernel(self, group: FusionGroup) -> str:
        """Why a kernel of this one call would gain nothing, if that is so."""
        [call] = group.nodes
        name = aten_name(call)
        moves = group.translation.program.reads_elsewhere or name == "cumsum"
        if origin_of(call).needs_grad and (moves or name in _CHEAP_OPS):
            return "alone, and with a gradient, torch's is as fast"
        if moves and self.policy.whole_model and (name == "cat" or spec_of(call).device.type != "cpu"):
            return "alone, torch's is as fast"
        return ""

    def _finish(self) -> list[GraphStep]:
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
    """Let an elementwise kernel write the new values of inputs itself, where their copies follow it."""
    kept: list[GraphStep] = []
    for step in steps:
        region = kept[-1] if kept else None
        if isinstance(step, TorchCall) and step.node.meta.get("write_back") and isinstance(region, Region):
            target, value = first_arg(step.node), step.node.all_input_nodes[1]
            sole = value in region.outputs and all(
                r is step.node or r in region.nodes for r in readers(value)
            )
            if region.kind == "kernel" and sole and spec_of(value).same_layout(spec_of(target)):
                region.in_place.append(step.node)
                continue
        kept.append(step)
    return kept


def partition(graph: Graph, policy: Policy) -> list[GraphStep]:
    """Simplify a graph, and give its regions and the calls left to torch, in the order to run them."""
    simplify(graph, policy.whole_model)
    for node in graph.nodes if policy.whole_model else ():
        if node.op == "call_function" and origin_of(node).needs_grad:
            node.meta["grad_observable"] = any(user.op == "output" or is_barrier(user) for user in node.users)
    calls = [n for n in graph.nodes if n.op == "call_function" and not (is_getitem(n) or is_inlined_view(n))]
    return _Partitioner(graph, policy).run([call for call in calls if not call.meta.get("on_demand")])
