"""What eager autograd would record for a graph, so that kernels can leave the caller the same freedoms.

A kernel is one node of autograd's graph, and its backward computes again what it didn't save. Eager code has
a node for each operator, and saves other tensors. The caller can tell them apart by a hook, by a backward
pass from only some of the results, or by overwriting a tensor that eager's backward never reads.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from torch.fx import Graph, Node

from opcost.graph.aliasing import Aliasing
from opcost.graph.nodes import (
    aten_name,
    is_aten,
    is_barrier,
    is_data,
    is_getitem,
    is_tensor,
    notes_of,
    origin_of,
    producer,
    requires_grad,
    result_index,
    results_of,
    spec_of,
    view_chain,
    view_parent,
    written_by,
)
from opcost.lowering.eager import saved_for_backward
from opcost.lowering.fragment import TensorRef, map_leaves
from opcost.lowering.pointwise import POINTWISE
from opcost.lowering.reductions import REDUCTIONS
from opcost.lowering.views import VIEWS

# No gradient reaches these operators' operands.
_UNDIFFERENTIATED = frozenset(
    {"detach", *(f"{fill}_like" for fill in ("empty", "zeros", "ones", "full", "rand", "randn"))}
    | {f"new_{fill}" for fill in ("empty", "empty_strided", "zeros", "ones", "full")}
)


def _can_require_grad(value: Node) -> bool:
    return not is_tensor(value) or spec_of(value).dtype.is_floating_point or spec_of(value).dtype.is_complex


def mark_gradients(graph: Graph) -> None:
    """Find which values require a gradient, and clear `needs_grad` on each call that has no such operand."""
    if not any(origin_of(node).needs_grad for node in graph.nodes):
        return
    aliasing, tracked = Aliasing(graph), set[Node]()
    for node in graph.nodes:
        if node.op == "call_function":
            operands = [x for x in node.all_input_nodes if x in tracked]
            if aten_name(node) in _UNDIFFERENTIATED:
                operands = []
            records = origin_of(node).needs_grad and bool(operands) and _can_require_grad(node)
            node.meta["origin"] = origin_of(node)._replace(needs_grad=records)
            notes_of(node).tracked = operands
            if records and (is_barrier(node) or written_by(node)):
                tracked.update(filter(_can_require_grad, _changed_by(node, aliasing)))
            # A view requires a gradient if its parent does, even one that was made under no_grad.
            if records or (operands and (is_getitem(node) or view_parent(node))):
                tracked.update(filter(_can_require_grad, [node]))
        if not (is_aten(node) or is_getitem(node)) and requires_grad(node):
            tracked.update(filter(_can_require_grad, [node]))
    for node in graph.nodes:
        if node.op == "call_function":
            node.meta["requires_grad"] = node in tracked


def _changed_by(call: Node, aliasing: Aliasing) -> list[Node]:
    """Return every value whose memory a call may write to."""
    bases = set(map(aliasing.base, written_by(call)))
    if aliasing.is_fence(call):
        bases.update(aliasing.exposed)
    return [alias for base in bases for alias in aliasing.aliases[base]]


def _whole(value: Node) -> Node:
    """Return the deepest tensor of which a view holds every element."""
    return next(node for node in view_chain(value) if aten_name(node) not in VIEWS)


def _saved_by(call: Node) -> list[Node]:
    """Return the operands and results of an elementwise or reducing call that eager autograd saves."""
    if not origin_of(call).needs_grad:
        return []
    if aten_name(call) not in POINTWISE and aten_name(call) not in REDUCTIONS:
        return []
    if written_by(call) or not all(map(is_tensor, call.all_input_nodes)):
        return []
    refs = {node: TensorRef(spec_of(node)) for node in call.all_input_nodes}
    args, kwargs = map_leaves((call.args, call.kwargs), lambda v: refs[v] if isinstance(v, Node) else v)
    tracked = [refs[x] for x in notes_of(call).tracked]
    operands, results = saved_for_backward(call.target, args, kwargs, tracked)  # type: ignore[arg-type]
    saved = [node for node, ref in refs.items() if ref in operands]
    return saved + [value for value in results_of(call) if result_index(value) in results]


class GradientFlow:
    """Where gradients enter a simplified graph, and what eager autograd saves on their way.

    A *root* is a value at which a backward pass can start or a hook can sit: one that is returned, or that a
    barrier or a write takes.
    """

    def __init__(self, graph: Graph, aliasing: Aliasing) -> None:
        self._aliasing = aliasing
        self.roots: set[Node] = set()
        self._reached_from: dict[Node, int] = defaultdict(int)
        """For each node, a bit for each root whose gradient flows through it."""
        self._savers: dict[Node, list[Node]] = defaultdict(list)
        self.sees_hidden_write: set[Node] = set()
        """The calls that save a tensor which may later be changed through `.data`."""
        if any(origin_of(node).needs_grad for node in graph.nodes):
            self._follow_gradients(graph)
            self._find_saved(graph)

    def _follow_gradients(self, graph: Graph) -> None:
        """Find the roots, and which of them reach each node."""
        for node in reversed(graph.nodes):
            writes = self._aliasing.writes.get(self._aliasing.base(node), ())
            is_rebased = any(origin_of(write).needs_grad for write in writes)
            is_taken = any(user.op == "output" or is_barrier(user) for user in node.users)
            is_written_elsewhere = any(written_by(user) and origin_of(user).needs_grad for user in node.users)
            if requires_grad(node) and (is_rebased or is_taken or is_written_elsewhere):
                self._reached_from[node] |= 1 << len(self.roots)
                self.roots.add(node)
            if origin_of(node).needs_grad:
                for operand in notes_of(node).tracked:
                    self._reached_from[operand] |= self._reached_from[node]

    def _find_saved(self, graph: Graph) -> None:
        """Find the calls that save each tensor, and those that would see a later write through `.data`."""
        with_data = {self._aliasing.base(node) for node in graph.nodes if is_data(node)}
        written_later: set[Node] = set()
        for node in reversed(graph.nodes):
            for value in _saved_by(node):
                self._savers[_whole(value)].append(node)
                if self._aliasing.base(value) in written_later:
                    self.sees_hidden_write.add(node)
            if with_data:
                written_later |= with_data.intersection(_changed_by(node, self._aliasing))

    def share_backward(self, values: Iterable[Node]) -> bool:
        """Return whether one autograd node can make these values: any pass that reaches one reaches all."""
        calls = {producer(value) for value in values if requires_grad(value)}
        return len({self._reached_from[call] for call in calls if origin_of(call).needs_grad}) <= 1

    def may_save(self, value: Node, calls: Sequence[Node], outputs: Sequence[Node]) -> bool:
        """Return whether the backward of the kernel for these calls may read a value.

        It may if nobody can change the value, or if eager's backward reads it whenever the kernel's runs.
        """
        if self._aliasing.is_private(value):
            return True
        roots = 0
        for output in outputs:
            roots |= self._reached_from[output]
        savers = (call for node in view_chain(value) for call in self._savers.get(node, ()))
        if self._aliasing.may_change(value):  # Another call may save it only after a write.
            return any(call in calls for call in savers)
        return any(roots & ~self._reached_from[call] == 0 for call in savers)
