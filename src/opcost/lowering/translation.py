"""Turn a fragment into one kernel's program, or say why no one kernel can hold it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from opcost.compiler.graph import NO_AXES, SCANS, Axes, Node, cast, detach, mirror, rewrite, walk
from opcost.compiler.indexing import IndexMap
from opcost.compiler.program import COMPUTE_DTYPES, Dims, Program, TensorSpec
from opcost.lowering.axes import AxisSolver
from opcost.lowering.fragment import AtenCall, Fragment, TensorRef, map_leaves
from opcost.lowering.halves import Half, as_half, read_from_wholes
from opcost.lowering.inputs import InputTable, KernelInput
from opcost.lowering.operators import name_of
from opcost.lowering.pointwise import POINTWISE
from opcost.lowering.products import PRODUCTS
from opcost.lowering.reductions import REDUCTIONS
from opcost.lowering.refusals import Refusal, Unsupported
from opcost.lowering.rounding import before_store, rounded
from opcost.lowering.sizes import Size, hint
from opcost.lowering.source_ops import serialize_source_ops
from opcost.lowering.sources import Accumulator, InputSource, Positions, ViewOp
from opcost.lowering.values import KernelScope, Number, OpContext, TensorExpr, dtype_name, is_integer
from opcost.lowering.views import DATA_MOVEMENT, SLICES, VIEWS
from opcost.torch_private.dispatch import Args, Kwargs, schema_of

# Kernels hold integers as float64, in which these operators are exact for values under 2^53.
_INTEGER_WORK = frozenset(
    {"add", "sub", "rsub", "mul", "neg", "abs", "sum", "clamp", "clamp_min", "clamp_max", "where"}
    | {"_to_copy", "clone", "copy", "scalar_tensor", "repeat", "cat", "tril", "triu", "argmax", "argmin"}
    | {"masked_fill", "fmod", "remainder", "floor_divide", "div", "zeros_like", "ones_like", "full_like"}
    | {"cumsum"}
)


@dataclass(frozen=True, eq=False)
class Translation:
    """A fragment as a kernel's program, with what is needed to call it."""

    program: Program
    sizes: tuple[Size, ...]
    """The size of each of the program's axes."""
    numbers: tuple[Number, ...]
    """The values of the program's scalar arguments."""
    sources: tuple[InputSource | Positions | Accumulator, ...]
    """Where each of the program's inputs comes from. Accumulators come first."""
    source_ops: str
    """The fragment's operators, serialized for the counter."""


