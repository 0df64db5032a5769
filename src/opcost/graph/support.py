"""Decide which kind of region can take a node, or give the reason why it is left to torch."""

from __future__ import annotations

from dataclasses import dataclass

from torch.fx import Node

from opcost.backends import backend_for
from opcost.compiler.program import COMPUTE_DTYPES
from opcost.graph.integers import may_round_integers
from opcost.graph.kinds import KIND_OF_OPERATOR, KINDS
from opcost.graph.kinds.record import FLOAT_DTYPES, Kind
from opcost.graph.kinds.updates import update_kind
from opcost.graph.nodes import (
    aten_name,
    is_aten,
    is_opaque,
    is_random,
    is_tensor,
    may_raise,
    origin_of,
    results_of,
    spec_of,
    view_parent,
    written_by,
)
from opcost.graph.trained_products import is_worth_training
from opcost.lowering.fragment import StridedSpec
from opcost.lowering.operators import COMPUTE_OPS
from opcost.lowering.refusals import NO_KERNEL, Reason, Refusal
from opcost.lowering.values import dtype_name
from opcost.torch_private.dispatch import schema_of

_SEEN_IN_PLACE = Reason(
    Refusal.IN_PLACE, "changes a tensor in place, and another view or autograd has to see that"
)


@dataclass(frozen=True)
class Policy:
    """What a front end asks of the partitioner."""

    whole_model: bool = True
    """False for the graph of a `@fuse` function.

    Such a graph becomes one kernel if it can, and takes no products.
    """
    quantizes: bool = False
    """Whether products will run in integers, so that we take them even where torch is faster in floats."""


def region_kind_for(node: Node, policy: Policy) -> str | Reason:
    """Return the kind of region that can take a call, judging by that call alone, or why none can."""
    name = aten_name(node)
    if is_opaque(node):
        return Reason(Refusal.OPAQUE, node.meta.get("reason") or "isn't made of operators that opcost sees")
    if not is_aten(node):
        name = schema_of(node.target).name
        ours = "checks that values are in range" if name == "opcost.require" else "is opcost's already"
        return Reason(Refusal.OPAQUE, ours if name.startswith("opcost.") else "is another library's operator")
    if written_by(node) and policy.whole_model and (update := update_kind(node)):
        return update
    if written_by(node):
        return _SEEN_IN_PLACE if name in COMPUTE_OPS else _no_kernel_reason(node)
    if view_parent(node) is not None:
        return Reason(Refusal.SHAPES, "is a view that torch has to make")
    if name not in COMPUTE_OPS and name not in KIND_OF_OPERATOR:
        return _no_kernel_reason(node)
    if not node.users or (name == "gather" and may_raise(node)):
        return Reason(Refusal.CHECK, "has to raise for an index out of range, or for a divisor of zero")
    tensors = [*node.all_input_nodes, *results_of(node)]
    if not all(map(is_tensor, tensors)):
        return Reason(Refusal.SHAPES, "has a size or a number that is known only when it runs")
    specs = [spec_of(tensor) for tensor in tensors]
    if reason := _check_tensors(specs):
        return reason
    if name in KIND_OF_OPERATOR:
        reason = _check_dedicated_kernel(node, KINDS[KIND_OF_OPERATOR[name]], policy)
        if not (reason and name in COMPUTE_OPS):
            return reason or KIND_OF_OPERATOR[name]
    if may_round_integers(node):
        update = update_kind(node) if policy.whole_model else None
        return update or Reason(Refusal.INEXACT, "works on 64-bit integers")
    return Reason(Refusal.DEVICE, "asks for pinned memory") if node.kwargs.get("pin_memory") else "kernel"


def _no_kernel_reason(node: Node) -> Reason:
    return Reason(Refusal.RANDOM, "draws random numbers") if is_random(node) else NO_KERNEL


def _check_tensors(specs: list[StridedSpec]) -> Reason | None:
    """Return why no kernel takes these tensors, or None if their dtypes, sizes and devices all suit."""
    if unknown := [spec.dtype for spec in specs if dtype_name(spec.dtype) not in COMPUTE_DTYPES]:
        return Reason(Refusal.DTYPE, f"works on {dtype_name(unknown[0])}, which no kernel takes")
    if any(0 in spec.shape for spec in specs):
        return Reason(Refusal.SHAPES, "has an empty tensor")
    # As in torch, a CPU tensor with no dimensions goes with any device.
    device = specs[-1].device
    if any(spec.device != device and (spec.shape or spec.device.type != "cpu") for spec in specs):
        return Reason(Refusal.DEVICE, "moves a tensor to another device")
    if device.type != "meta" and not backend_for(device):
        return Reason(Refusal.DEVICE, f"is on {device.type}, where no kernel runs")
    return None


def _check_dedicated_kernel(node: Node, kind: Kind, policy: Policy) -> Reason | None:
    """Return why the CPU kernel of a kind can't take a call, or None."""
    spec = spec_of(results_of(node)[0])
    if not policy.whole_model:
        return Reason(Refusal.ARGUMENTS, f"is {kind.noun}")
    if spec.device.type != "cpu":
        return Reason(Refusal.DEVICE, f"is {kind.noun} on {spec.device.type}")
    if origin_of(node).needs_grad and not (kind is KINDS["product"] and is_worth_training(node)):
        return Reason(Refusal.GRADIENT, f"is {kind.noun} that needs a gradient")
    if spec.dtype not in FLOAT_DTYPES:
        return Reason(Refusal.DTYPE, f"is {kind.noun} in {dtype_name(spec.dtype)}")
    reason = kind.check(node)
    is_rounded = policy.quantizes and kind is KINDS["product"]
    return None if is_rounded and reason and reason.kind is Refusal.NO_GAIN else reason
