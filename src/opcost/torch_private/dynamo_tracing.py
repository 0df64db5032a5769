"""Following Dynamo into the functions that it inlines, to mend two ways in which its graphs leave eager code.

Dynamo assumes that methods are never replaced, so we note each one that a graph holds, for our own guard.
And `nn.TransformerEncoder` computes something else when it is traced, so we trace a stand-in.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch._dynamo.symbolic_convert import InliningInstructionTranslator
from torch._dynamo.variables import UserFunctionVariable

from opcost.torch_private.dynamo_assumptions import Assumptions
from opcost.torch_private.dynamo_recurrent import RECURRENT_FORWARDS, recurrent_forward
from opcost.torch_private.module_state import has_hooks
from opcost.torch_private.patching import patched

_encoder_forward = nn.TransformerEncoder.forward


@contextmanager
def following_inlined_calls(assumptions: Assumptions, untraced: Collection[CodeType]) -> Iterator[None]:
    """Note what Dynamo inlines inside the block, and use the stand-in. Hold Dynamo's lock meanwhile.

    A graph ends at a call of ``untraced`` code.
    """
    build = InliningInstructionTranslator.build_inline_tracer

    def build_tracer(parent: Any, function: Any, args: list[Any], *rest: Any, **options: Any) -> Any:
        if isinstance(function, UserFunctionVariable):
            receiver, key, *_ = (*map(_value_of, args[:2]), None, None)
            assumptions.add_code(function.get_code(), receiver, function.fn)
            if function.source is None and function.fn.__defaults__:  # Dynamo has no place to guard them at.
                assumptions.add(function.fn, "__defaults__")
            if receiver is os.environ and isinstance(key, str):
                assumptions.add_environment_variable(key)
            if function.fn is _encoder_forward and parent.f_code is not _eager_encoder_forward.__code__:
                function = UserFunctionVariable(cast(FunctionType, _eager_encoder_forward))
            elif function.fn in RECURRENT_FORWARDS:
                function = UserFunctionVariable(cast(FunctionType, recurrent_forward))
        if isinstance(function, UserFunctionVariable) and function.fn.__code__ in untraced:
            function = UserFunctionVariable(cast(FunctionType, _end_graph))
        return build(parent, function, args, *rest, **options)

    with patched(InliningInstructionTranslator, "build_inline_tracer", staticmethod(build_tracer)):
        yield
    assumptions.add_classes()


def _end_graph(*args: Any, **kwargs: Any) -> None:
    """Stand in for a function in a trace. Dynamo then leaves the real call to Python."""
    torch._dynamo.graph_break()


def _value_of(variable: Any) -> Any:
    """Return the object behind one of Dynamo's variables, or None. Realising a lazy one would add guards."""
    return vars(variable.unwrap()).get("value") if variable.is_realized() else variable.peek_value()


def _eager_encoder_forward(
    self: Any,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    """Compute what `nn.TransformerEncoder` does in eager code, in a form that Dynamo can trace.

    If all the padding comes last, eager inference drops it, and fills its place with zeros before the final
    norm. Under a trace, torch computes the padded positions like any others.
    """
    if src_key_padding_mask is None or mask is not None or not _may_drop_padding(self, src):
        return _encoder_forward(self, src, mask, src_key_padding_mask, is_causal)
    for layer in self.layers:
        if type(layer) is not nn.TransformerEncoderLayer or any(has_hooks(part) for part in layer.modules()):
            torch._dynamo.graph_break()  # The user's code has to see torch's nested tensors.
    padding = src_key_padding_mask != 0
    lengths = (~padding).sum(1, keepdim=True)
    dropped = padding & (padding == (torch.arange(src.size(1), device=src.device) >= lengths)).all()
    if src_key_padding_mask.is_floating_point():
        src_key_padding_mask = src_key_padding_mask.masked_fill(dropped, -torch.inf)
    output = src.masked_fill(dropped[..., None], 0)
    for layer in self.layers:
        output = layer(output, is_causal=is_causal is True, src_key_padding_mask=src_key_padding_mask)
    output = output.masked_fill(dropped[..., None], 0)
    return output if self.norm is None else self.norm(output)


def _may_drop_padding(encoder: Any, src: Tensor) -> bool:
    """Return whether eager code would pack a padded input. With no ``mask_check``, traced code does too."""
    first = encoder.layers[0]
    tensors = (src, *first.parameters())
    return (
        torch.backends.mha.get_fastpath_enabled()
        and getattr(encoder, "use_nested_tensor", False)
        and getattr(encoder, "mask_check", True)
        and src.dim() == 3
        and not (first.training or src.is_nested or torch.is_autocast_enabled())
        and not torch.overrides.has_torch_function(tensors)
        and not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
    )
