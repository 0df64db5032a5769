"""The registry of cost rules, and the decorators that add to it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from opcost.costs import Cost
from opcost.errors import CountError
from opcost.torch_private.dispatch import (
    Args,
    Kwargs,
    Schema,
    all_operator_names,
    operator_name,
    overloads_of,
)
from opcost.torch_private.foreign_calls import kernel_name

RuleKey = str | type  # An operator's name, or the class of a Function or a module.
RuleFunction = Callable[..., Cost | None]
Rules = Mapping[Any, RuleFunction]  # A key is anything that `rule` takes.
_RuleT = TypeVar("_RuleT", bound=RuleFunction)


class _Parameters(NamedTuple):
    """The parameters of a rule's function."""

    positional: list[str]
    takes_all_positional: bool  # Whether it has `*args`.
    keywords: list[str]
    takes_all_keywords: bool  # Whether it has `**kwargs`.


@dataclass(frozen=True)
class CostRule:
    """A function from an operator's arguments and result to its cost, with its formula in words.

    The function's positional parameters get the operator's first arguments, and its keyword-only parameters
    get those of the same name, so it can leave out any that it doesn't need. ``out`` gets the result. A
    built-in rule that serves many schemas can take ``arguments``, a dict of them all by name.
    """

    function: RuleFunction
    formula: str
    is_builtin: bool = True
    by_shape: bool = True  # Whether the cost depends only on shapes, dtypes and scalars, so can be cached.

    def __call__(self, schema: Schema, args: Args, kwargs: Kwargs, out: Any) -> Cost | None:
        named = schema.bind(args, kwargs)
        values = [named[p.name] for p in schema.parameters if not p.keyword_only] if named else list(args)
        positional, takes_all_positional, keywords, takes_all_keywords = self._signature
        if not takes_all_positional:
            values = values[: len(positional)]
        available = {**named, "out": out}
        if self.is_builtin:
            available["arguments"] = named
        wanted = [*positional[len(values) :], *keywords]
        if takes_all_keywords:
            wanted += ["out", *(p.name for p in schema.parameters if p.keyword_only)]
        return self.function(*values, **{name: available[name] for name in wanted if name in available})

    def apply_to_call(self, args: Args, kwargs: Kwargs, out: Any) -> Cost | None:
        """Apply the rule to a call that has no schema, such as a module's."""
        positional, takes_all_positional, keywords, takes_all_keywords = self._signature
        values = args if takes_all_positional else args[: len(positional)]
        named = {**kwargs, "out": out}
        wanted = [*positional[len(values) :], *keywords]
        return self.function(*values, **{k: v for k, v in named.items() if takes_all_keywords or k in wanted})

    @cached_property
    def _signature(self) -> _Parameters:
        parameters = inspect.signature(self.function).parameters.values()
        kinds = {parameter.kind for parameter in parameters}
        positional = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL and p.name != "out"]
        keywords = [p.name for p in parameters if p.kind == p.KEYWORD_ONLY or p.name == "out"]
        return _Parameters(
            positional,
            inspect.Parameter.VAR_POSITIONAL in kinds,
            keywords,
            inspect.Parameter.VAR_KEYWORD in kinds,
        )


BUILTIN: dict[str, CostRule] = {}
REGISTERED: dict[RuleKey, CostRule] = {}


def formula(names: str, words: str, *, by_shape: bool = True) -> Callable[[_RuleT], _RuleT]:
    """Make a function the built-in rule of the operators in ``names``, which needn't exist yet.

    Names are separated by spaces, and one with no namespace is ATen's. The rule also prices each one's
    in-place, ``out=`` and ``_foreach_`` forms.
    """

    def register(function: _RuleT) -> _RuleT:
        for name in map(qualified, names.split()):
            assert name not in BUILTIN, f"{name} has two rules"
            BUILTIN[name] = CostRule(function, words, by_shape=by_shape)
        return function

    return register


