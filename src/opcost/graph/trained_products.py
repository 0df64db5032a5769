"""Run a matrix product that needs a gradient on our kernel, forward and backward.

The product stays one node of autograd's graph, saves what torch's saves, and gives gradients with the same
strides. Its backward is made of such products, so it can be differentiated again.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opcost.backends import Launch
from opcost.backends.cpu import products
from opcost.backends.cpu.buffers import CPU, unpooled_allocator
from opcost.backends.fallback import LoadError, warn_once
from opcost.backends.storages import extent
from opcost.compiler.program import Program, dense_spec
from opcost.graph.nodes import arguments_of, aten_name, first_arg, is_inlined_view, origin_of, spec_of
from opcost.graph.regions import factors_of
from opcost.lowering.sizes import hint
from opcost.torch_private.autograd_graph import will_run
from opcost.torch_private.compiled import hidden_from_dynamo
from opcost.torch_private.kernels import has_plain_memory, in_forward_mode, intercepted, raw_apply
from opcost.torch_private.tensor_state import PLAIN_TYPES

LEAST_MULTIPLICATIONS = 2**25  # A smaller product would gain less than the Python around it costs.
LEAST_SIDES = 16, 128  # With shorter sides, transposing an operand for backward costs more than we gain.


def is_worth_training(call: Node) -> bool:
    """Return whether `multiply` takes a call of one of the product operators, and gains on torch."""
    given, spec = arguments_of(call), spec_of(call)
    if spec.dtype != torch.float32 or given.get("alpha", 1) != 1 or given.get("beta", 1) != 1:
        return False
    terms = hint(spec_of(factors_of(call)[0]).shape[-1])
    shortest, second, _ = sorted((terms, *map(hint, spec.shape[-2:])))
    is_narrow = shortest < LEAST_SIDES[0] or second < LEAST_SIDES[1]
    return not is_narrow and terms * spec.elements >= LEAST_MULTIPLICATIONS


def arguments_for(call: Node) -> tuple[Node, Node, Node | None, bool]:
    """Return the arguments with which `multiply` does a call.

    A linear layer's weight is passed without its transposing view. Its gradient is then no view either, and
    autograd can add the gradient of a tied weight to it in place.
    """
    a, b = factors_of(call)
    bias = first_arg(call) if "add" in aten_name(call) else None
    is_own_view = aten_name(b) == "t" and is_inlined_view(b) and len(b.users) == 1
    if is_own_view and origin_of(b).needs_grad and spec_of(b).strides[0] == 1:
        return a, first_arg(b), bias, True
    return a, b, bias, False


def multiply(a: Tensor, b: Tensor, bias: Tensor | None = None, transposed: bool = False) -> Tensor:
    """Return `a @ b + bias` for matrices or batches of them. With `transposed`, that is `a @ b.mT + bias`."""
    tensors = (a, b) if bias is None else (a, b, bias)
    is_plain = all(type(x) in PLAIN_TYPES and has_plain_memory(x) for x in tensors)
    if is_plain and not (intercepted() or in_forward_mode()):
        launch = _launch(transposed, *[(x.shape, x.stride(), x.dtype, x.device) for x in tensors])
        if launch is not None:
            is_recorded = torch.is_grad_enabled()
            result: Tensor = _apply((launch, transposed), *tensors) if is_recorded else launch(tensors)[0]
            return result
    product = a @ (b.mT if transposed else b)
    return product if bias is None else product + bias


class _ProductFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: tuple[Launch, bool], *tensors: Tensor) -> Any:
        (launch, ctx.transposed), (a, b, *_) = options, tensors
        ctx.by_columns = [x.dim() == 2 and x.stride() == (1, x.shape[0]) for x in (a, b)]
        ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)
        ctx.set_materialize_grads(False)
        return launch(tensors)[0]

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        a, b = ctx.saved_tensors
        # `needs_input_grad` would also ask for gradients that `autograd.grad` wasn't asked for.
        wanted = [node is not None and will_run(node) for node, _ in ctx.next_functions]
        results: list[Tensor | None] = [None] * len(wanted)
        if gradient is None:
            return None, *results
        if wanted[0]:
            results[0] = _laid_out(gradient, b if ctx.transposed else b.mT, ctx.by_columns[0])
        if wanted[1]:
            left, right = (gradient.mT, a) if ctx.transposed else (a.mT, gradient)
            results[1] = _laid_out(left, right, ctx.by_columns[1])
        if any(wanted[2:]):
            results[2] = gradient  # Autograd sums it to the bias's shape.
        return None, *results


_apply = raw_apply(_ProductFunction)


def _laid_out(a: Tensor, b: Tensor, by_columns: bool) -> Tensor:
    """Return `a @ b`, stored row by row or column by column."""
    return multiply(b.mT, a.mT).mT if by_columns else multiply(a, b)


@lru_cache(maxsize=256)
def _launch(transposed: bool, *layouts: tuple[Any, ...]) -> Launch | None:
    """Plan a product of tensors with these shapes, strides, dtypes and devices, or return None for torch."""
    from opcost.backends.cpu.launch import JobLaunch

    if any(dtype != torch.float32 or device != CPU or 0 in shape for shape, _, dtype, device in layouts):
        return None
    a, b, *bias = (torch.empty_strided(*layout[:2], dtype=torch.float32, device="meta") for layout in layouts)
    if transposed:
        b = b.mT
    if a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:  # A saved tensor's `.data` was replaced.
        return None
    out = a.new_empty(*a.shape[:-1], b.shape[-1])
    strides = [(0, *x.stride())[-3:] for x in (a, b, *(x.expand_as(out) for x in bias), out)]
    slot = dense_spec("float32", (0,))
    result = slot.leaf(0) + slot.leaf(1) if bias else slot.leaf(0)
    program = Program((slot,) * (1 + len(bias)), (slot,), (result,))
    epilogue = products.BoundEpilogue(products.Epilogue(program, 1), (), strides[2:])
    activations, weight = (products.StridedOperand("float32", steps) for steps in strides[:2])
    group = products.WeightGroup(b.shape[-1], [weight], False, epilogue)
    batch, rows, terms = (1, *a.shape)[-3:]
    extents = [*(extent(*layout[:3]) for layout in layouts), out.nbytes]
    try:
        job = products.matmul_job(batch, rows, terms, activations, [group])
        return JobLaunch(job, [unpooled_allocator(out.shape, out.stride(), out.dtype)], extents)
    except LoadError as error:
        warn_once(CPU, error)
        return None
