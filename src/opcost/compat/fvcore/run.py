"""Running one count of a model, with fvcore's operator names and the user's handles."""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from numbers import Number
from typing import Any

from torch import Tensor, nn

from opcost.compat.common import module_hooks
from opcost.compat.fvcore.jit_handles import Handle
from opcost.compat.fvcore.values import traced_values
from opcost.costs import Cost
from opcost.counting import count
from opcost.counting.pricing import Pricer
from opcost.counting.registry import RuleFunction, qualified
from opcost.reports.interface import Report
from opcost.torch_private.dispatch import overloads_of

_NOT_OPERATORS = ("prim::PythonOp.", "triton::")  # These prefix the name of a Function or a Triton kernel.
_WHOLE = ("linear", "matmul", "einsum")  # fvcore has a key for each of these, where we would see their parts.


class AnalysisRun:
    """One count of a model: each module's own counts and unsupported operators, and the modules called."""

    def __init__(
        self, model: nn.Module, inputs: Any, handles: Mapping[str, Handle | None], builtin: bool
    ) -> None:
        self.counts: dict[str, Counter[str]] = defaultdict(Counter)
        self.unsupported: dict[str, Counter[str]] = defaultdict(Counter)
        self.called = {""}  # A scripted model takes no hook, so the root counts as called from the start.
        self._stack = [""]
        self._handles = handles
        self._amounts: dict[str, Mapping[str, Any]] = {}  # Each distinct result of a handle, by its text.
        report = self._count(model, inputs)
        # A report doesn't say in which module they ran, so count again with a handle for each.
        if report.uncounted:
            self.counts.clear()
            missing = [name.replace(".", "::", 1) for name in report.uncounted]
            self._handles = {**handles, **{name: self._noting_unsupported(name) for name in missing}}
            report = self._count(model, inputs)
            # What is left ran inside TorchScript, where no handle reaches.
            self.unsupported[""].update({op.replace(".", "::", 1): n for op, n in report.uncounted.items()})
        for entry in report.entries:
            own = self.counts[entry.module]
            if builtin and entry.cost.macs:
                key = entry.op.partition(".")[2]
                own["conv" if key == "convolution" else key] += entry.cost.macs
            for text, calls in entry.cost.special.items():
                own.update({key: calls * amount for key, amount in self._amounts.get(text, {}).items()})

    def _count(self, model: nn.Module, inputs: Any) -> Report:
        """Count the model, with a cost rule in place of each handle."""
        with ExitStack() as stack:
            stack.enter_context(module_hooks(model, self._enter, self._leave))
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "no cost rule")
            rules = {f"aten.{name}": _as_its_parts(f"aten.{name}") for name in _WHOLE}
            for name in self._handles:
                if name.startswith(_NOT_OPERATORS):
                    rules[name] = self._rule(name)
                elif overloads_of(op := qualified(name).replace("._convolution", ".convolution")):
                    rules[op] = self._rule(name)
                    if overloads_of(f"{op}_"):  # To fvcore, the in-place form is another operator.
                        rules.setdefault(f"{op}_", _as_its_parts(f"{op}_"))
            return count(model, inputs if isinstance(inputs, tuple) else (inputs,), rules=rules)

    def _enter(self, name: str, _: nn.Module) -> None:
        self._stack.append(name)
        self.called.add(name)

    def _leave(self, *_: object) -> None:
        self._stack.pop()

    def _noting_unsupported(self, name: str) -> Handle:
        """Return a handle that counts nothing, and records ``name`` as unsupported in the running module."""

        def handle(*_: object) -> dict[str, int]:
            self.unsupported[self._stack[-1]][name] += 1
            return {}

        return handle

    def _rule(self, name: str) -> RuleFunction:
        """Return a cost rule that runs the handle for ``name``.

        A rule also runs for an operator inside another, such as linear's addmm, and its cost is then
        discarded. So the handle's result is stored in the cost, as the name of a special function, and read
        back from the report.
        """
        # aten::_convolution has four more arguments than aten::convolution.
        flags = [False] * 4 if name == "aten::_convolution" else []

        def rule(*args: Any, out: Any, **kwargs: Any) -> Cost:
            inputs = [*args, *kwargs.values(), *flags]
            if name.startswith(_NOT_OPERATORS):  # A TorchScript trace would show only their tensors.
                inputs = [value for value in inputs if isinstance(value, Tensor)]
            amounts = self._apply(name, inputs, out)
            self._amounts[repr(amounts)] = amounts
            return Cost(special={repr(amounts): 1}, bytes=0)

        return rule

    def _apply(self, name: str, inputs: list[Any], out: Any) -> dict[str, Any]:
        """Call the handle for ``name``, and return its result as a dict of counts."""
        if (handle := self._handles[name]) is None:
            return {}
        outputs = out if isinstance(out, tuple) else (out,)
        result: Any = handle(traced_values(inputs), traced_values(outputs))
        return {name.partition("::")[2]: result} if isinstance(result, Number) else dict(result)


def _as_its_parts(name: str) -> RuleFunction:
    """Return a rule that gives an operator its usual cost, but under its own name and not its parts'."""
    pricer = Pricer()

    def rule(*args: Any, out: Any, **kwargs: Any) -> Cost:
        op = overloads_of(name)[0]
        cost = pricer.price(op, args, kwargs, out)
        return count(op, args, kwargs).cost if cost is None else cost  # Sparse operands need their values.

    return rule
