"""The types that lowering rules take: tensors as expressions, and the context of one operator."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from opcost.compiler.graph import Axes, ComputeDtype, Node, cast, scalar
from opcost.compiler.indexing import IndexMap
from opcost.compiler.program import COMPUTE_DTYPES, Dims
from opcost.lowering.axes import AxisSolver, Dim
from opcost.lowering.sizes import Size, Symbolic

Number = float | Symbolic


class TensorExpr(NamedTuple):
    """A tensor during lowering: the expression for one element, the axes of each dimension, and a dtype."""

    node: Node
    dims: Dims
    dtype: torch.dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass
class KernelScope:
    """The state that all the operators of one kernel share."""

    axes: AxisSolver
    positions: Callable[[Dim], Node]
    """Returns an expression for the position 0, 1, 2... along a dimension."""
    read_mapped: Callable[[OpContext, TensorExpr, IndexMap, TensorExpr | None], TensorExpr]
    """Reads a tensor through an index map. The last argument is a gather's indices, or None."""
    numbers: list[Number] = field(default_factory=list)
    """The Python numbers that the kernel takes as arguments."""


@dataclass
class OpContext:
    """The first argument of every lowering rule, named `c`, which describes the operator's first result.

    `c(x)` converts a tensor or a number to an expression in the dtype that the operator computes in.
    """

    scope: KernelScope
    dtype: torch.dtype
    shape: tuple[Size, ...]
    order: tuple[int, ...]
    """The result's dimensions in memory order, the slowest first."""
    reduced: Axes | None = None
    """The axes that the operator reduces, which a reduction's rule sets."""

    @property
    def compute_dtype(self) -> ComputeDtype:
        """The dtype that the operator computes in. Arithmetic on booleans is done on 0 and 1."""
        return "f32" if self.dtype == torch.bool else COMPUTE_DTYPES[dtype_name(self.dtype)]

    def number(self, value: Number) -> Node:
        """Make a number an argument of the kernel, so that another value needs no new compilation."""
        self.scope.numbers.append(value if isinstance(value, Symbolic) else float(value))
        return scalar(len(self.scope.numbers) - 1)

    def __call__(self, argument: TensorExpr | Number, compute_dtype: ComputeDtype | None = None) -> Node:
        return cast(
            argument.node if isinstance(argument, TensorExpr) else self.number(argument),
            compute_dtype or self.compute_dtype,
        )
