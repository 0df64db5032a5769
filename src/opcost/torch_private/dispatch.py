"""Watching torch's dispatcher: modes, operator schemas and composite operators."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch._C import DispatchKey
from torch._library.custom_ops import CustomOpDef
from torch.utils import _python_dispatch

Args = Sequence[Any]
Kwargs = dict[str, Any]
Operator = Callable[..., Any]  # One overload of an operator, or a higher-order operator.

_C: Any = torch._C
_COMPOSITE = DispatchKey.CompositeImplicitAutograd
_NESTED_COMPOSITE = _C._parse_dispatch_key("CompositeImplicitAutogradNestedTensor")
_LAZY_VALUES = _C.DispatchKeySet(DispatchKey.Conjugate).add(DispatchKey.Negative).add(DispatchKey.ZeroTensor)


class Mode(_python_dispatch.TorchDispatchMode):
    """The base of our dispatch modes, which see each operator that this thread runs, below autograd."""

    supports_higher_order_operators = True

    def dispatch(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Run one operator and return its result. Subclasses implement this."""
        raise NotImplementedError

    @contextmanager
    def pushed(self) -> Iterator[None]:
        """Make the mode active in this thread inside the block. Modes may be left in any order."""
        # torch's own __enter__ saves and restores process-wide flags, which two threads leave stuck on.
        _python_dispatch._push_mode(self)
        try:
            yield
        finally:
            if self in active_modes():  # An interrupt may have come while torch had the mode popped.
                later = list(iter(_python_dispatch._pop_mode, self))  # Modes that outlast this one.
                for mode in reversed(later):
                    _python_dispatch._push_mode(mode)

    def run_parts(self, op: Operator, kernel: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Run the `composite_kernel` of the operator being dispatched, so that this mode sees its parts."""
        with torch.overrides.enable_reentrant_dispatch(), self.pushed():
            if not _has_kernel(op, DispatchKey.ADInplaceOrView):
                return kernel(*args, **kwargs)
            # The caller marks the results as views, as chunk's does, and a tensor can be marked only once.
            with _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(DispatchKey.ADInplaceOrView)):
                return kernel(*args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        return self.dispatch(func, args, kwargs or {})

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing compiles under our modes, and torch's guard costs time on every operator.


@dataclass(frozen=True)
class SchemaArgument:
    """One argument in an operator's schema."""

    name: str
    type: str
    default: Any
    required: bool
    keyword_only: bool
    written: bool


@dataclass(frozen=True)
class Schema:
    """An operator's name and arguments, and whether it writes to an input, is a view or is composite.

    A composite operator is one that torch implements by calling other operators, which we call its parts.
    """

    name: str  # Such as "aten.add".
    overload: str = "default"
    parameters: tuple[SchemaArgument, ...] = ()
    writes: bool = False
    is_view: bool = False
    is_composite: bool = False
    returns_list: bool = False

    @cached_property
    def writes_first(self) -> bool:
        """Whether the operator is declared to write to its first argument, as an in-place one is."""
        return self.writes and self.parameters[0].written

    @cached_property
    def has_out(self) -> bool:
        """Whether the operator writes its result to a keyword argument, such as ``out``."""
        return any(parameter.written and parameter.keyword_only for parameter in self.parameters)

    def bind(self, args: Args, kwargs: Kwargs) -> dict[str, Any]:
        """Return every argument by name, including the defaults that the dispatcher drops."""
        bound = {}
        for index, parameter in enumerate(self.parameters):
            if index < len(args):
                bound[parameter.name] = args[index]
            else:
                bound[parameter.name] = kwargs.get(parameter.name, parameter.default)
        return bound

    def written(self, args: Args, kwargs: Kwargs) -> list[Any]:
        """Return the tensors that a call is declared to write to, or whatever stands for them."""
        if not self.writes:
            return []
        bound = self.bind(args, kwargs)
        found: list[Any] = []
        for parameter in self.parameters:
            if parameter.written:
                value = bound[parameter.name]
                found += value if isinstance(value, list | tuple) else [value]
        return [value for value in found if value is not None]

    def secretly_written(self, args: Args, kwargs: Kwargs) -> list[Any]:
        """Return the running statistics that a norm updates, though its schema doesn't say so."""
        if not self._has_undeclared_statistics:
            return []
        bound = self.bind(args, kwargs)
        if not bound.get("training", bound.get("use_input_stats", "no_training" not in self.name)):
            return []
        return [bound[name] for name in ("running_mean", "running_var") if bound[name] is not None]

    def all_written(self, args: Args, kwargs: Kwargs) -> list[Any]:
        """Return the tensors that a call writes to, declared or not."""
        return self.written(args, kwargs) + self.secretly_written(args, kwargs)

    @cached_property
    def _has_undeclared_statistics(self) -> bool:
        takes_statistics = any(p.name == "running_mean" and not p.written for p in self.parameters)
        return takes_statistics and "backward" not in self.name


_schemas: dict[int, tuple[Schema, object]] = {}  # Keyed by id, since hashing an operator runs Python code.


def schema_of(op: object) -> Schema:
    """Return an operator's `Schema`, which is read once and cached."""
    try:
        return _schemas[id(op)][0]
    except KeyError:
        return _schemas.setdefault(id(op), (_read_schema(op), op))[0]


def _read_schema(op: Any) -> Schema:
    """Copy what we need of an operator's schema into plain Python objects."""
    if isinstance(op, torch._ops.HigherOrderOperator):
        return Schema(f"higher_order.{op.name()}")
    parameters = tuple(
        SchemaArgument(
            name=argument.name,
            type=str(argument.type),
            default=argument.default_value,
            required=not argument.has_default_value(),
            keyword_only=argument.kwarg_only,
            written=argument.alias_info is not None and argument.alias_info.is_write,
        )
        for argument in op._schema.arguments
    )
    return Schema(
        name=op._schema.name.replace("::", "."),
        overload=op._schema.overload_name or "default",
        parameters=parameters,
        writes=any(parameter.written for parameter in parameters),
        is_view=bool(op.is_view) or torch.Tag.inplace_view in op.tags,
        is_composite=_C._dispatch_has_kernel(op.name()) and _has_kernel(op, _COMPOSITE),
        returns_list=[str(value.type) for value in op._schema.returns] == ["List[Tensor]"],
    )


def is_operator(target: object) -> bool:
    """Return whether ``target`` is one overload of a dispatcher operator."""
    return isinstance(target, torch._ops.OpOverload)


def operator_name(target: object) -> str | None:
    """Return the name of an operator given in any of torch's forms, or None if ``target`` is no operator.

    The name of an overload ends with the overload, as in "aten.add.Tensor".
    """
    if isinstance(target, CustomOpDef):
        return schema_of(target._opoverload).name
    if isinstance(target, torch._ops.HigherOrderOperator):
        return schema_of(target).name
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(target)
    return None


def flop_formula(op: Operator) -> Callable[..., Any] | None:
    """Return the formula that a library has registered for an operator with torch's flop counter, if any."""
    registry = getattr(sys.modules.get("torch.utils.flop_counter"), "flop_registry", {})
    formula: Callable[..., Any] | None = registry.get(getattr(op, "overloadpacket", op))
    return formula


def overloads_of(name: str) -> list[Operator]:
    """Return the overloads of "namespace.op" or "namespace.op.overload", or [] if there are none."""
    namespace, op, *chosen = name.split(".")
    packet = getattr(getattr(torch.ops, namespace, None), op, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return []
    overloads = [getattr(packet, overload) for overload in packet.overloads() if chosen in ([], [overload])]
    return [overload for overload in overloads if _C._dispatch_has_kernel(overload.name())]


def all_operator_names() -> set[str]:
    """Return the name of every registered operator, such as "aten.add"."""
    return {name.partition(".")[0].replace("::", ".") for name in _C._dispatch_get_all_op_names()}


def run(op: Operator, args: Args, kwargs: Kwargs, tensors: Sequence[torch.Tensor]) -> Any:
    """Run an operator from inside a dispatch mode, so that its result is the same as with no mode."""
    for tensor in tensors:
        if tensor.is_complex():
            break
    else:
        return op(*args, **kwargs)
    # A mode turns off lazy conjugation, which kernels such as pinv's rely on inside.
    included, excluded = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    with _C._ForceDispatchKeyGuard(included, excluded - _LAZY_VALUES):
        return op(*args, **kwargs)


def composite_kernel(op: Operator, tensors: Sequence[torch.Tensor]) -> Operator | None:
    """Return torch's kernel for these tensors if it only calls other operators, and otherwise None."""
    keys = [
        _C._dispatch_keys(tensor) & _C._dispatch_keyset_full_after(DispatchKey.BackendSelect)
        for tensor in tensors
    ]
    if any(_has_kernel(op, key.highestPriorityTypeId()) for key in keys):
        return None
    return decomposition(op, nested=any(tensor.is_nested for tensor in tensors))


def decomposition(op: Any, *, nested: bool) -> Operator:
    """Return a composite operator's C++ kernel. ``op.decompose`` prefers a Python one, with other parts."""
    return partial(
        op._op_dk, _NESTED_COMPOSITE if nested and _has_kernel(op, _NESTED_COMPOSITE) else _COMPOSITE
    )


def active_modes() -> list[_python_dispatch.TorchDispatchMode]:
    """Return this thread's modes, outermost first.

    A mode that is handling an operator sees only outer ones.
    """
    return _python_dispatch._get_current_dispatch_mode_stack()


def any_active_mode() -> bool:
    return bool(_C._len_torch_dispatch_stack())


def unobserved() -> AbstractContextManager[object]:
    """Return a context that hides our own tensor work from every dispatch mode."""
    return _python_dispatch._disable_current_modes() if any_active_mode() else nullcontext()


def _has_kernel(op: Any, key: DispatchKey) -> bool:
    return key != DispatchKey.Undefined and bool(_C._dispatch_has_kernel_for_dispatch_key(op.name(), key))
