"""Counting a composite operator, such as attention, as one operator, whichever parts torch runs for it.

The parts still run, so results don't change, but they are left out of the count, forward and backward.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from opcost.costs import Cost
from opcost.counting.rules import products
from opcost.counting.rules.attention import attention_gradient
from opcost.counting.rules.convolution import convolution_gradient
from opcost.runtime.tensors import is_strided, storages_of, tensors_in
from opcost.torch_private import autograd_graph as graph
from opcost.torch_private.dispatch import Args, Kwargs, Operator, schema_of
from opcost.torch_private.kernels import transforms_active
from opcost.torch_private.meta_autocast import cast_arguments
from opcost.torch_private.tensor_state import inner_tensors

ATTENTION = "aten.scaled_dot_product_attention"
# torch runs a complex convolution as three real ones, where a complex MAC is four.
CONVOLUTIONS = tuple(f"aten.conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3))
# torch runs these as a product and a sum, which count no MACs. tensordot does so only if it has one result.
DOT_PRODUCTS, TENSORDOT = "aten.linalg_vecdot", "aten.tensordot"
# Beyond 25 points, torch works out the gradients of both sets whether or not they are needed.
DISTANCES = "aten.cdist"
FUSED = (ATTENTION, DOT_PRODUCTS, TENSORDOT, DISTANCES, *CONVOLUTIONS)
# These count as one operator when no gradient is needed. Under any mode torch also computes the eigenvectors
# or singular vectors, and its one_hot runs different operators on each device.
WHOLE = ("aten.linalg_svdvals", "aten.linalg_eigvalsh", "aten.linalg_eigvals", "aten.one_hot")

# A function from `needs_input_grad`, one flag for each tensor argument, to the cost of the backward pass.
BackwardCost = Callable[[Sequence[bool]], Cost]


def is_fused(op: Operator, args: Args) -> bool:
    """Return whether this call counts as one operator, forward and backward."""
    name = schema_of(op).name
    if name not in FUSED or (name in CONVOLUTIONS and not args[0].is_complex()):
        return False
    if not all(is_strided(t) and inner_tensors(t) is None for t in tensors_in(*args)):
        return False
    return not transforms_active() and (name != TENSORDOT or _is_one_sum(*args))


def _is_one_sum(a: Tensor, b: Tensor, a_dims: Sequence[int], b_dims: Sequence[int]) -> bool:
    """Return whether a tensordot contracts every element of both operands into a single result."""
    try:
        return a.numel() == b.numel() == products.contracted(a, b, a_dims, b_dims) > 1
    except IndexError:  # torch's own error says more.
        return False


@dataclass
class _SavedForBackward:
    """The edges and storages that a fused kernel's autograd node would hold.

    The real node keeps this alive.
    """

    edges: list[graph.AutogradNode | None]
    storages: list[torch.UntypedStorage] = field(default_factory=list)


class FusedCall:
    """One call of an operator that counts as one, with what is needed to price its backward pass later."""

    def __init__(self, op: Operator, args: Args) -> None:
        self._op = op
        self.name = schema_of(op).name
        inputs = tensors_in(*args)
        self._requires_grad = [tensor.requires_grad for tensor in inputs]
        self._input_bytes = [tensor.numel() * tensor.element_size() for tensor in inputs]
        self.dtype = inputs[0].dtype  # The dtype in which it multiplies.
        self._gradient: BackwardCost | None = None
        self._saved: Callable[[], _SavedForBackward | None] = lambda: None

    @staticmethod
    def isolated(args: Args) -> Args:
        """Alias each argument that needs a gradient, so that accumulating it falls outside the fused call."""
        if not torch.is_grad_enabled():
            return args
        return [
            torch.ops.aten.alias.default(a) if isinstance(a, Tensor) and a.requires_grad else a for a in args
        ]

    def run(self, args: Args, kwargs: Kwargs) -> Tensor:
        """Run the operator. On meta tensors, apply autocast and use the attention kernel that a CPU would."""
        if args[0].is_meta:
            args, kwargs = cast_arguments(self._op, args, kwargs)
        bound = schema_of(self._op).bind(args, kwargs)
        if self.name == ATTENTION and _suits_flash_kernel(**bound):
            return _flash_on_meta(**bound)
        out: Tensor = self._op(*args, **kwargs)
        return out

    def prepare_backward(self, args: Args, kwargs: Kwargs, out: Tensor) -> list[Tensor]:
        """Prepare the backward cost. Return the tensors that a fused kernel would save, kept alive."""
        self.dtype = out.dtype  # Autocast may have narrowed it.
        if out.grad_fn is None:
            return []
        inputs = tensors_in(*args)
        bound = schema_of(self._op).bind(args, kwargs)
        held = inputs[:2]
        if self.name == ATTENTION:
            self._gradient = attention_gradient(bound)
            logsumexp = torch.empty(out.shape[:-1], dtype=torch.float32, device="meta")
            held = [*(_as_saved(tensor, out.dtype) for tensor in inputs), out, logsumexp]
        elif self.name == DOT_PRODUCTS:
            self._gradient = products.factors_gradient(products.dot_products(*inputs), inputs, out)
        elif self.name == TENSORDOT:
            self._gradient = products.factors_gradient(products.tensordot(*args, out=out), inputs, out)
        elif self.name == DISTANCES:
            one = products.distances_backward(out, inputs[0], p=bound["p"])
            self._gradient = products.factors_gradient(one, inputs, out)
            held = [*inputs, out]
        else:
            self._gradient = convolution_gradient(inputs, out, transposed="transpose" in self.name)
        if graph.checkpoint_region() is not None:
            held = []
        saved = _SavedForBackward(
            [tensor.grad_fn for tensor in inputs], [s for t in held for s in storages_of(t)]
        )
        out.grad_fn.metadata[_SavedForBackward] = saved  # type: ignore[index]
        self._saved = weakref.ref(saved)
        return held

    def backward(self) -> tuple[Cost, int]:
        """Return the cost of the running backward pass through this call, and the bytes of its gradients."""
        needs_input_grad = self._requires_grad
        if (saved := self._saved()) is not None:
            needs_input_grad = [
                need and graph.will_run(edge)
                for need, edge in zip(needs_input_grad, saved.edges, strict=True)
            ]
        assert self._gradient is not None
        return self._gradient(needs_input_grad), sum(compress(self._input_bytes, needs_input_grad))

    def release(self) -> None:
        """Free the saved storages, once the backward pass has left this call."""
        if (saved := self._saved()) is not None:
            saved.storages.clear()


def _as_saved(operand: Tensor, dtype: torch.dtype) -> Tensor:
    """Return what attention saves of an operand. Each call turns a boolean mask into an additive one."""
    return torch.empty(operand.shape, dtype=dtype, device="meta") if operand.dtype is torch.bool else operand


def _suits_flash_kernel(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, **options: Any
) -> bool:
    """Return whether these are meta tensors for which a CPU would use its flash attention kernel."""
    if not (query.is_meta and query.dim() == key.dim() == 4 and key.shape == value.shape and key.numel()):
        return False
    same_heads = query.size(1) % key.size(1) == 0 if options["enable_gqa"] else query.size(1) == key.size(1)
    plain_mask = attn_mask is None or (attn_mask.dim() in (2, 4) and not attn_mask.requires_grad)
    same_sizes = query.shape[::3] == key.shape[::3] and query.dtype == key.dtype == value.dtype
    return (
        same_heads
        and plain_mask
        and same_sizes
        and not options["dropout_p"]
        and torch.backends.cuda.flash_sdp_enabled()
    )


def _flash_on_meta(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, **options: Any
) -> Tensor:
    """Run flash attention on meta tensors, so that the result's strides and later copies match a device's."""
    if attn_mask is not None:
        attn_mask = attn_mask.expand(*query.shape[:-1], key.size(-2)).to(query.dtype)
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    out: Tensor = flash(query, key, value, 0.0, options["is_causal"], attn_mask=attn_mask)[0]
    return out
