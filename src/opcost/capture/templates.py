"""Record the ATen operators that one call in Dynamo's graph decomposes into.

The record is a template: the tracer replays it for every call of that function on similar arguments.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opcost.capture.symbols import SymbolTable
from opcost.lowering.fragment import AtenCall, StridedSpec, TensorRef, leaves, map_leaves
from opcost.lowering.operators import name_of, supports
from opcost.lowering.products import PRODUCTS
from opcost.lowering.recording import MetadataChanged, Recording
from opcost.torch_private.dispatch import Args, Kwargs, schema_of

# A composite operator is decomposed even if it holds these operators, which no elementwise kernel takes.
_KEPT_APART = ("empty", "bernoulli", "attention", "pool", "convolution", "embedding", "require")

log = logging.getLogger("opcost")


class CallTemplate(NamedTuple):
    """The ATen operators of one call, with references to the call's tensor operands and to its result.

    `calls` is None if the call can't be decomposed, and so must run as it was written.
    """

    calls: Sequence[AtenCall] | None = None
    operands: Sequence[TensorRef] = ()
    result: Any = None
    is_pure: bool = False
    """Whether a call that isn't decomposed only computes new tensors, with no side effects."""
    fakes: Any = None
    """The call's result as fake tensors with eager's strides, which Dynamo's own may lack."""
    is_guessed: bool = False
    """Whether those strides are only the fake kernels', as the call couldn't be put to torch's real ones."""


class _FakeRecording(Recording):
    """Records on Dynamo's fake tensors, whose sizes may be symbolic."""

    def __init__(self, symbols: SymbolTable) -> None:
        super().__init__()
        self._symbols = symbols

    def describe(self, tensor: Tensor) -> StridedSpec | None:
        return self._symbols.spec(tensor)

    def convert(self, value: Any) -> Any:
        return self._symbols.number(value)

    def run(self, op: Any, args: Args, kwargs: Kwargs, described: tuple[Args, Kwargs]) -> Any:
        """Run an operator. A view's dimensions of size 1 get the strides of the real kernel."""
        result = super().run(op, args, kwargs, described)
        if op is not torch.ops.aten.view.default or not StridedSpec.of(result).has_ambiguous_order:
            return result
        shape, strides, step = StridedSpec.of(result).shape, list(result.stride()), args[0].stride(-1)
        for at in reversed(range(len(shape))):
            strides[at] = step if shape[at] == 1 else strides[at]
            step = strides[at] * result.size(at)
        return result.as_strided(result.shape, strides)


def record_template(
    function: Callable[..., Any], args: Args, kwargs: Kwargs, operands: Sequence[Tensor], symbols: SymbolTable
) -> CallTemplate:
    """Call `function` on fake tensors, and return the template of the ATen operators that it ran.

    `operands` lists each tensor in the arguments once. `MetadataChanged` is raised if the call changes an
    operand's shape or strides in place.
    """
    recording = _FakeRecording(symbols)
    refs = [recording.add_input(tensor) for tensor in operands]
    try:
        with recording.pushed():
            result = function(*args, **kwargs)
    except MetadataChanged:
        raise
    except Exception as error:
        log.debug("%s stays whole", function, exc_info=error)
        return CallTemplate()
    tensors = [value for value in leaves(result) if isinstance(value, Tensor)]
    results = [ref for tensor in tensors if (ref := recording.ref(tensor))]
    calls = recording.live_calls(results)
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands)
    if not needs_gradient and any(t.requires_grad and not recording.is_input_memory(t) for t in tensors):
        return CallTemplate()  # The call creates a leaf tensor, which no ATen operator records.
    # A call that turns gradients off inside is an autograd.Function or similar, with a backward of its own.
    has_own_backward = needs_gradient and any(call.detached for call in calls)
    describable = all(value is None or isinstance(value, Tensor) for value in leaves(result))
    is_pure = recording.is_pure and not any(map(recording.is_input_memory, tensors))
    whole = CallTemplate(is_pure=is_pure, fakes=result, is_guessed=not recording.is_complete)
    if has_own_backward or not (recording.is_complete and describable and len(results) == len(tensors)):
        return whole
    if whole.is_pure and sum(not _is_kept_apart(call.op) for call in calls) > 1:
        return whole  # The tracer's decomposition, as of `interpolate`, is slower than torch's own kernel.
    described = map_leaves(result, lambda t: None if t is None else recording.ref(t))
    return CallTemplate(calls, refs, described, fakes=result)


def _is_kept_apart(op: Any) -> bool:
    """Whether an operator is worth a node of its own: a kernel takes it, or it is a view or is listed."""
    name = name_of(op)
    return supports(op) or name in PRODUCTS or schema_of(op).is_view or any(w in name for w in _KEPT_APART)
