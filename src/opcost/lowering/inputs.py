"""The tensors that a kernel reads, and slicing a computed tensor by slicing those."""

from __future__ import annotations

from typing import NamedTuple

import torch

from opcost.compiler.graph import Node, substitute, tensor, walk
from opcost.compiler.indexing import IndexMap
from opcost.compiler.program import COMPUTE_DTYPES, Dims
from opcost.lowering.axes import AxisSolver, Dim
from opcost.lowering.fragment import AtenCall
from opcost.lowering.refusals import Refusal, Unsupported
from opcost.lowering.sizes import Size
from opcost.lowering.sources import Accumulator, InputSource, Positions, ViewOp
from opcost.lowering.values import TensorExpr, dtype_name
from opcost.torch_private.dispatch import schema_of


class KernelInput(NamedTuple):
    """One tensor that a kernel may read: where it comes from, and its axes."""

    source: InputSource | Positions | Accumulator
    dims: Dims
    dtype: torch.dtype
    order: tuple[int, ...]
    """The tensor's dimensions in memory order, the slowest first."""
    index_map: IndexMap | None = None


def positions_dtype(length: Size) -> torch.dtype:
    """Return the narrowest float dtype that holds every position up to `length` exactly."""
    return torch.float32 if isinstance(length, int) and length <= 2**24 else torch.float64


class InputTable:
    """The inputs of the kernel that is being built. An `input` node holds an index into `inputs`."""

    def __init__(self, axes: AxisSolver) -> None:
        self.axes = axes
        self.inputs: list[KernelInput] = []
        self._positions: dict[Dim, Node] = {}

    def read(self, kernel_input: KernelInput) -> TensorExpr:
        """Add an input, and return the expression that reads it."""
        axes = (axis for dim in kernel_input.dims for axis in dim)
        node = tensor(len(self.inputs), COMPUTE_DTYPES[dtype_name(kernel_input.dtype)], axes)
        self.inputs.append(kernel_input)
        return TensorExpr(node, kernel_input.dims, kernel_input.dtype)

    def positions(self, dim: Dim) -> Node:
        """Return an expression for the position 0, 1, 2... along a dimension."""
        dim = self.axes.resolve(dim)
        if dim not in self._positions:
            length = self.axes.size(dim)
            arange = KernelInput(Positions(length), (dim,), positions_dtype(length), (0,))
            self._positions[dim] = self.read(arange).node
        return self._positions[dim]

    def slice(self, x: TensorExpr, call: AtenCall, index: int) -> TensorExpr:
        """Return result `index` of a slice, a split or a select of the computed tensor `x`.

        The slice is pushed down to the inputs, so that `(a + b)[:4]` becomes `a[:4] + b[:4]`.
        """
        shape = call.results[index].spec.shape
        at = schema_of(call.op).bind(call.args, call.kwargs)["dim"] % len(x.dims)
        along = self.axes.resolve(x.dims[at])
        left: Dims = ((self.axes.new(shape[at]),),) if len(shape) == len(x.dims) else ()
        parts = {}
        for node in walk([x.node]):
            if isinstance(node.attr, frozenset) and set(self.axes.resolve(node.attr)) & set(along):
                raise Unsupported(Refusal.SHAPES, "cuts a dimension that was reduced or flipped")
            if node.op == "input" and set(self.axes.resolve(node.axes)) & set(along):
                parts[node] = self.read(self._sliced_input(node.attr, along, left, call, at, index)).node
        return TensorExpr(substitute([x.node], parts)[0], (*x.dims[:at], *left, *x.dims[at + 1 :]), x.dtype)

    def _sliced_input(
        self, number: int, along: Dim, left: Dims, call: AtenCall, sliced_dim: int, index: int
    ) -> KernelInput:
        """Return the part of input `number` that a slice along the axes `along` takes.

        `left` is what remains of the sliced dimension, which is nothing for a select. If the axes are only
        part of one of the input's dimensions, the input is first reshaped to give them a dimension of their
        own.
        """
        source, dims, dtype, order, index_map = self.inputs[number]
        if index_map or not isinstance(source, InputSource):
            raise Unsupported(Refusal.SHAPES, "cuts a tensor that is never in memory")
        at, before, after = self._find(dims, along)
        outer: Dims = (before,) if before else ()
        inner: Dims = (after,) if after else ()
        head = tuple(map(self.axes.size, (*dims[:at], *outer)))
        tail = tuple(map(self.axes.size, (*inner, *dims[at + 1 :])))
        if outer or inner:
            unfolded = (*head, self.axes.size(along), *tail)
            source = source.then(ViewOp(torch.ops.aten.view.default, (unfolded,), 0, (unfolded,)))
        arguments = schema_of(call.op).bind(call.args, call.kwargs) | {"dim": len(head)}
        shapes = tuple((*head, *ref.spec.shape[sliced_dim:][: len(left)], *tail) for ref in call.results)
        source = source.then(ViewOp(call.op, tuple(arguments.values())[1:], index, shapes))
        pieces = (*outer, *left, *inner)
        new_order: list[int] = []
        for dim in order:  # The pieces take the sliced dimension's place, and later dimensions move along.
            if dim == at:
                new_order += range(at, at + len(pieces))
            else:
                new_order.append(dim if dim < at else dim + len(pieces) - 1)
        return KernelInput(source, (*dims[:at], *pieces, *dims[at + 1 :]), dtype, tuple(new_order))

    def _find(self, dims: Dims, along: Dim) -> tuple[int, Dim, Dim]:
        """Return the dimension that holds the axes `along`, and its axes before and after them."""
        for at, dim in enumerate(map(self.axes.resolve, dims)):
            for start in range(len(dim)):
                if dim[start : start + len(along)] == along:
                    return at, dim[:start], dim[start + len(along) :]
        raise Unsupported(Refusal.SHAPES, "cuts a computed tensor across dimensions that were merged")