class _Translator:
    """Applies the lowering rules to a fragment's calls, and keeps the expression for each tensor."""

    def __init__(self, fragment_inputs: Sequence[TensorRef]) -> None:
        self.axes = AxisSolver()
        self.table = InputTable(self.axes)
        self.scope = KernelScope(self.axes, self.table.positions, self._read_mapped)
        self.values: dict[TensorRef, TensorExpr] = {}
        self.sources = {ref: InputSource(position) for position, ref in enumerate(fragment_inputs)}
        """The tensors that are in memory: the fragment's inputs, and views of them."""
        self.reductions: list[Axes] = []
        self.halves: list[Half] = []
        for ref in fragment_inputs:
            self._read(ref, self.sources[ref], ref.spec.dtype)

    def _read(self, ref: TensorRef, source: InputSource | Accumulator, dtype: torch.dtype) -> TensorExpr:
        """Make a tensor an input of the kernel, with new axes, and return its expression."""
        item = KernelInput(source, self.axes.fresh(ref.spec.shape), dtype, ref.spec.order)
        self.values[ref] = self.table.read(item)
        return self.values[ref]

    def _read_mapped(
        self, c: OpContext, x: TensorExpr, index_map: IndexMap, index: TensorExpr | None
    ) -> TensorExpr:
        """Add an input that reads `x` through an index map, in the shape of the operator's result."""
        dims = self.axes.fresh(c.shape)
        if index is not None:
            indices = self.table.read(KernelInput(self._input_source(index), dims, index.dtype, c.order))
            index_map = index_map._replace(indices=indices.node.attr)
        return self.table.read(KernelInput(self._input_source(x), dims, x.dtype, c.order, index_map))

    def _input_source(self, x: TensorExpr) -> InputSource:
        """Return where a tensor is in memory. Raise `Unsupported` if the kernel computes it."""
        for ref, source in self.sources.items():
            if self.values[ref] is x:
                return source
        raise Unsupported(Refusal.SHAPES, "moves the elements of a tensor that is never in memory")

    def add(self, position: int, call: AtenCall) -> None:
        """Lower the fragment's call at `position`, and keep the expressions of its results."""
        name, spec = name_of(call.op), call.results[0].spec
        args, kwargs = map_leaves((call.args, call.kwargs), self._value)
        c = OpContext(self.scope, spec.dtype, spec.shape, spec.order, spec.device)
        if name in VIEWS or name in SLICES:
            self._view(call, name, c, args, kwargs)
            return
        is_exact = name == "_to_copy" or (spec.dtype == torch.int64 and name in _INTEGER_WORK)
        if is_integer(spec.dtype) and not is_exact:
            raise Unsupported(Refusal.INTEGERS, f"computes in {spec.dtype}")
        results: Sequence[tuple[Node, Dims]]
        if name in POINTWISE:
            operands = [value for value in (*args, *kwargs.values()) if isinstance(value, TensorExpr)]
            dims = self.axes.broadcast(*(operand.dims for operand in operands))
            results = [(POINTWISE[name](c, *args, **kwargs), dims)]
        elif name in PRODUCTS:
            sums = self._read(call.results[0], Accumulator(position), torch.float32)
            results = [(PRODUCTS[name](c, sums, *args, **kwargs), sums.dims)]
        elif name in DATA_MOVEMENT:
            results = [DATA_MOVEMENT[name](c, *args, **kwargs)]
        else:
            results = REDUCTIONS[name](c, *args, **kwargs)
        if c.reduced is not None:
            self.reductions.append(c.reduced)
        for ref, (node, dims) in zip(call.results, results, strict=False):
            dtype = ref.spec.dtype
            exact = {self.values[x].node for x in call.operands if x.spec.dtype == dtype}
            node = rounded(cast(node, COMPUTE_DTYPES[dtype_name(dtype)]), dtype, exact)
            self.values[ref] = TensorExpr(node, dims, dtype)

    def _value(self, argument: object) -> object:
        """Return the expression for a tensor argument, or any other argument unchanged."""
        if isinstance(argument, complex):
            raise Unsupported(Refusal.DTYPE, "has a complex number")
        if not isinstance(argument, TensorRef):
            return argument
        if argument not in self.values:
            raise Unsupported(Refusal.ARGUMENTS, "needs a result that kernels don't compute")
        return self.values[argument]

    def _view(self, call: AtenCall, name: str, c: OpContext, args: Args, kwargs: Kwargs) -> None:
        """Lower a view. Most only rearrange axes, but a slice reads a part of the kernel's inputs."""
        base, x = call.args[0], args[0]
        detached = name == "detach"
        arguments = tuple(schema_of(call.op).bind(call.args, call.kwargs).values())[1:]
        shapes = tuple(ref.spec.shape for ref in call.results)
        for index, ref in enumerate(call.results):
            if base in self.sources and not detached:
                view = ViewOp(call.op, arguments[:1] if name == "expand" else arguments, index, shapes)
                self.sources[ref] = self.sources[base].then(view)
            if name in VIEWS:
                value = x._replace(dims=VIEWS[name](c, *args, **kwargs))
            elif ref.spec.shape == base.spec.shape:
                value = x
            elif ref in self.sources:
                value = self._read(ref, self.sources[ref], ref.spec.dtype)
                self.halves += as_half(value, x, call, index)
            else:
                value = self.table.slice(x, call, index)
            self.values[ref] = value._replace(node=detach(value.node)) if detached else value

    def inputs_read(self, nodes: Sequence[Node]) -> list[int]:
        """Return the numbers of the inputs that these nodes or their gathers read, accumulators first."""
        inputs = self.table.inputs
        found = {node.attr for node in nodes if node.op == "input"}
        for index in list(found):
            index_map = inputs[index].index_map
            if index_map and index_map.indices is not None:
                found.add(index_map.indices)
        return sorted(found, key=lambda index: (not isinstance(inputs[index].source, Accumulator), index))

    def check_distinct(self) -> None:
        """Raise `Unsupported` if one axis is in two dimensions of a tensor, as in `x + x.T`."""
        for dims in {value.dims for value in self.values.values()}:
            axes = self.axes.resolve(axis for dim in dims for axis in dim)
            if len(set(axes)) < len(axes):
                raise Unsupported(Refusal.SHAPES, "pairs two different dimensions of one tensor")

    def keep_reductions_in(self, nodes: Sequence[Node]) -> None:
        """Forget the reductions that none of these nodes performs."""
        used = {node.attr for node in nodes if isinstance(node.attr, frozenset) and node.op != "mirror"}
        self.reductions = [axes for axes in self.reductions if axes in used]

    def row(self) -> Axes:
        """Return the axes that are reduced. Raise `Unsupported` unless all the reductions agree on them."""
        if not self.reductions:
            return NO_AXES
        sets = [self.axes.resolve(axes) for axes in self.reductions]
        longer_than_1 = {frozenset(axis for axis in axes if self.axes.sizes[axis] != 1) for axes in sets}
        if len(longer_than_1) > 1:
            raise Unsupported(Refusal.SHAPES, "reduces two sets of dimensions")
        return frozenset(axis for axes in sets for axis in axes) or frozenset([self.axes.new(1)])

    def _axes_of(self, *shapes: Dims) -> set[int]:
        return set(self.axes.resolve(axis for dims in shapes for dim in dims for axis in dim))

    def share_loops(self, shapes: Sequence[Dims]) -> None:
        """Put tensors that no operator combines on the same axes, where their shapes broadcast.

        Otherwise the kernel would loop over the product of their sizes. That is refused if it remains.
        """
        needed = self._axes_of(*shapes, tuple(map(tuple, self.reductions)))
        others = dict.fromkeys(value.dims for value in self.values.values())
        candidates = [*shapes, *(dims for dims in others if self._axes_of(dims) <= needed)]
        largest = max(candidates, key=lambda dims: hint(self.axes.size(self._axes_of(dims))))
        for dims in sorted(dict.fromkeys(shapes), key=len, reverse=True):
            for own, other in zip(reversed(dims), reversed(largest), strict=False):
                met = self._axes_of((own,)) & self._axes_of(largest)
                taken = self._axes_of((other,)) & self._axes_of(dims)
                if not (met or taken) and self.axes.size(own) == self.axes.size(other):
                    self.axes.broadcast((other,), (own,))
        if self.axes.size(set(self.axes.resolve(needed)) - self._axes_of(largest)) != 1:
            raise Unsupported(Refusal.SHAPES, "has tensors whose shapes have no loops in common")


