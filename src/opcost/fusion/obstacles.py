"""What torch may do between a fused function's kernels, and the error that lists what it may not."""

from __future__ import annotations

from collections.abc import Iterable

from torch.fx import Node

from opcost.errors import FuseError
from opcost.graph.nodes import aten_name, is_aten, is_tensor, origin_of, results_of, spec_of, view_parent
from opcost.graph.regions import GraphStep, TorchCall
from opcost.lowering.fragment import leaves
from opcost.lowering.indexing import INDEXING
from opcost.lowering.refusals import Refusal
from opcost.torch_private.dispatch import schema_of

# What torch may run where no kernel takes its form, as for a large window.
BETWEEN_KERNELS = frozenset(
    {*INDEXING, "cat", "stack", "copy", "fill", "zero", "cumsum", "argmax", "argmin", "max.dim", "min.dim"}
)
# Kernels have these operators, but torch has to run them.
_LEFT_TO_TORCH = (Refusal.IN_PLACE, Refusal.GRADIENT, Refusal.INEXACT, Refusal.CHECK)
_NO_KERNEL = "it is no elementwise operation or reduction"
_OUTSIDE = "do it outside, and pass the result in"
_REMEDIES = {
    Refusal.RANDOM: "draw them outside, and pass them in",
    Refusal.INTEGERS: "cast to a float first",
    Refusal.DTYPE: "use torch.view_as_real, or a float dtype",
}


def _is_allowed(call: Node) -> bool:
    """Return whether torch may run this call between kernels: a view, a new tensor, a check or a move."""
    if not is_aten(call):
        return schema_of(call.target).name == "opcost.require"
    is_view = any(view_parent(value) is not None for value in results_of(call))
    return is_view or not call.all_input_nodes or aten_name(call) in BETWEEN_KERNELS


def obstacles_in(steps: Iterable[GraphStep]) -> list[str]:
    """Return one message for each call in the user's code that has work which no kernel can do."""
    found: dict[object, str] = {}
    for step in steps:
        if not isinstance(step, TorchCall) or step.reason.kind in _LEFT_TO_TORCH or _is_allowed(step.node):
            continue
        kind, site = step.reason.kind, origin_of(step.node).source
        reason = _NO_KERNEL if kind is Refusal.NO_KERNEL else step.reason
        remedy = _REMEDIES.get(kind, _OUTSIDE)
        operands = [x for x in leaves(step.node.args) if type(x) is Node and is_tensor(x)]
        shapes = " and ".join(str(tuple(spec_of(x).shape)) for x in operands)
        found.setdefault(site, str(site.error(f"{reason} ({remedy}), on {shapes}")))
    return list(found.values())


def refusal(obstacles: list[str]) -> FuseError:
    """Make the one error that lists all of a function's obstacles."""
    text = "\n".join(obstacles)
    if len(obstacles) > 1:
        text = f"{len(obstacles)} operations can't be fused\n{text}"
    return FuseError(text)
