"""Finding what a profiled call uses, and arranging the modules that a function calls as one tree."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from opcost.errors import OpcostError
from opcost.profiling.naming import unused_name
from opcost.runtime.call import Call, is_offloaded, state_of
from opcost.runtime.snapshot import Snapshot
from opcost.runtime.tensors import has_values
from opcost.torch_private.module_state import class_name
from opcost.trials.discovery import Participants, discover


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
            self.tree |= dict(root.named_modules(seen, unused_name(name, self.tree, "_")))

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        return iter(self.tree.items())


def find_participants(call: Call) -> Participants:
    """Find what a function uses, and give its call the tree of those modules. A module needs no run."""
    _initialise_lazy_layers(call)
    _refuse_without_values(call)
    if isinstance(call.model, nn.Module):
        return Participants(call)
    found = discover(call, Snapshot(call, is_repeated=True))
    if call.module is None and found.called:
        found.call = replace(call, called=_tree_of(found))
        _refuse_without_values(found.call)
    return found


def _initialise_lazy_layers(call: Call) -> None:
    """Run a model that has lazy layers. The call holds a copy of it, so only the inputs are restored."""
    if any(map(nn.parameter.is_lazy, state_of(call.module))):
        with Snapshot(replace(call, model=nn.Identity())).watching():
            call.forward()


def _refuse_without_values(call: Call) -> None:
    if not (all(map(has_values, (*call.inputs, *call.state))) or is_offloaded(call.module, call.inputs)):
        raise OpcostError(
            "meta and fake tensors can't be timed; use opcost.count, or real weights and inputs"
        )


def _tree_of(found: Participants) -> CalledModules:
    variables = [(variable.name, variable.value) for variable in found.variables]
    variables += found.call.kwargs.items()
    variables += [("", value) for value in found.call.args]
    roots = _roots(found.called, variables)
    owned = {parameter for root in roots.values() for parameter in root.parameters()}
    groups = (group for optimizer in found.optimizers for group in optimizer.param_groups)
    trained = dict.fromkeys(parameter for group in groups for parameter in group["params"])
    return CalledModules(roots, [p for p in trained if isinstance(p, nn.Parameter) and p not in owned])


def _roots(called: Sequence[nn.Module], variables: Sequence[tuple[str, object]]) -> dict[str, nn.Module]:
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
        roots[unused_name(name, roots, "_")] = module
    return roots