def translate(fragment: Fragment) -> Translation:
    """Translate a fragment into one kernel's program.

    Raises `Unsupported` if no one kernel can hold the fragment.
    """
    fragment_inputs, calls, fragment_outputs = fragment
    t = _Translator(fragment_inputs)
    for position, call in enumerate(calls):
        t.add(position, call)
    if not all(ref in t.values for ref in fragment_outputs):
        raise Unsupported(Refusal.ARGUMENTS, "gives a result that kernels don't compute")
    stored = [before_store(t.values[ref].node, ref.spec.dtype) for ref in fragment_outputs]
    results = read_from_wholes(stored, t.halves, t.table)
    nodes = walk(results)
    t.keep_reductions_in(nodes)

    # Keep only the inputs that the results read, and put all of them on one set of loops.
    used = t.inputs_read(nodes)
    if not (used or fragment_inputs):
        raise Unsupported(Refusal.ARGUMENTS, "reads no tensor")
    # A kernel learns its device from an input, even one that it doesn't read.
    read = [t.table.inputs[index] for index in used or [0]]
    t.check_distinct()
    t.share_loops([*(item.dims for item in read), *(t.values[ref].dims for ref in fragment_outputs)])
    t.check_distinct()

    row = t.row()
    if any(arg.op in SCANS for node in nodes for arg in node.args):
        raise Unsupported(Refusal.SHAPES, "goes on working on running sums")
    if len(row) > 1 and any(node.op in SCANS for node in nodes):
        raise Unsupported(Refusal.SHAPES, "takes running sums across dimensions that were merged")

    # Number the axes and the inputs that are left from 0.
    shapes = dict.fromkeys([*(value.dims for value in t.values.values()), *(item.dims for item in read)])
    live = t.axes.resolve(axis for dims in shapes for dim in dims for axis in dim)
    number = {axis: index for index, axis in enumerate(dict.fromkeys([*live, *row]))}
    numbered = {
        dims: tuple(tuple(number[axis] for axis in t.axes.resolve(dim)) for dim in dims) for dims in shapes
    }
    dims = {ref: numbered[value.dims] for ref, value in t.values.items()}
    positions = {index: position for position, index in enumerate(used)}
    specs = [
        TensorSpec(dtype_name(item.dtype), numbered[item.dims], item.order, item.index_map) for item in read
    ]
    inputs = tuple(spec.renumbered(positions) for spec in specs)
    outputs = tuple(
        TensorSpec(dtype_name(ref.spec.dtype), dims[ref], ref.spec.order) for ref in fragment_outputs
    )
    row = frozenset(number[axis] for axis in row)

    def renumber(node: Node) -> Node:
        """Rewrite a node to use the final numbers of the axes and the inputs."""
        if node.op == "input":
            return inputs[positions[node.attr]].leaf(positions[node.attr])
        if node.op == "mirror":
            flipped = frozenset(number[axis] for axis in t.axes.resolve(node.attr) if axis in number)
            return mirror(node.args[0], flipped)
        if isinstance(node.attr, frozenset):  # A reduction, a scan or a size, which all run over the row.
            return Node(node.op, node.args, node.compute_dtype, row)
        return node

    return Translation(
        Program(inputs, outputs, rewrite(results, renumber), row),
        tuple(t.axes.sizes[axis] for axis in number),
        tuple(t.scope.numbers),
        tuple(item.source for item in read),
        serialize_source_ops(calls, dims, len(number)),
    )
