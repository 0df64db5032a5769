"""The first run of a call, which finds its modules and optimizers, and whether it is a training step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from threading import get_ident
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from opcost.errors import OpcostError
from opcost.runtime.call import Call
from opcost.runtime.observer import compiled_code_running_eagerly
from opcost.runtime.snapshot import Snapshot
from opcost.runtime.state_finder import Variable
from opcost.runtime.tensors import named_tensors, on_gradient
from opcost.torch_private.autograd_graph import works_for
from opcost.torch_private.module_state import class_name
from opcost.trials.optimizers import optimizers_saved_in

OptimizerState = dict[Tensor, dict[str, Any]]


@dataclass
class Participants:
    """A call, and what one run of it showed."""

    call: Call
    called: list[nn.Module] = field(default_factory=list)
    """The modules that ran, in order, without those that the run itself made and dropped."""
    outermost: list[nn.Module] = field(default_factory=list)
    """The modules that were called from outside any other."""
    counters: set[str] = field(default_factory=set)
    """The names of the modules' integer attributes that a run changes."""
    builds_state: bool = False
    """Whether a run gives a module a new attribute, or fills one that was empty."""
    variables: list[Variable] = field(default_factory=list)
    """The globals and closure variables through which the call reaches its state."""
    optimizers: list[Optimizer] = field(default_factory=list)
    first_states: list[OptimizerState] = field(default_factory=list)
    """For each optimizer, the state that it lacks now and makes in its next step."""
    skips_step: bool = False
    """Whether the call reaches an optimizer, and none steps."""
    is_training_step: bool = False
    """Whether the call itself runs a backward pass through its modules."""

    @property
    def trains(self) -> bool:
        """Whether a run has a backward pass."""
        return self.is_training_step or bool(self.call.backward)

    def names(self) -> dict[nn.Module, str]:
        """Name the call's own module and those that it called, with all their submodules.

        The modules that a function calls are named for their classes.
        """
        names: dict[nn.Module, str] = {}
        if self.call.module is not None:
            names = {module: name for name, module in self.call.module.named_modules()}
        inner = {part for module in self.called for part in module.children()}
        seen: Counter[str] = Counter()
        for top in sorted(self.called, key=inner.__contains__):
            if top not in names:
                kind = type(top).__name__
                prefix = f"{kind}_{seen[kind]}" if seen[kind] else kind
                seen[kind] += 1
                names = {module: name for name, module in top.named_modules(prefix=prefix)} | names
        return names

    @contextmanager
    def past_first_step(self) -> Iterator[None]:
        """Lend the optimizers `first_states`, so that runs inside cost what a step in a long loop does."""
        originals = [dict(optimizer.state) for optimizer in self.optimizers]
        try:
            for optimizer, state in zip(self.optimizers, self.first_states, strict=True):
                optimizer.state.update(state)
            yield
        finally:
            for optimizer, original in zip(self.optimizers, originals, strict=True):
                optimizer.state.clear()
                optimizer.state.update(original)


def discover(
    call: Call, snapshot: Snapshot, is_wrapper: Callable[[nn.Module], bool] = lambda module: False
) -> Participants:
    """Run a call once and undo its effects. What an ``is_wrapper`` module calls counts as outermost."""
    seen = _Sightings(is_wrapper)
    with compiled_code_running_eagerly(), snapshot.watching(), call.grad_mode():
        with seen.listening(), optimizers_saved_in(snapshot):
            output = call.forward()
        is_step = seen.got_gradient and (torch.is_grad_enabled() or bool(seen.stepped))
        if call.backward and not is_step:
            call.run_backward(output)
        del output
        first_states = [
            {p: dict(optimizer.state.pop(p)) for p in list(optimizer.state) if p not in known}
            for optimizer, known in seen.stepped.items()
        ]
        counters = {
            name
            for module, before in seen.integers.items()
            for name, value in before.items()
            if vars(module).get(name) is not value
        }
        builds_state = any(_outline(module) != before for module, before in seen.outlines.items())
    return Participants(
        call,
        called=list(seen.integers),
        outermost=list(seen.outermost),
        counters=counters,
        builds_state=builds_state,
        variables=snapshot.objects.variables,
        optimizers=list(seen.stepped),
        first_states=first_states,
        skips_step=not seen.stepped and snapshot.objects.holds(Optimizer),
        is_training_step=is_step,
    )


def _outline(module: nn.Module) -> list[Any]:
    """Return the classes of a module's attributes, and of the items in its dicts, such as its buffers."""
    return [list(map(type, v.values())) if type(v) is dict else type(v) for v in vars(module).values()]


class _Sightings:
    """Hooks that note the modules and optimizers of this thread's call. They keep no module alive."""

    def __init__(self, is_wrapper: Callable[[nn.Module], bool]) -> None:
        self.integers: WeakKeyDictionary[nn.Module, dict[str, int]] = WeakKeyDictionary()
        """Each module that ran, with its integer attributes from before."""
        self.outlines: WeakKeyDictionary[nn.Module, list[Any]] = WeakKeyDictionary()
        self.outermost: WeakKeyDictionary[nn.Module, None] = WeakKeyDictionary()
        self.stepped: dict[Optimizer, set[Tensor]] = {}
        """Each optimizer that stepped, with the parameters that had a state before."""
        self.got_gradient = False
        self._is_wrapper, self._thread = is_wrapper, get_ident()
        self._stack: list[nn.Module] = []
        self._hooks = ExitStack()

    @contextmanager
    def listening(self) -> Iterator[None]:
        every_module = nn.modules.module  # Hooks on the modules themselves would turn off torch's fast paths.
        with self._hooks as hooks:
            hooks.enter_context(every_module.register_module_forward_pre_hook(self._enter))
            hooks.enter_context(every_module.register_module_forward_hook(self._leave, always_call=True))
            hooks.enter_context(register_optimizer_step_pre_hook(self._step))
            yield

    def _enter(self, module: nn.Module, args: object) -> None:
        if not works_for(self._thread):
            return
        if module not in self.integers:
            if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
                raise OpcostError(
                    f"the function calls a {class_name(module)} with no weights yet; run it once"
                )
            self.integers[module] = {name: v for name, v in vars(module).items() if type(v) is int}
            self.outlines[module] = _outline(module)
        if all(map(self._is_wrapper, self._stack)) and not self._is_wrapper(module):
            self.outermost[module] = None
        self._stack.append(module)

    def _leave(self, module: nn.Module, args: object, output: object) -> None:
        if not (works_for(self._thread) and self._stack and self._stack[-1] is module):
            return
        self._stack.pop()
        if module in self.outermost or not self._stack:
            for _, tensor in named_tensors(output):
                if tensor.requires_grad:
                    self._hooks.enter_context(on_gradient(tensor, self._note_gradient))

    def _note_gradient(self, gradient: Tensor) -> None:
        self.got_gradient = True

    def _step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if works_for(self._thread) and optimizer not in self.stepped:
            self.stepped[optimizer] = {parameter for parameter, state in optimizer.state.items() if state}
