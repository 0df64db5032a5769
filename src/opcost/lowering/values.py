"""What the translation of each operator works with."""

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
    """A tensor of the traced function."""

    node: Node
    dims: Dims
    dtype: torch.dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass
class KernelScope:
    """What the operators of one function share."""

    axes: AxisSolver
    positions: Callable[[Dim], Node]
    """Gives 0, 1, 2... along a dimension."""
    read_mapped: Callable[[OpContext, TensorExpr, IndexMap, TensorExpr | None], TensorExpr]
    """Reads a tensor through an index map, as the operator's result. The last is a gather's indices."""
    numbers: list[Number] = field(default_factory=list)


@dataclass
class OpContext:
    """One operator's view of the scope. Calling it turns an argument into a node."""

    scope: KernelScope
    dtype: torch.dtype
    """That of the operator's first result."""
    shape: tuple[Size, ...]
    order: tuple[int, ...]
    """That result's dimensions in memory, the slowest first."""
    reduced: Axes | None = None

    @property
    def compute_dtype(self) -> ComputeDtype:
        """What the operator computes in. Arithmetic on booleans is done on 0 and 1."""
        return "f32" if self.dtype == torch.bool else COMPUTE_DTYPES[dtype_name(self.dtype)]

    def number(self, value: Number) -> Node:
        """Numbers are arguments of the kernel, so that a new one compiles nothing."""
        self.scope.numbers.append(value if isinstance(value, Symbolic) else float(value))
        return scalar(len(self.scope.numbers) - 1)

    def __call__(self, argument: TensorExpr | Number, compute_dtype: ComputeDtype | None = None) -> Node:
        return cast(
            argument.node if isinstance(argument, TensorExpr) else self.number(argument),
            compute_dtype or self.compute_dtype,
        )
