"""Counting calls that aren't operators: autograd Functions, Triton kernels, and modules that have a rule."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import nn

from opcost.costs import Cost
from opcost.counting.hidden_work import HiddenWorkDetector
from opcost.counting.registry import CostRule, function_name, triton_name
from opcost.runtime.scopes import Place
from opcost.runtime.shared import SharedContext
from opcost.runtime.tensors import tensors_in
from opcost.torch_private import dispatch, scripted
from opcost.torch_private.dispatch import Args, Kwargs
from opcost.torch_private.foreign_calls import catching_foreign_calls, marked_dirty, without_context

if TYPE_CHECKING:
    from opcost.counting.recorder import CostRecorder


class NonOperatorCalls:
    """The part of a recorder that prices Functions, Triton kernels and modules, or lists them uncounted."""

    def __init__(self, recorder: CostRecorder) -> None:
        self._recorder = recorder
        self.is_hiding = False  # Whether the operators that run now are covered by a rule for their caller.
        self.function: HiddenWorkDetector | None = None  # This watches the innermost running Function.
        self._module: tuple[nn.Module, CostRule, Place] | None = None
        self._reentries = 0  # The depth to which that module has called itself.
        self._last_costs: dict[int, Cost] = {}

    def run_function(
        self, kind: type, method: str, run: Callable[[], Any], args: Args, kwargs: Kwargs
    ) -> Any:
        """Run an autograd Function's method. Price it by its rule, or list it if it hides work."""
        name = function_name(kind) if method == "forward" else f"{function_name(kind)}Backward"
        given = without_context(args)
        rule = self._recorder.pricer.rule_for_call(name, kind if method == "forward" else None)
        if self.function is not None:
            self.function.see_call(tensors_in(*given))
        if rule is not None or self.is_hiding:
            return self._run_as_one(name, rule, run, given, kwargs)
        outer = self.function
        watch = self.function = HiddenWorkDetector(tensors_in(*given, *kwargs.values()))
        try:
            out = run()
        finally:
            self.function = outer
        if watch.hid_work(out, marked_dirty(args), self._recorder.memory.is_tracked):
            place = self._recorder.scopes.locate(())
            self._recorder.record(place, name, None)
            self._recorder.memory.add(place.module, name, (), tensors_in(out))
        return out

    def run_kernel(self, kernel: Any, method: str, run: Callable[[], Any], args: Args, kwargs: Kwargs) -> Any:
        """Launch a Triton kernel. Price it by its rule, or list it as uncounted."""
        name = triton_name(kernel)
        assert name is not None
        rule = self._recorder.pricer.rule_for_call(name)
        if self.function is not None and not self.is_hiding:
            self.function.see_call(tensors_in(*args, *kwargs.values()), is_accounted_for=rule is not None)
        named = {key: value for key, value in kwargs.items() if key != "warmup"}
        return self._run_as_one(name, rule, run, args, named)

    def enter_module(self, module: nn.Module) -> None:
        """Start hiding operators if ``module`` has a rule. List a frozen one's unseen nodes as uncounted."""
        if self._module is not None:
            if module is self._module[0]:
                self._reentries += 1
        elif not self.is_hiding:
            if (rule := self._recorder.pricer.rule_for_module(module)) is not None:
                self._module = (module, rule, self._recorder.scopes.locate(()))
                self.is_hiding = True
            elif scripted.is_frozen(module):
                self._recorder.uncounted.update(scripted.undispatched_operators(module))

    def leave_module(self, module: nn.Module, args: Args, kwargs: Kwargs | None, out: Any) -> None:
        """Price the call of a module that has a rule.

        ``kwargs`` is None if the call raised, as a checkpoint's recomputation does once it has all it needs.
        """
        if self._module is None or module is not self._module[0]:
            return
        if self._reentries:
            self._reentries -= 1
            return
        _, rule, place = self._module
        self._module = None
        self.is_hiding = False
        name = f"module.{type(module).__name__}"
        if kwargs is not None:
            cost = self._recorder.pricer.price_call(name, rule, (module, *args), kwargs, out)
            self._last_costs[id(module)] = cost
            self._recorder.record(place, name, cost, tensors_in(*args, *kwargs.values(), out))
        elif place.phase == "recompute" and id(module) in self._last_costs:
            self._recorder.record(place, name, self._last_costs[id(module)], tensors_in(*args))

    def _run_as_one(
        self, name: str, rule: CostRule | None, run: Callable[[], Any], args: Args, kwargs: Kwargs
    ) -> Any:
        """Run a call with its operators hidden, and record it as one entry priced by ``rule``."""
        if self.is_hiding:
            return run()
        inputs = tensors_in(*args, *kwargs.values())
        place = self._recorder.scopes.locate(inputs)
        outer = self.function
        self.function, self.is_hiding = None, True
        try:
            out = run()
        finally:
            self.function, self.is_hiding = outer, False
        cost = None if rule is None else self._recorder.pricer.price_call(name, rule, args, kwargs, out)
        self._recorder.record(place, name, cost, inputs)
        self._recorder.memory.add(place.module, name, inputs, tensors_in(out))
        return out


def _through_recorders(
    handle: Callable[..., Any], owner: Any, method: str, call: Callable[..., Any], args: Args, kwargs: Kwargs
) -> Any:
    """Run a call through the method ``handle`` of each counter that is active in this thread."""
    run = partial(call, *args, **kwargs)
    for mode in dispatch.active_modes():
        if isinstance(non_operators := getattr(mode, "non_operators", None), NonOperatorCalls):
            run = partial(handle, non_operators, owner, method, run, args, kwargs)
    return run()


foreign_calls = SharedContext(
    lambda: catching_foreign_calls(
        partial(_through_recorders, NonOperatorCalls.run_function),
        partial(_through_recorders, NonOperatorCalls.run_kernel),
    ),
    per_thread=False,
)
