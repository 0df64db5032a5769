"""The record that says all about one kind of region, and the helpers that the kinds share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.fx import Node

from opcost.backends.cpu import products
from opcost.graph.nodes import result_index, results_of, spec_of
from opcost.graph.regions import Region
from opcost.lowering.refusals import Reason, Refusal
from opcost.lowering.sizes import Size
from opcost.lowering.values import dtype_name

if TYPE_CHECKING:
    from opcost.backends.cpu.job import Job


FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
"""The dtypes that products and their like take."""
OTHER_OPTIONS = Reason(Refusal.ARGUMENTS, "has options that kernels don't take")


class JobCall(NamedTuple):
    """A job that is yet to be planned. `planner(*arguments)` makes it, once the sizes are known."""

    planner: Callable[..., Job]
    arguments: tuple[object, ...]
    operands: Sequence[Node]
    """The tensors that the job reads and then those that it writes."""
    shift: Size = 0
    """An offset in elements into the last operand, by which the parts of a `cat` find their places."""


class Packing(NamedTuple):
    """A frozen weight, of which `packer(weight, *options)` makes the copy that a kernel reads fastest."""

    weight: Node
    packer: Callable[..., torch.Tensor]
    options: tuple[Hashable, ...] = ()
    format: str = ""
    """The copy's format, if it isn't the weight's own dtype."""


class Layout(Enum):
    """What the layout pass does with a kind's results."""

    UNCHANGED = auto()
    """The results keep eager's layout, whatever that of the operands."""
    AS_INPUT = auto()
    CHANNELS_LAST = auto()


class Kind(NamedTuple):
    """One kind of region."""

    jobs: Callable[[Region], list[JobCall]]
    """Describes a region as jobs of the CPU back end, with sizes that may still be symbolic."""
    noun: str = ""
    operators: Collection[str] = ()
    """The operators that start such a region, on a CPU and with no gradient."""
    check: Callable[[Node], Reason | None] = lambda call: None
    """Gives the reason why the kernel can't take a call of one of those."""
    layout: Layout = Layout.UNCHANGED
    has_epilogue: bool = False
    packings: Callable[[Region, Collection[Node]], list[Packing]] = lambda region, frozen: []
    """Lists which of the frozen values to pack for a region."""
    roundings: Callable[[Region, Collection[Node], str], list[Packing]] = lambda region, frozen, format: []
    """Does the same for an integer format, or gives nothing if the region has no gain from that."""


def check_rank(call: Node, *ranks: int) -> Reason | None:
    rank = len(spec_of(results_of(call)[0]).shape)
    return None if rank in ranks else Reason(Refusal.SHAPES, f"has {rank} dimensions")


def check_second_result(call: Node) -> Reason | None:
    if any(map(result_index, results_of(call))):
        return Reason(Refusal.ARGUMENTS, "has a second result that is used")
    return None


def strides_of(node: Node) -> tuple[Size, ...]:
    return spec_of(node).strides


def broadcast_strides(node: Node) -> tuple[Size, ...]:
    """Return a tensor's strides, with 0 for each dimension of size 1."""
    spec = spec_of(node)
    return tuple(0 if size == 1 else step for size, step in zip(spec.shape, spec.strides, strict=True))


def operand(node: Node, strides: Sequence[Size] | None = None) -> products.StridedOperand:
    """Describe a tensor to a product kernel, with its own strides unless others are given."""
    steps: Any = tuple(strides_of(node) if strides is None else strides)  # Numbers, once the job is planned.
    return products.StridedOperand(dtype_name(spec_of(node).dtype), steps)


def padded(values: Sequence[Size], rank: int, filler: int, at: int = 0) -> tuple[Size, ...]:
    """Lengthen sizes or strides to `rank` items, by inserting `filler` at position `at`."""
    return (*values[:at], *[filler] * (rank - len(values)), *values[at:])
