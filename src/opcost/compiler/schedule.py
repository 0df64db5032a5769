"""This module orders a program's work into passes over a row, followed by the writing of its results.

A pass reads a whole row and computes every reduction whose operand is known by then. Softmax has two passes:
one for the maximum, and one for the sum of exponentials.

A schedule says nothing of ranks, sizes or strides, only whether each value varies along the row. Programs
that differ in no more than those share a schedule, and so share compiled code.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from opcost.compiler.graph import NO_AXES, REDUCTIONS, SCANS, Node, cast, size, walk
from opcost.compiler.lowering import lower
from opcost.compiler.operands import ROW, CallValues, KernelOperand, OperandCollector, Placement, ScalarGetter
from opcost.compiler.program import COMPUTE_DTYPES, Program

Writes = Sequence[tuple[int, Node]]
"""Each write pairs the index of an output operand with the value that goes to it."""


@dataclass(frozen=True)
class Schedule:
    """A schedule is a lowered program, split into passes, from which a back end generates code.

    The leaves are `const`, `scalar` and `load`. A load's `attr` is an index into `operands`.
    """

    operands: tuple[KernelOperand, ...]
    passes: tuple[tuple[Node, ...], ...]
    """`passes` lists the reductions of each pass, which depend only on those of earlier passes."""
    writes: tuple[tuple[int, Node], ...]
    """`writes` are done after the passes. A total or a scan adds its values up, and a store doesn't."""
    stashes: tuple[tuple[int, Node], ...]
    """A stash is a costly value that one pass may save, so that later ones needn't compute it again.

    Each is paired with an operand that has its layout.
    """

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Compute the hash once, since planning a call looks the schedule up in several caches."""
        return hash((self.operands, self.passes, self.writes, self.stashes))

    @property
    def roots(self) -> list[Node]:
        """Return the values that are written."""
        return [node for _, node in self.writes]

    @property
    def scans(self) -> list[int]:
        """Return the operands that get cumulative sums. One thread must then take a whole row, in order."""
        return [index for index, _ in self.writes if self.operands[index].role == "scan"]


@dataclass(frozen=True)
class Binding:
    """A binding says where a schedule's operands and scalars come from in one program."""

    schedule: Schedule
    placements: tuple[Placement, ...]
    scalars: tuple[ScalarGetter, ...]

    @property
    def positions(self) -> list[int]:
        """Return each operand's position among the program's inputs followed by its outputs."""
        return [placement.position for placement in self.placements]

    def numbers(self, call: CallValues) -> list[float]:
        """Return the value of each scalar argument for this call."""
        return [value(call) for value in self.scalars]


@lru_cache(maxsize=1024)
def bind(program: Program) -> Binding:
    """Lower a program, replace its leaves by loads and scalars, and group its reductions into passes."""
    results, row = lower(program), program.row
    written = []
    for spec, node in zip(program.outputs, results, strict=True):
        domain = spec.axes | node.axes
        if node.op == "total":
            # The kernel also loops over axes that this sum lacks, so each term is divided by its repeats.
            domain |= node.attr
            repeats = program.axes - domain
            if not domain & row:
                repeats -= row
            value = cast(node.args[0], "f64") / size(repeats)
            written.append((KernelOperand("total", "float64", bool(domain & row)), value))
        elif node.op in SCANS:
            written.append((KernelOperand("scan", spec.dtype, True), cast(node.args[0], "f64")))
        else:
            value = cast(node, COMPUTE_DTYPES[spec.dtype])
            written.append((KernelOperand("store", spec.dtype, bool(domain & row)), value))

    collector = OperandCollector(program)
    for index, (operand, _) in enumerate(written):
        collector.add(operand, Placement(len(program.inputs) + index))
    new: dict[Node, Node] = {}
    values = [value for _, value in written]
    mirrors = dict.fromkeys(node for node in walk(values) if node.op == "mirror")
    for node in [*mirrors, *walk(values, mirrors)]:
        if node.op in ("input", "sample", "mirror"):
            leaf, mirrored = (node.args[0], node.attr) if node in mirrors else (node, NO_AXES)
            new[node] = collector.read(leaf, "load" if leaf.op == "input" else "sample", mirrored)
        elif node.op == "scalar":
            new[node] = collector.number(node.attr)
        elif node.op == "size":
            new[node] = collector.size(node.attr)
        else:
            attr = ROW if node.op in REDUCTIONS else node.attr
            new[node] = Node(node.op, tuple(new[arg] for arg in node.args), node.compute_dtype, attr)

    operands = collector.operands
    writes = tuple((index, new[value]) for index, (_, value) in enumerate(written))
    passes = _passes(value for _, value in writes)
    full_size = [
        index
        for index, spec in enumerate(program.outputs)
        if operands[index].role == "store" and spec.axes == program.axes
    ]
    stashes = _stashes(passes, writes, {index: operands[index].dtype for index in full_size})
    schedule = Schedule(tuple(operands), passes, writes, stashes)
    return Binding(schedule, tuple(collector.placements), tuple(collector.scalars))


@lru_cache(maxsize=1024)
def bind_with_stashes(program: Program) -> Binding:
    """Bind a program as `bind` does, and add an operand for each stash, laid out like one of the outputs."""
    binding = bind(program)
    operands, placements = list(binding.schedule.operands), list(binding.placements)
    stashes = []
    for index, node in binding.schedule.stashes:
        stashes.append((len(operands), node))
        operands.append(KernelOperand("stash", "float32" if node.compute_dtype == "f32" else "float64", True))
        placements.append(placements[index])
    schedule = replace(binding.schedule, operands=tuple(operands), stashes=tuple(stashes))
    return replace(binding, schedule=schedule, placements=tuple(placements))


def _passes(roots: Iterable[Node]) -> tuple[tuple[Node, ...], ...]:
    """Group the reductions by how many others they wait for, which gives the fewest passes."""
    depth: dict[Node, int] = {}
    for node in walk(roots):
        depth[node] = max((depth[arg] for arg in node.args), default=0)
        if node.op in REDUCTIONS:
            depth[node] += 1
    return tuple(
        tuple(node for node in depth if node.op in REDUCTIONS and depth[node] == level)
        for level in range(1, max(depth.values(), default=0) + 1)
    )


def along_row(roots: Iterable[Node], known: Iterable[Node] = ()) -> list[Node]:
    """List the nodes that must be computed at each element of a row to get the roots.

    Nodes that are constant along the row, and those in `known`, are left out.
    """
    roots = list(roots)
    return walk(roots, {*known, *(node for node in walk(roots) if not node.axes)})


def _stashes(
    passes: tuple[tuple[Node, ...], ...], writes: Writes, output_dtypes: dict[int, str]
) -> tuple[tuple[int, Node], ...]:
    """Choose, for each full-size output, the value of a pass that saves the writes the most work.

    `output_dtypes` gives those outputs by operand index. The result pairs each index with its value.
    """
    worthwhile = 10  # A store and a load are cheaper than this many operations.
    early = set(along_row(node.args[0] for reductions in passes for node in reductions))
    roots = [node for _, node in writes]
    stashes: dict[Node, int] = {}
    for index, dtype in output_dtypes.items():
        compute_dtype = COMPUTE_DTYPES[dtype] if "float" in dtype else None
        late = along_row(roots, stashes)
        savings = {
            node: len(late) - len(along_row(roots, [*stashes, node]))
            for node in late
            if node in early and node.compute_dtype == compute_dtype
        }
        if max(savings.values(), default=0) >= worthwhile:
            stashes[max(savings, key=savings.__getitem__)] = index
    return tuple((index, node) for node, index in stashes.items())
