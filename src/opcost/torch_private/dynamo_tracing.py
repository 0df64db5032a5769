"""Following Dynamo into the functions that it inlines, to mend two ways in which its graphs leave eager code.

Dynamo assumes that methods are never replaced, so we note each one that a graph holds, for our own guard.
And `nn.TransformerEncoder` computes something else when it is traced, so we trace a stand-in.
"""

from __future__ import annotations

import inspect
import operator
import os
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import repeat
from types import CodeType, FunctionType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch._dynamo.symbolic_convert import InliningInstructionTranslator
from torch._dynamo.variables import UserFunctionVariable
from torch.fx import GraphModule

from opcost.torch_private.dynamo_recurrent import RECURRENT_FORWARDS, recurrent_forward
from opcost.torch_private.module_state import has_hooks, own_attributes
from opcost.torch_private.patching import patched

_encoder_forward = nn.TransformerEncoder.forward
_CALLED_UNSEEN = ("__call__", "_call_impl", "__getitem__", "__iter__", "__len__")  # Dynamo inlines none.
_ROOTS = (object, nn.Module)


class _Environment:
    """The environment's variables, as attributes."""

    __name__ = "os.environ"

    def __getattr__(self, name: str) -> str | None:
        return os.environ.get(name)

    def __reduce__(self) -> str:
        return "_ENVIRONMENT"


_ENVIRONMENT = _Environment()


class Assumptions:
    """Attributes of classes, functions and Python modules, with the values that they had in a trace."""

    def __init__(self) -> None:
        self.guards: list[object] = []
        """The trace's other guards that hold classes."""
        self._known: set[tuple[int, str]] = set()
        self._calls: dict[tuple[type, FunctionType], None] = {}  # With the class of the first argument.
        self._classes: dict[type, None] = {}
        self._used: set[str] = set()  # The names in the traced code.
        self._owners: list[Any] = []
        self._names: list[str] = []
        self._values: list[Any] = []

    def hold(self) -> bool:
        """Return whether every attribute still has its value. This runs on each call, with no Python loop."""
        return list(map(getattr, self._owners, self._names, repeat(None))) == self._values

    def first_broken(self) -> str:
        """Name an attribute that has changed."""
        found = zip(self._owners, self._names, self._values, strict=True)
        changed = ((owner, name) for owner, name, value in found if getattr(owner, name, None) != value)
        owner, name = next(changed, (Tensor, "?"))
        return f"{owner.__name__}.{name}"

    def attributes(self) -> list[tuple[Any, str]]:
        """Return the owner and the name of each attribute."""
        return list(zip(self._owners, self._names, strict=True))

    def add_attributes(self, attributes: Iterable[tuple[Any, str]]) -> None:
        """Assume that attributes which a saved trace relied on keep the values that they have now."""
        for owner, name in attributes:
            self._add(owner, name)

    def add_code(self, code: CodeType, receiver: Any, function: FunctionType | None = None) -> None:
        """Note traced code, with its first argument. `add_classes` then makes the assumptions."""
        kind = receiver if isinstance(receiver, type) else type(receiver)
        self._classes[kind] = None
        self._used.update(code.co_names)
        if function is not None:
            self._calls[kind, function] = None
        if isinstance(receiver, nn.Module):
            parts = (*receiver.children(), *(value for _, value in own_attributes(receiver)))
            self._classes |= dict.fromkeys(type(part) for part in parts if hasattr(part, "__dict__"))

    def add_environment_variable(self, name: str) -> None:
        """Assume that a variable keeps its value. Dynamo has no guard for one that is unset."""
        self._add(_ENVIRONMENT, name)

    def add_classes(self) -> None:
        """Assume that methods stay, and that no subclass overrides an attribute that the code names."""
        for kind, function in self._calls:
            self._add_method(kind, function)
        for kind in self._classes:
            inherited = {name for base in kind.__mro__[1:] if base not in _ROOTS for name in vars(base)}
            names = (inherited & self._used) - vars(kind).keys() - {"__dict__"}
            if issubclass(kind, nn.Module):
                names |= {name for name in _CALLED_UNSEEN if hasattr(kind, name)}
            for name in sorted(names):
                self._add(kind, name)

    def _add_method(self, kind: type, function: FunctionType) -> None:
        """Assume that a class, and each base that ``super`` passes, finds a function under the same names."""
        for depth, base in enumerate(kind.__mro__):
            for name, value in vars(base).items():
                if function is (value.__func__ if isinstance(value, classmethod) else value):
                    for finder in kind.__mro__[: depth + 1]:
                        self._add(finder, name)
                    self._add(function, "__code__")

    def add_operators(self, module: GraphModule) -> None:
        """Assume that the methods of tensors, and the functions of torch, that a graph calls stay."""
        graphs = (part.graph for part in module.modules() if isinstance(part, GraphModule))
        for target in {node.target for graph in graphs for node in graph.nodes if node.op.startswith("call")}:
            name = getattr(target, "__name__", "")
            if isinstance(target, str):
                self._add(Tensor, target)
            elif getattr(operator, name, None) is target:
                self._add(Tensor, f"__{name.rstrip('_')}__")
                self._add(Tensor, f"__r{name.rstrip('_')}__")
            elif isinstance(target, FunctionType) and target.__globals__.get("torch") is torch:
                self._add_callees(target)

    def _add_callees(self, function: FunctionType) -> None:
        """Assume that what one of torch's Python functions calls stays, as Dynamo doesn't look inside it."""
        home = sys.modules.get(function.__globals__.get("__name__", ""))
        for name in function.__code__.co_names:
            for owner in (torch, Tensor, home):
                value = inspect.getattr_static(owner, name, None)
                if owner is not None and callable(value) and (id(owner), name) not in self._known:
                    self._add(owner, name)
                    if isinstance(value, FunctionType) and value.__globals__ is function.__globals__:
                        self._add_callees(value)

    def _add(self, owner: Any, name: str) -> None:
        value = getattr(owner, name, None)
        # A descriptor may give a new object each time, which no later one would equal.
        if (id(owner), name) not in self._known and [getattr(owner, name, None)] == [value]:
            self._known.add((id(owner), name))
            self._owners.append(owner)
            self._names.append(name)
            self._values.append(value)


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
