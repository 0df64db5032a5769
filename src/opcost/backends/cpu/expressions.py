"""Emit a schedule's expressions inside a loop over vector lanes."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from opcost.backends.cpu.builder import (
    F64,
    I32,
    I64,
    SCALAR,
    TYPES,
    FunctionBuilder,
    IRValue,
    constant,
    indices,
    vector,
    width_of,
    word,
)
from opcost.backends.cpu.memory import Memory, Span, Stream
from opcost.backends.cpu.plan import CpuVariant
from opcost.backends.cpu.primitives import Primitives, identity
from opcost.backends.cpu.target import Target
from opcost.compiler.graph import REDUCTIONS, Node, walk
from opcost.compiler.operands import POSITION

UNROLL = 4  # machine vectors to a loop step: enough independent work to hide each one's latency
LONG_BODY = 150  # nodes: a body this long has that work in fewer vectors, and compiles sooner
MASKED_LOADS = 2  # a body with more isn't unrolled, as each has branches of its own

Streams = dict[int, Stream]
Spilled = dict[Node, Stream]
Evaluate = Callable[[Streams, Span], dict[Node, IRValue]]
Step = Callable[[Span, dict[Node, IRValue]], None]


class Expressions:
    """Values that are the same in every lane are computed once, as scalars, before the loop."""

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
        """Forget afterwards the scalars that are computed in a branch or a loop."""
        self.scalars = self.scalars.new_child()
        yield
        self.scalars = self.scalars.parents

    def _compute(self, node: Node, args: Sequence[IRValue], streams: Streams, span: Span) -> IRValue:
        if node.op == "const":
            return constant(TYPES[node.compute_dtype], node.attr, span.width)
        if node.op == "load":
            return self._load(node, args, streams[node.attr], span)
        return self.primitives.table[node.op](node, *args)

    def _load(self, node: Node, args: Sequence[IRValue], stream: Stream, span: Span) -> IRValue:
        """Emit a load. A mask or an offset that all lanes share is a scalar, so the load stays plain."""
        b, dtype = self.b, self.operands[node.attr].dtype
        if not args:
            return self.primitives.decode(self.memory.load(stream, span), dtype)
        if dtype == POSITION:
            return self.memory.inside(stream, span, b.fptosi(self.scalars[node.args[0]], I64))
        if self.uniform.issuperset(node.args) and all(arg in self.scalars for arg in node.args):
            args = [self.scalars[arg] for arg in node.args]
        offsets = [b.fptosi(offset, vector(I64, width_of(offset))) for offset in args[1:]]
        return self.primitives.decode(self.memory.load_where(stream, span, args[0], *offsets), dtype)

    def scalar(self, root: Node, streams: Streams) -> IRValue:
        for node in walk([root], self.scalars):
            args = [self.scalars[arg] for arg in node.args]
            self.scalars[node] = self._compute(node, args, streams, Span(word(0), SCALAR))
        return self.scalars[root]

    def spill(self, value: IRValue, node: Node, stream: Stream, span: Span) -> None:
        self.memory.store(
            self.primitives.encode(value, "bool") if node.compute_dtype == "bool" else value, stream, span
        )

    def _fetch(self, node: Node, stream: Stream, span: Span) -> IRValue:
        value = self.memory.load(stream, span)
        return self.primitives.decode(value, "bool") if node.compute_dtype == "bool" else value

    def loop(
        self,
        length: IRValue,
        roots: Sequence[Node],
        streams: Streams,
        spilled: Spilled,
        step: Step,
        unroll: bool = True,
    ) -> None:
        """Call `step` on the values of `roots` at each span of `length` lanes."""
        nodes, evaluate = self._evaluator(roots, streams, spilled)
        strided = any(stream.access == "strided" for stream in streams.values())
        masked = sum(node.op == "load" and node.compute_dtype != "bool" and bool(node.args) for node in nodes)
        vectors = 1 if strided or masked > MASKED_LOADS else UNROLL // 2 if len(nodes) > LONG_BODY else UNROLL
        self._spans(length, vectors * unroll, [streams], lambda span: step(span, evaluate(streams, span)))

    def loop_together(
        self, length: IRValue, roots: Sequence[Node], runs: Sequence[Streams], spilled: Spilled, step: Step
    ) -> None:
        """As `loop`, over several runs of lanes at once. `step` gets their values end to end."""
        _, evaluate = self._evaluator(roots, runs[0], spilled)

        def body(span: Span) -> None:
            values = [evaluate(streams, span) for streams in runs]
            step(span, {root: self.b.joined([run[root] for run in values]) for root in roots})

        self._spans(length, 1, runs, body)

    def _evaluator(
        self, roots: Sequence[Node], streams: Streams, spilled: Spilled
    ) -> tuple[list[Node], Evaluate]:
        """Compute what all lanes share. Give the nodes that remain, and what emits those for a span."""
        nodes = walk(roots, {*self.uniform, *spilled})
        edge = [node for node in frontier(roots, nodes) if node in self.uniform or node in spilled]
        shared = {node: self.scalar(node, streams) for node in edge if node not in spilled}

        def evaluate(streams: Streams, span: Span) -> dict[Node, IRValue]:
            values = {}
            for node in edge:
                if node in spilled:
                    values[node] = self._fetch(node, spilled[node], span)
                elif node.op == "const":
                    values[node] = self._compute(node, (), streams, span)
                else:
                    values[node] = self.b.splat(shared[node], span.width)
            for node in nodes:
                values[node] = self._compute(node, [values[arg] for arg in node.args], streams, span)
            return values

        return nodes, evaluate

    def _spans(
        self, length: IRValue, vectors: int, runs: Sequence[Streams], body: Callable[[Span], None]
    ) -> None:
        """Steps of this many whole vectors, if any, and then masked steps of one."""
        b, wide = self.b, self.lanes * vectors
        bulk = b.and_(length, word(-wide))
        if wide:
            with b.loop(0, bulk, wide) as start:
                span = Span(start, wide)
                for streams in runs:
                    for stream in streams.values():
                        self.memory.prefetch(stream, span)
                body(span)
        with b.loop(bulk, length, self.lanes) as start:
            left = b.sub(length, start)
            mask = b.icmp_signed("<", indices(range(self.lanes)), b.splat(b.trunc(left, I32), self.lanes))
            body(Span(start, self.lanes, mask, b.less(self.lanes - 1, left)))

    def accumulator(self, op: str, element: IRValue = F64) -> IRValue:
        """A variable for one machine vector of partial results."""
        return self.b.variable(constant(element, identity(op), self.lanes))

    def accumulate(self, accumulator: IRValue, op: str, value: IRValue, span: Span) -> None:
        b, element = self.b, accumulator.allocated_type.element
        if span.mask is not None:
            value = b.select(span.mask, value, constant(value.type.element, identity(op), span.width))
        partial = self.primitives.partial(op, value, element, self.lanes)
        b.store(self.primitives.combine(op, b.get(accumulator), partial), accumulator)


def frontier(roots: Iterable[Node], inside: Sequence[Node]) -> list[Node]:
    """The roots, and the operands of the nodes `inside`, that aren't themselves inside."""
    members = set(inside)
    needed = dict.fromkeys([*roots, *(arg for node in inside for arg in node.args)])
    return [node for node in needed if node not in members]
