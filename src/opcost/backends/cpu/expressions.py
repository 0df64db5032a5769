"""This module emits a kernel's innermost loop, which evaluates a schedule's expressions on vectors."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from opcost.backends.cpu.builder import (
    F64,
    I64,
    SCALAR,
    TYPES,
    FunctionBuilder,
    IRType,
    IRValue,
    constant,
)
from opcost.backends.cpu.integers import Int
from opcost.backends.cpu.memory import Memory, Span, Stream
from opcost.backends.cpu.primitives import Primitives
from opcost.backends.cpu.target import Target
from opcost.backends.cpu.variant import CpuVariant
from opcost.compiler.graph import REDUCTIONS, Node, reduction_identity, walk
from opcost.compiler.operands import POSITION

UNROLL = 4  # A loop step takes this many machine vectors, whose independent work hides latency.
LONG_BODY = 150  # A body of more nodes has enough such work in fewer vectors, and then compiles sooner.
MASKED_LOADS = 2  # A body with more masked loads isn't unrolled, as each has branches of its own.

Streams = dict[int, Stream]
"""`Streams` maps each operand's index to the memory that the lanes run along."""
Spilled = dict[Node, Stream]
"""`Spilled` maps the nodes that a loop loads, and doesn't compute, to the memory that holds them."""
SpanEvaluator = Callable[[Streams, Span], dict[Node, IRValue]]
SpanBody = Callable[[Span, dict[Node, IRValue]], None]
"""A span body emits what a loop does at one span, given the vector value of each node."""


