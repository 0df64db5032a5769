"""Order a program's work into passes over a row.

A schedule says nothing of ranks, sizes or strides, only whether each value varies along the row.
Programs that differ in no more than those share a schedule, and so share compiled code.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from opcost.compiler.graph import NO_AXES, REDUCTIONS, SCANS, Node, cast, size, walk
from opcost.compiler.lowering import lower
from opcost.compiler.operands import ROW, CallValues, KernelOperand, OperandCollector, Placement, Scalar
from opcost.compiler.program import COMPUTE_DTYPES, Program


@dataclass(frozen=True)
class Schedule:
    """Its leaves are `const`, `scalar` and `load`, whose `attr` is an index into `operands`."""

    operands: tuple[KernelOperand, ...]
    passes: tuple[tuple[Node, ...], ...]
    """The reductions of each pass. They depend only on those of earlier passes."""
    writes: tuple[tuple[int, Node], ...]
    """After the passes, each value is stored to its operand. A total or a scan adds the values up."""
    stashes: tuple[tuple[int, Node], ...]
    """Costly values that a pass may park for later ones to read back, each with an operand of its layout."""

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Planning a new size looks it up several times."""
        return hash((self.operands, self.passes, self.writes, self.stashes))

    @property
    def roots(self) -> list[Node]:
        return [node for _, node in self.writes]

    @property
    def scans(self) -> list[int]:
        """The operands that get running sums. One thread must then take a whole row, in order."""
        return [index for index, _ in self.writes if self.operands[index].role == "scan"]


@dataclass(frozen=True)
class Binding:
    """Ties a schedule to one program."""

    schedule: Schedule
    placements: tuple[Placement, ...]
    scalars: tuple[Scalar, ...]

    @property
    def positions(self) -> list[int]:
        """For each operand, its position among the program's inputs followed by its outputs."""
        return [placement.position for placement in self.placements]

    def numbers(self, call: CallValues) -> list[float]:
        """The value of each scalar."""
        return [value(call) for value in self.scalars]


@lru_cache(maxsize=1024)
def bind(program: Program) -> Binding:
    results, row = lower(program), program.row
    written = []
    for slot, node in zip(program.outputs, results, strict=True):
        domain = slot.axes | node.axes
        if node.op == "total":
            # The kernel visits every point, so also those along axes that this sum lacks.
            domain |= node.attr
            repeats = program.axes - domain - (NO_AXES if domain & row else row)
            value = cast(node.args[0], "f64") / size(repeats)
            written.append((KernelOperand("total", "float64", bool(domain & row)), value))
        elif node.op in SCANS:
            written.append((KernelOperand("scan", slot.dtype, True), cast(node.args[0], "f64")))
        else:
            written.append(
                (
                    KernelOperand("store", slot.dtype, bool(domain & row)),
                    cast(node, COMPUTE_DTYPES[slot.dtype]),
                )
            )

    found = OperandCollector(program)
    for index, (operand, _) in enumerate(written):
        found.add(operand, Placement(len(program.inputs) + index))
    new: dict[Node, Node] = {}
    values = [value for _, value in written]
    mirrors = dict.fromkeys(node for node in walk(values) if node.op == "mirror")
    for node in [*mirrors, *walk(values, mirrors)]:
        if node.op in ("input", "sample", "mirror"):
            leaf, mirrored = (node.args[0], node.attr) if node in mirrors else (node, NO_AXES)
            new[node] = found.read(leaf.attr, "load" if leaf.op == "input" else "sample", mirrored)
        elif node.op in ("scalar", "size"):
            new[node] = found.number(node.attr) if node.op == "scalar" else found.size(node.attr)
        else:
            attr = ROW if node.op in REDUCTIONS else node.attr
            new[node] = Node(node.op, tuple(new[arg] for arg in node.args), node.compute_dtype, attr)

    operands = found.operands
    writes = tuple((index, new[value]) for index, (_, value) in enumerate(written))
    passes = _passes(value for _, value in writes)
    roomy = [
        index
        for index, slot in enumerate(program.outputs)
        if operands[index].role == "store" and slot.axes == program.axes
    ]
    stashes = _stashes(passes, writes, {index: operands[index].dtype for index in roomy})
    schedule = Schedule(tuple(operands), passes, writes, stashes)
    return Binding(schedule, tuple(found.placements), tuple(found.scalars))


@lru_cache(maxsize=1024)
def bind_with_stashes(program: Program) -> Binding:
    """Each stash is an operand of its own, at the position of the output whose layout it has."""
    binding = bind(program)
    operands, placements, stashes = list(binding.schedule.operands), list(binding.placements), []
    for index, node in binding.schedule.stashes:
        stashes.append((len(operands), node))
        operands.append(KernelOperand("stash", "float32" if node.compute_dtype == "f32" else "float64", True))
        placements.append(placements[index])
    schedule = replace(binding.schedule, operands=tuple(operands), stashes=tuple(stashes))
    return replace(binding, schedule=schedule, placements=tuple(placements))


def _passes(roots: Iterable[Node]) -> tuple[tuple[Node, ...], ...]:
    depth: dict[Node, int] = {}
    for node in walk(roots):
        depth[node] = max((depth[arg] for arg in node.args), default=0) + (node.op in REDUCTIONS)
    return tuple(
        tuple(node for node in depth if node.op in REDUCTIONS and depth[node] == level)
        for level in range(1, max(depth.values(), default=0) + 1)
    )


def along_row(roots: Iterable[Node], known: Iterable[Node] = ()) -> list[Node]:
    """The nodes that a pass computes at each element to get these."""
    roots = list(roots)
    return walk(roots, {*known, *(node for node in walk(roots) if not node.axes)})


def _stashes(
    passes: tuple[tuple[Node, ...], ...], writes: tuple[tuple[int, Node], ...], room: dict[int, str]
) -> tuple[tuple[int, Node], ...]:
    """For each output, the costliest value that both the last pass and an earlier one need."""
    worthwhile = 10  # operations: a store and a load are cheaper than this
    early = set(along_row(node.args[0] for reductions in passes for node in reductions))
    stashes: dict[Node, int] = {}
    for index, dtype in room.items():
        compute_dtype = COMPUTE_DTYPES[dtype] if "float" in dtype else None
        late = along_row((node for _, node in writes), stashes)
        costs = {
            node: len(along_row([node], stashes))
            for node in late
            if node in early and node.compute_dtype == compute_dtype
        }
        if max(costs.values(), default=0) >= worthwhile:
            stashes[max(costs, key=costs.__getitem__)] = index
    return tuple((index, node) for node, index in stashes.items())
