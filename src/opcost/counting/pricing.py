"""Finding the cost of one call of one operator."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from opcost.costs import Cost
from opcost.counting import gradients, meta
from opcost.counting.registry import BUILTIN, CostRule, Rules, forms_of, users_rules
from opcost.counting.rules.movement import NOTHING, VIEW
from opcost.errors import CountError
from opcost.runtime.tensors import distinct_bytes, is_strided, named_tensors, tensors_in
from opcost.torch_private import dispatch
from opcost.torch_private.dispatch import Args, Kwargs, Operator, Schema, schema_of


class Pricer:
    """A pricer finds an operator's cost rule and applies it.

    The rules given here come first, then those from `opcost.rule`, then the built-in ones.
    """

    def __init__(self, extra_rules: Rules | None = None) -> None:
        given = users_rules(extra_rules)
        self.has_users_rules = bool(given)
        self.users_rules = {name: rule for name, rule in given.items() if isinstance(name, str)}
        self._class_rules = {kind: rule for kind, rule in given.items() if isinstance(kind, type)}
        self._found: dict[int, CostRule | None] = {}  # By the operator's id, which `schema_of` keeps alive.

    def rule_for(self, op: Operator) -> CostRule | None:
        """Return an operator's rule, or None if it has none."""
        if id(op) not in self._found:
            schema = schema_of(op)
            names = list(forms_of(schema.name, schema.overload))
            found = (table[name] for table in (self.users_rules, BUILTIN) for name in names if name in table)
            is_view = schema.is_view and not schema.is_composite  # A reshape, say, may copy.
            self._found[id(op)] = next(found, VIEW if is_view else None) or _registered_with_torch(op)
        return self._found[id(op)]

    def rule_for_call(self, name: str, kind: type | None = None) -> CostRule | None:
        """Return the user's rule for an autograd Function or a Triton kernel, if there is one."""
        if kind in self._class_rules:
            return self._class_rules[kind]
        return self.users_rules.get(name)

    def rule_for_module(self, module: nn.Module) -> CostRule | None:
        """Return the user's rule for a module's class or its nearest base class, if there is one."""
        if not self._class_rules:
            return None
        bases = type(module).__mro__
        return next((self._class_rules[base] for base in bases if base in self._class_rules), None)

    def price_call(self, name: str, rule: CostRule, args: Args, kwargs: Kwargs, out: object) -> Cost:
        """Price a call of a Function, Triton kernel or module by a user's rule.

        If the rule gives no bytes, they are those of the arguments, the results and a module's weights.
        """
        with dispatch.unobserved(), torch.no_grad():
            cost = _checked(name, partial(rule.apply_to_call, args, kwargs, out))
            if cost.bytes is not None:
                return cost
            state = [[*x.parameters(), *x.buffers()] for x in args if isinstance(x, nn.Module)]
            read = [tensor for _, tensor in named_tensors((args, kwargs, state))]
            written = [tensor for _, tensor in named_tensors(out)]
            return replace(cost, bytes=distinct_bytes(read) + distinct_bytes(written))

    def price(self, op: Operator, args: Args, kwargs: Kwargs, out: object) -> Cost | None:
        """Return the cost of ``out = op(*args, **kwargs)`` with its bytes, or None if no rule covers it.

        A composite operator with no rule of its own, such as ``aten.conv2d``, costs what its parts cost.
        """
        rule, schema = self.rule_for(op), schema_of(op)
        if rule is VIEW:
            return NOTHING
        with dispatch.unobserved(), torch.no_grad():
            if rule is None:
                return self._price_parts(op, args, kwargs) if schema.is_composite else None
            cost = _apply(rule, schema, args, kwargs, out)
            if cost is not None and rule.is_builtin and gradients.is_running():
                cost = gradients.as_product(schema.name, args, out, cost)
            if cost is None or cost.bytes is not None:
                return cost
            return replace(cost, bytes=_traffic(schema, args, kwargs, out))

    def _price_parts(self, op: Operator, args: Args, kwargs: Kwargs) -> Cost | None:
        """Price a composite operator by running its parts on meta tensors. Return None if that fails."""
        if not all(map(is_strided, tensors_in(*args, *kwargs.values()))):
            return None
        parts = _PartsPricer(self)
        try:
            meta_args = [meta.on_meta(value) for value in args]
            meta_kwargs = {name: meta.on_meta(value) for name, value in kwargs.items()}
            parts.take_apart(op, meta_args, meta_kwargs)
        except RuntimeError:  # The operator needs real values.
            return None
        costs = [cost for cost in parts.costs if cost is not None]
        return Cost.total([NOTHING, *costs]) if len(costs) == len(parts.costs) else None


