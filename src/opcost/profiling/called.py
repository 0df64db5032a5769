"""Finding the modules and optimizers that a function uses, such as a training step, by running it once."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from opcost.errors import OpcostError
from opcost.runtime.call import Call
from opcost.runtime.observer import compiled_code_running_eagerly
from opcost.runtime.snapshot import Snapshot
from opcost.torch_private.module_state import class_name

_State = dict[Tensor, dict[str, Any]]  # An optimizer's, by parameter.


class CalledModules(nn.Module):
    """The outermost modules that a function calls, as one tree.

    Where they are one model, and perhaps losses with no parameters, the model is the root and keeps its own
    names, as under `Counter`. Otherwise each is a branch, named for its variable or its class.
    """

    def __init__(self, roots: Mapping[str, nn.Module], loose: Sequence[nn.Parameter]) -> None:
        """``loose`` are the trained parameters that belong to no module."""
        super().__init__()
        self.parts = nn.ModuleList(roots.values())
        for index, parameter in enumerate(loose):
            self.register_parameter(f"parameter_{index}", parameter)
        models = [root for root in roots.values() if [*root.parameters(), *root.children()]]
        self.models = models or list(roots.values())
        self.training = any(model.training for model in self.models)
        top = self.models[0] if len(self.models) == 1 and not loose else self
        self.tree: dict[str, nn.Module] = {"": self} if top is self else dict(top.named_modules())
        seen = set(self.tree.values())
        for name, root in roots.items():
            numbered = (f"{name}_{number}" if number > 1 else name for number in count(1))
            prefix = next(text for text in numbered if text not in self.tree)
            self.tree |= dict(root.named_modules(seen, prefix))

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        return iter(self.tree.items())


@dataclass
class Participants:
    """A call, with the optimizers that step in it."""

    call: Call
    optimizers: list[Optimizer] = field(default_factory=list)
    first_states: list[_State] = field(default_factory=list)
    """For each optimizer, the state that it lacks now and makes in its next step."""
    skips_step: bool = False
    """Whether the call reaches an optimizer, and none steps."""

    @contextmanager
    def past_first_step(self) -> Iterator[None]:
        """Lend the optimizers that state, so that runs inside cost what a step in a long loop does."""
        pairs = list(zip(self.optimizers, self.first_states, strict=True))
        originals = [dict(optimizer.state) for optimizer in self.optimizers]
        try:
            for optimizer, state in pairs:
                optimizer.state.update(state)
            yield
        finally:
            for optimizer, original in zip(self.optimizers, originals, strict=True):
                optimizer.state.clear()
                optimizer.state.update(original)


def find_participants(call: Call) -> Participants:
    """Find the modules and optimizers that a function uses, by running it once and undoing its effects."""
    if isinstance(call.model, nn.Module):
        return Participants(call)
    thread = threading.get_ident()
    called: dict[int, weakref.ref[nn.Module]] = {}  # A module that the function makes is new in each run.
    stepped: dict[Optimizer, set[Tensor]] = {}  # The parameters that had a state before the step.

    def note_module(module: nn.Module, args: Any) -> None:
        if threading.get_ident() == thread:
            if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
                raise OpcostError(
                    f"the function calls a {class_name(module)} with no weights yet; run it once"
                )
            called[id(module)] = weakref.ref(module)

    def note_optimizer(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if threading.get_ident() == thread and optimizer not in stepped:
            stepped[optimizer] = {parameter for parameter, state in optimizer.state.items() if state}

    snapshot = Snapshot(call)
    with (
        snapshot.watching(),
        compiled_code_running_eagerly(),
        nn.modules.module.register_module_forward_pre_hook(note_module),
        register_optimizer_step_pre_hook(note_optimizer),
    ):
        call.run()
        states = [
            {p: dict(optimizer.state.pop(p)) for p in list(optimizer.state) if p not in known}
            for optimizer, known in stepped.items()
        ]
    modules = [module for reference in called.values() if (module := reference()) is not None]
    if call.module is None and modules:
        variables = [(variable.name, variable.value) for variable in snapshot.objects.variables]
        roots = _roots(modules, [*variables, *call.kwargs.items(), *(("", value) for value in call.args)])
        owned = {parameter for root in roots.values() for parameter in root.parameters()}
        trained = (p for optimizer in stepped for group in optimizer.param_groups for p in group["params"])
        loose = [p for p in dict.fromkeys(trained) if isinstance(p, nn.Parameter) and p not in owned]
        call = replace(call, called=CalledModules(roots, loose))
    return Participants(call, list(stepped), states, not stepped and snapshot.objects.holds(Optimizer))


def _roots(called: Sequence[nn.Module], variables: Sequence[tuple[str, Any]]) -> dict[str, nn.Module]:
    """The outermost modules by name. A variable's module counts if only its children are called."""
    named = {value: name for name, value in reversed(variables) if isinstance(value, nn.Module)}
    owners = [module for module in named if not set(called).isdisjoint(module.modules())]
    candidates = list(dict.fromkeys([*owners, *called]))
    inner = {part for module in candidates for part in module.modules() if part is not module}
    order = {module: index for index, module in enumerate(called)}
    outermost = [module for module in candidates if module not in inner] or candidates[:1]
    roots: dict[str, nn.Module] = {}
    for module in sorted(outermost, key=lambda root: min(order.get(m, len(order)) for m in root.modules())):
        name = named.get(module) or class_name(module)
        roots[next(n for at in count(1) if (n := f"{name}_{at}" if at > 1 else name) not in roots)] = module
    return roots
