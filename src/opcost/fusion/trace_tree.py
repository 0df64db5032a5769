"""The sequences of torch calls that a fused function has been seen to make, as a tree.

Each node is one call, and its children are keyed by the next call's function and arguments. A call of the
fused function walks down from the root, and a path that exists already costs one look-up for each operation.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from opcost.backends.cpu.buffers import return_free_memory
from opcost.fusion.proxy import ProxyPool
from opcost.fusion.recorder import CallSite
from opcost.graph.guarded_cache import GuardedCache
from opcost.lowering.fragment import AtenCall, TensorRef
from opcost.torch_private.dispatch import schema_of

if TYPE_CHECKING:
    from opcost.fusion.compiled import CompiledTrace

MAX_TRACES = 256  # a function whose shapes or numbers never repeat starts its tree again here


@dataclass(eq=False, slots=True)
class TraceNode:
    """One call of a torch function: the ATen operators that it runs, and how to give its result again."""

    parent: TraceNode | None = None
    site: CallSite | None = None
    entries: Sequence[AtenCall] = ()
    given: Sequence[TensorRef] = ()
    """The real tensors that appear here for the first time."""
    pools: Sequence[ProxyPool] = ()
    """One pool for each tensor that this call hands to the function for the first time."""
    place: int | None = None
    """If the result is one tensor, its position among all the proxies that the function has been handed."""
    result: Any = None
    """Otherwise, a tuple of such positions to put into `container`, or a value that holds no tensor."""
    container: Callable[[Iterable[object]], object] | None = None
    written: Sequence[int] = ()
    """The positions of the real tensors that this call changes in place, directly or through a view."""
    rebinds: bool = False
    """Whether the call makes its first argument stand for its result, as `detach_` does."""
    returns_target: bool = False
    """Whether the call writes to its first argument and returns that, as `+=` does."""
    children: dict[Hashable, TraceNode] = field(default_factory=dict)
    compiled: dict[Hashable, CompiledTrace] = field(default_factory=dict)
    """If the function returns here, its kernels, by their outputs and the inputs that need a gradient."""

    def path(self) -> list[TraceNode]:
        """Return the nodes from the root down to this one."""
        nodes = [self]
        while nodes[-1].parent:
            nodes.append(nodes[-1].parent)
        return nodes[::-1]


class TraceTree:
    """All the paths that one function has been seen to take."""

    def __init__(self) -> None:
        self._clear()

    def _clear(self) -> None:
        self.root, self._traces = TraceNode(), 0
        self.starts = GuardedCache[TraceNode](MAX_TRACES)
        """The root's children, by the function's tensor arguments. A guard is quicker than a node's key."""

    def note_new_trace(self) -> None:
        """Count one more complete path, and start again from an empty tree at the limit."""
        self._traces += 1
        if self._traces >= MAX_TRACES:
            self._clear()
        if self._traces % 16 == 0:
            return_free_memory()  # What a trace keeps lies between freed tensors, and pins them in the heap.


class PathIndex:
    """Tables of the tensors along one path. They are built only when a new node has to be recorded."""

    def __init__(self, last: TraceNode) -> None:
        self.given: list[TensorRef] = []
        """The real tensors, in the order that they were met."""
        self.places: dict[TensorRef, int] = {}
        """Each proxy's position among those that the function has been handed."""
        self._bases: dict[TensorRef, TensorRef] = {}
        self.last, self.length = last, 0
        for node in last.path():
            self.add(node)

    def add(self, node: TraceNode) -> None:
        """Extend the path by one node."""
        self.last, self.length = node, self.length + 1
        self.given += node.given
        for pool in node.pools:
            self.places[pool.ref] = len(self.places)
        for entry in node.entries:
            if schema_of(entry.op).is_view:
                self._bases |= dict.fromkeys(entry.results, self.base(entry.args[0]))

    def base(self, ref: TensorRef) -> TensorRef:
        """Return the tensor that owns the memory of a view. Any other tensor is its own base."""
        return self._bases.get(ref, ref)