def price(op: Operator, args: Args, kwargs: Kwargs, out: Any) -> Cost | None:
    """Return the cost of one call under the built-in and registered rules, or None if they don't cover it."""
    return Pricer().price(op, args, kwargs, out)


class _PartsPricer(dispatch.Mode):
    """A dispatch mode that collects the costs of the operators that a composite operator calls."""

    def __init__(self, pricer: Pricer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._pricer = pricer
        self.costs: list[Cost | None] = []

    def take_apart(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        with self.pushed():
            return dispatch.decomposition(op, nested=False)(*args, **kwargs)

    def dispatch(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        if schema_of(op).is_composite and self._pricer.rule_for(op) is None:
            return self.take_apart(op, args, kwargs)
        out = op(*args, **kwargs)
        self.costs.append(self._pricer.price(op, args, kwargs, out))
        return out


def _apply(rule: CostRule, schema: Schema, args: Args, kwargs: Kwargs, out: Any) -> Cost | None:
    if schema.name.startswith("aten._foreach_"):
        return _apply_to_each(rule, schema, args, kwargs, out)
    if rule.is_builtin:
        return rule(schema, args, kwargs, out)
    return _checked(schema.name, partial(rule, schema, args, kwargs, out))


def _checked(name: str, users_rule: Callable[[], Cost | None]) -> Cost:
    """Call a user's rule, and raise CountError if it fails or returns no `Cost`."""
    try:
        cost = users_rule()
    except Exception as error:
        raise CountError(f"your rule for {name} failed: {type(error).__name__}: {error}") from error
    if not isinstance(cost, Cost):
        raise CountError(f"your rule for {name} must return an opcost.Cost, not {cost!r}")
    return cost


def _registered_with_torch(op: Operator) -> CostRule | None:
    """Make a rule from a formula that a library registered with torch's flop counter, at two FLOPs a MAC."""
    formula = dispatch.flop_formula(op)
    if formula is None or schema_of(op).name.startswith(("aten.", "higher_order.")):
        return None

    def cost(*args: Any, out: Any, **kwargs: Any) -> Cost:
        macs, odd = divmod(round(formula(*args, **kwargs, out_val=out)), 2)
        return Cost(macs=macs, ops=odd)

    return CostRule(
        cost, "The formula registered with torch's flop counter.", is_builtin=False, by_shape=False
    )


def _apply_to_each(rule: CostRule, schema: Schema, args: Args, kwargs: Kwargs, out: Any) -> Cost | None:
    """Price a ``_foreach_`` operator by applying the plain operator's rule to each tensor of its lists."""
    single = replace(schema, name=schema.name.replace("._foreach_", "."))
    costs = []
    for index, result in enumerate(out or kwargs.get("out") or args[0]):
        own = [value[index] if isinstance(value, list | tuple) else value for value in args]
        cost = _apply(rule, single, own, kwargs, result)
        if cost is None:
            return None
        costs.append(cost)
    return Cost.total(costs)


def _traffic(schema: Schema, args: Args, kwargs: Kwargs, out: Any) -> int:
    """Return an operator's default bytes: each distinct input element read once, each output written once."""
    read = tensors_in(*args, *kwargs.values())
    written = schema.written(args, kwargs)
    if schema.has_out:  # An `out` tensor is only written, unless it is also passed as an input.
        outs = {id(tensor) for tensor in written}
        read = tensors_in(*args) + [t for t in tensors_in(*kwargs.values()) if id(t) not in outs]
    return distinct_bytes(read) + distinct_bytes(out, written)
