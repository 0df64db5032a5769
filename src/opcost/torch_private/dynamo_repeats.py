"""Working out a call's fake result once in a trace, however many layers repeat that call.

With sizes that vary, Dynamo spends about a millisecond of symbolic algebra on each call. A later call of the
same function on operands of the same layout gets a copy of the first result. The guards that the first call
added cover it too. A parameter that is like an earlier one is copied in the same way. But a copy doesn't
know whose memory it shares, so a trace can't ask about that.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo.variables import TensorVariable, builder
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, free_unbacked_symbols
from torch.utils._mode_utils import no_dispatch

from opcost.torch_private.dynamo_breaks import end_graph
from opcost.torch_private.dynamo_graphs import (
    STANDS_FOR_VIEW,
    SYMBOLIC_TYPES,
    is_fake_view,
    is_plain_fake,
    is_torchs,
)
from opcost.torch_private.dynamo_patches import patches_here

_C: Any = torch._C
_CONSTANTS = (type(None), type(...), bool, int, float, str, torch.dtype, torch.device, torch.memory_format)
_ABOUT_MEMORY = ("_base", "_is_view", "_is_alias_of", "is_set_to", "untyped_storage")


class Indescribable(Exception):
    """Raised for a value that a key can't say all about."""


class _Result(NamedTuple):
    """What a call gave: a meta tensor with its layout, or else the position of one of its operands."""

    layout: Tensor | int
    device: torch.device
    is_view: bool

    def again(self, operands: list[FakeTensor]) -> FakeTensor:
        if isinstance(self.layout, int):
            return operands[self.layout]
        result = FakeTensor(operands[0].fake_mode, _shallow_copy(self.layout), self.device)
        setattr(result, STANDS_FOR_VIEW, self.is_view)
        return result


class _Repeats:
    def __init__(self) -> None:
        self._results: dict[Hashable, _Result] = {}
        self._weights: set[Hashable] = set()
        self._state = _C._dynamo.guards.GlobalStateGuard()
        self._has_copied = False

    def fake_value(self, compute: Callable[..., Any], node: Node, tx: Any, **options: Any) -> Any:
        """Stand in for Dynamo's `get_fake_value`."""
        self._refuse_if_about_memory(*node.args[1:2], getattr(node.target, "__name__", node.target))
        operands: list[FakeTensor] = []
        if (key := self._key(node, tx, operands)) is None:
            return compute(node, tx, **options)
        if key in self._results:
            self._has_copied = True
            return self._results[key].again(operands)
        versions = [operand._version for operand in operands]
        result = compute(node, tx, **options)
        if _is_describable(result) and versions == [operand._version for operand in operands]:
            position = next((at for at, operand in enumerate(operands) if operand is result), None)
            if position is not None or not (result.requires_grad or free_unbacked_symbols(result)):
                layout = _shallow_copy(result) if position is None else position
                self._results[key] = _Result(layout, result.device, is_fake_view(result))
        return result

    def fake_input(self, convert: Callable[..., Any], mode: Any, tensor: Tensor, **options: Any) -> Any:
        """Stand in for `FakeTensorMode.from_tensor`."""
        if not _is_fixed_weight(tensor, options.get("symbolic_context")):
            return convert(mode, tensor, **options)
        if (key := (tensor.dtype, tensor.shape, tensor.stride())) not in self._weights:
            self._weights.add(key)
            return convert(mode, tensor, **options)
        with no_dispatch():
            layout = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        self._has_copied = True
        fake = FakeTensor(mode, layout.requires_grad_(tensor.requires_grad), tensor.device)
        fake._is_param = True
        return fake

    def call_method(self, call: Callable[..., Any], tensor: Any, tx: Any, name: str, *arguments: Any) -> Any:
        self._refuse_if_about_memory(name)
        return call(tensor, tx, name, *arguments)

    def _refuse_if_about_memory(self, *names: Any) -> None:
        if self._has_copied and any(type(name) is str and name in _ABOUT_MEMORY for name in names):
            end_graph("it asks which memory a tensor has")

    def _key(self, node: Node, tx: Any, operands: list[FakeTensor]) -> Hashable | None:
        """Return all that decides a call's result, and collect its tensors. Return None if in doubt."""
        is_torch_call = node.op == "call_method" or (node.op == "call_function" and is_torchs(node.target))
        if not is_torch_call or torch.is_grad_enabled() or not tx.output.is_root_tracer():
            return None
        if not self._state.check():  # Autocast, say, has been switched.
            self._results, self._state = {}, _C._dynamo.guards.GlobalStateGuard()
        try:
            arguments = described((node.args, tuple(node.kwargs.items())), operands)
        except Indescribable:
            return None
        return (tx.fake_mode, node.target, arguments, _attention_modes()) if operands else None


def _attention_modes() -> tuple[bool, bool]:
    return torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.mem_efficient_sdp_enabled()


def global_modes() -> Hashable:
    """Return the settings of torch's that traced code may switch, such as autocast."""
    return _C._dynamo.guards.GlobalStateGuard().__getstate__(), _attention_modes()


def described(value: Any, operands: list[FakeTensor]) -> tuple[Any, ...]:
    """Return a key for a call's arguments or result, and collect its tensors. Or raise `Indescribable`."""
    if isinstance(value, Node):
        value = value.meta.get("example_value", value)
    if type(value) in _CONSTANTS:
        return type(value), value
    if isinstance(value, SYMBOLIC_TYPES):
        return type(value), value.node._expr
    if isinstance(value, tuple | list):
        return type(value), *(described(item, operands) for item in value)
    if isinstance(value, slice):
        return slice, described((value.start, value.stop, value.step), operands)
    if not _is_describable(value):
        raise Indescribable
    operands.append(value)
    numbers = *value.shape, *value.stride(), value.storage_offset()
    layout = [number if type(number) is int else number.node._expr for number in numbers]
    return value.dtype, value.fake_device, value.requires_grad, *layout


def _is_describable(value: Any) -> bool:
    """Return whether a value is a fake tensor that its layout says all about."""
    if not is_plain_fake(value) or value.is_inference():
        return False
    return value.constant is None and value.dim() > 0  # Dynamo may know a scalar's value.


def _is_fixed_weight(tensor: Tensor, context: Any) -> bool:
    """Return whether an input is a plain parameter that takes no gradient here, and whose sizes are fixed."""
    if type(tensor) is not torch.nn.Parameter or context is None or torch.is_grad_enabled():
        return False
    if tensor.layout is not torch.strided or tensor.is_nested or not tensor.is_floating_point():
        return False
    if tensor.is_inference() or tensor.grad is not None or tensor.storage_offset() or not tensor.dim():
        return False
    return all(size is DimDynamic.STATIC for size in context.dynamic_sizes)


def _shallow_copy(tensor: Tensor) -> Tensor:
    with no_dispatch():
        return tensor.data


def reusing_fake_results() -> AbstractContextManager[None]:
    """Reuse them in the trace that this thread makes in the block. Hold Dynamo's lock meanwhile."""
    repeats = _Repeats()
    return patches_here(
        (builder, "get_fake_value", repeats.fake_value),
        (FakeTensorMode, "from_tensor", repeats.fake_input),
        (TensorVariable, "call_method", repeats.call_method),
    )