def rule(op: Any) -> Callable[[_RuleT], _RuleT]:
    """Return a decorator that registers a function as the cost rule of ``op``, for every later count.

    Use it to price an operator that opcost doesn't know, or to replace a built-in rule. The function takes
    the operator's arguments, and its result as ``out``, and returns a `Cost`::

        @opcost.rule(torch.ops.mylib.my_op)
        def _(x, weight, *, out):
            return opcost.Cost(macs=out.numel() * x.shape[-1])

    A rule for an ATen operator also covers its in-place, ``out=`` and ``_foreach_`` forms. Use the name that
    ``by_op()`` shows, since a rule for a part of a fused operator has no effect. A rule covers the forward
    call only. A Function's backward pass takes a rule of its own, on the incoming gradients, under the name
    ``"prim.PythonOp.NameBackward"``. A Triton kernel's rule may also take ``grid``.

    `profile` times only operators, so it ignores the rules for Functions, modules and Triton kernels.

    Args:
        op: An operator such as ``torch.ops.mylib.my_op``, one of its overloads, or its name. It can also be a
            ``torch.autograd.Function``, whose rule takes the arguments of ``apply``; a module class, whose
            rule takes the module and then its arguments; or a Triton kernel. Such a rule replaces the count
            of all the operators inside the forward call.

    Returns:
        A decorator, which registers its function and returns it unchanged.

    Raises:
        CountError: ``op`` is none of those things or misnames an ATen operator, or the rule isn't callable.
    """
    name = _name_of(op)

    def register(function: _RuleT) -> _RuleT:
        REGISTERED[name] = _users_rule(name, function)
        return function

    return register


def users_rules(extra: Rules | None) -> dict[RuleKey, CostRule]:
    """Merge the rules registered with `rule` and the ``extra`` ones of one count, which take precedence."""
    if not (extra is None or isinstance(extra, Mapping)):
        raise CountError(f"rules must be a mapping from operator to function, not {type(extra).__name__}")
    given = {_name_of(op): function for op, function in (extra or {}).items()}
    kept = {name: found for name, found in REGISTERED.items() if str(name).rpartition(".")[0] not in given}
    return kept | {name: _users_rule(name, function) for name, function in given.items()}


def forms_of(name: str, overload: str = "default") -> Iterator[str]:
    """Yield the names under which to look up an operator's rule, the most specific first."""
    yield f"{name}.{overload}"
    yield name
    if name.startswith("aten."):
        if name.startswith("aten.__i"):  # __ilshift__
            yield name.replace("__i", "__", 1)
        yield name.removesuffix("_")
        yield name.removesuffix("_").replace("._foreach_", ".")


def qualified(name: str) -> str:
    """Normalise an operator's name to "namespace.op". A name with no namespace is ATen's."""
    name = name.removeprefix("torch.ops.").replace("::", ".")
    return name if "." in name else f"aten.{name}"


def function_name(kind: type) -> str:
    """Return an autograd Function's name in a report, which is also TorchScript's and fvcore's for it."""
    return f"prim.PythonOp.{kind.__name__}"


def triton_name(kernel: object) -> str | None:
    """Return a Triton kernel's name in a report, or None for any other object."""
    return None if (name := kernel_name(kernel)) is None else f"triton.{name}"


def _name_of(op: object) -> RuleKey:
    """Return the registry's key for the target of a user's rule, or raise CountError if it is invalid."""
    if isinstance(op, type) and issubclass(op, torch.autograd.Function | nn.Module):
        return op
    name = qualified(op) if isinstance(op, str) else operator_name(op) or triton_name(op)
    if name is None:
        raise CountError(
            f"a rule is for an operator, such as torch.ops.aten.sigmoid or 'mylib::my_op', "
            f"or for an autograd Function, a module class or a Triton kernel; not for {op!r}"
        )
    if name.startswith("aten.") and name not in BUILTIN and not overloads_of(name):
        close = get_close_matches(name, all_operator_names(), n=1)
        hint = f"; did you mean {close[0]}?" if close else ""
        raise CountError(f"torch has no operator {name}{hint}")
    return name


def _users_rule(name: RuleKey, function: RuleFunction) -> CostRule:
    if not callable(function):
        raise CountError(f"the rule for {name} must be a function that returns a Cost, not {function!r}")
    return CostRule(function, inspect.getdoc(function) or "Your own rule.", is_builtin=False, by_shape=False)