class Expressions:
    """This class emits the IR for expression nodes, as scalars or inside a loop over vector lanes.

    The nodes in `uniform` have the same value in every lane. They are computed once, before the loop, and
    their values are kept in `scalars`.
    """

    def __init__(self, builder: FunctionBuilder, target: Target, variant: CpuVariant) -> None:
        self.b, self.lanes, self.operands = builder, target.lanes, variant.schedule.operands
        self.primitives, self.memory = Primitives(builder, target), Memory(builder, target)
        self.scalars: ChainMap[Node, IRValue] = ChainMap()
        self.uniform: set[Node] = set()
        for node in walk(variant.schedule.roots):
            if node.op == "load":
                uniform = variant.accesses[node.attr] == "broadcast" and self.uniform.issuperset(node.args)
            elif node.op in REDUCTIONS:
                uniform = not variant.tiled
            else:
                uniform = self.uniform.issuperset(node.args)
            if uniform:
                self.uniform.add(node)

    @contextmanager
    def region(self) -> Iterator[None]:
        """Forget, after the `with` body, the scalars computed in it. Use this round any branch or loop."""
        self.scalars = self.scalars.new_child()
        yield
        self.scalars = self.scalars.parents

    def _compute(self, node: Node, args: Sequence[IRValue], streams: Streams, span: Span) -> IRValue:
        """Emit one node at a span, given the values of its arguments."""
        if node.op == "const":
            return constant(TYPES[node.compute_dtype], node.attr, span.width)
        if node.op == "load":
            return self._load(node, args, streams[node.attr], span)
        return self.primitives.table[node.op](node, *args)

    def _load(self, node: Node, args: Sequence[IRValue], stream: Stream, span: Span) -> IRValue:
        """Emit a load. A mask or an offset that all lanes share is a scalar, so the load stays plain."""
        b, dtype = self.b, self.operands[node.attr].dtype
        if not args:
            return self.primitives.decode(self.memory.load(stream, span), dtype, node.compute_dtype)
        if dtype == POSITION:
            return self.memory.inside(stream, span, Int(b, b.fptosi(self.scalars[node.args[0]], I64)))
        if self.uniform.issuperset(node.args) and all(arg in self.scalars for arg in node.args):
            args = [self.scalars[arg] for arg in node.args]
        offsets = map(self.primitives.whole_number, args[1:])
        raw = self.memory.load_where(stream, span, args[0], *offsets)
        return self.primitives.decode(raw, dtype, node.compute_dtype)

    def scalar(self, root: Node, streams: Streams) -> IRValue:
        """Return a node's value at the first lane, emitting whatever isn't in `scalars` yet."""
        for node in walk([root], self.scalars):
            args = [self.scalars[arg] for arg in node.args]
            self.scalars[node] = self._compute(node, args, streams, Span(Int(self.b, 0), SCALAR))
        return self.scalars[root]

    def spill(self, value: IRValue, node: Node, stream: Stream, span: Span) -> None:
        """Store a node's value so that a later loop can load it. Booleans are stored as bytes."""
        self.memory.store(
            self.primitives.encode(value, "bool") if node.compute_dtype == "bool" else value, stream, span
        )

    def _reload(self, node: Node, stream: Stream, span: Span) -> IRValue:
        """Load a value that `spill` stored."""
        value = self.memory.load(stream, span)
        return self.primitives.decode(value, "bool") if node.compute_dtype == "bool" else value

    def loop(
        self,
        length: Int,
        roots: Sequence[Node],
        streams: Streams,
        spilled: Spilled,
        body: SpanBody,
        unroll: bool = True,
    ) -> None:
        """Emit a loop over `length` lanes that evaluates the roots at each span and calls `body`."""
        nodes, evaluate = self._evaluator(roots, streams, spilled)
        strided = any(stream.access == "strided" for stream in streams.values())
        masked = sum(node.op == "load" and node.compute_dtype != "bool" and bool(node.args) for node in nodes)
        if not unroll:
            vectors = 0
        elif strided or masked > MASKED_LOADS:
            vectors = 1
        else:
            vectors = UNROLL // 2 if len(nodes) > LONG_BODY else UNROLL

        def step(span: Span) -> None:
            self._prefetch(streams, span)
            body(span, evaluate(streams, span))

        self.memory.for_spans(length, vectors, step)

    def loop_together(
        self,
        length: Int,
        roots: Sequence[Node],
        runs: Sequence[Streams],
        spilled: Spilled,
        body: SpanBody,
    ) -> None:
        """Emit a loop as `loop` does, over several runs of memory at once. `body` gets the values joined."""
        _, evaluate = self._evaluator(roots, runs[0], spilled)

        def joined_body(span: Span) -> None:
            for streams in runs:
                self._prefetch(streams, span)
            values = [evaluate(streams, span) for streams in runs]
            body(span, {root: self.b.joined([run[root] for run in values]) for root in roots})

        self.memory.for_spans(length, 1, joined_body)

    def _evaluator(
        self, roots: Sequence[Node], streams: Streams, spilled: Spilled
    ) -> tuple[list[Node], SpanEvaluator]:
        """Emit the uniform values that the roots need. Return the other nodes, and their emitter."""
        nodes = walk(roots, {*self.uniform, *spilled})
        edge = [node for node in frontier(roots, nodes) if node in self.uniform or node in spilled]
        shared = {node: self.scalar(node, streams) for node in edge if node not in spilled}

        def evaluate(streams: Streams, span: Span) -> dict[Node, IRValue]:
            values = {}
            for node in edge:
                if node in spilled:
                    values[node] = self._reload(node, spilled[node], span)
                elif node.op == "const":
                    values[node] = self._compute(node, (), streams, span)
                else:
                    values[node] = self.b.splat(shared[node], span.width)
            for node in nodes:
                values[node] = self._compute(node, [values[arg] for arg in node.args], streams, span)
            return values

        return nodes, evaluate

    def _prefetch(self, streams: Streams, span: Span) -> None:
        """Prefetch ahead of the streams, except in a loop's tail."""
        if span.mask is None:
            for stream in streams.values():
                self.memory.prefetch(stream, span)

    def accumulator(self, op: str, element: IRType = F64) -> IRValue:
        """Return a variable for one machine vector of partial results, set to the reduction's identity."""
        return self.b.variable(constant(element, reduction_identity(op), self.lanes))

    def accumulate(self, accumulator: IRValue, op: str, value: IRValue, span: Span) -> None:
        """Reduce a span's values into an accumulator, leaving out the lanes beyond the loop's end."""
        b, element = self.b, accumulator.allocated_type.element
        if span.mask is not None:
            value = b.select(
                span.mask, value, constant(value.type.element, reduction_identity(op), span.width)
            )
        partial = self.primitives.partial(op, value, element, self.lanes)
        b.store(self.primitives.combine(op, b.get(accumulator), partial), accumulator)


def frontier(roots: Iterable[Node], inside: Sequence[Node]) -> list[Node]:
    """List the values that must be known already if only the nodes `inside` are computed for the roots."""
    members = set(inside)
    needed = dict.fromkeys([*roots, *(arg for node in inside for arg in node.args)])
    return [node for node in needed if node not in members]
