"""Putting graphs in a module's place, and taking them out.

The graphs are an instance attribute named ``forward``, so the module keeps its class, parameters and hooks.
As that is bound to one module, a few more attributes keep it from being passed on to copies.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from opcost.fusion import is_tracing
from opcost.torch_private.dynamo_frames import CapturedFunction, skip_tracing
from opcost.torch_private.module_state import REPLICATE, runs_compiled

if TYPE_CHECKING:
    from opcost.acceleration.graphs import ModelGraphs

_METHOD_ATTRIBUTES = frozenset(
    f"__{name}__"
    for name in ("name", "qualname", "code", "globals", "closure", "defaults", "kwdefaults", "func", "self")
)


class GraphForward:
    """Replaces a module's forward. It runs a graph where one fits the call, and otherwise the original."""

    # With no __dict__, a Snapshot of the model doesn't reach into the graphs.
    __slots__ = ("__weakref__", "_attributes", "function", "graphs", "module")

    def __init__(self, module: nn.Module, graphs: ModelGraphs, function: CapturedFunction) -> None:
        self.module, self.function = module, function
        self.graphs: ModelGraphs | None = graphs
        self._attributes = {
            "forward": self,
            "__getstate__": self.plain_state,
            "__deepcopy__": self.deep_copy,
            REPLICATE: self.replicate,
        }

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The original forward, whose signature ``inspect`` then gives."""
        return MethodType(type(self.module).forward, self.module)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pass for a bound method, since torch.export, TorchScript and others look inside a forward."""
        return MethodType

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.module, "forward")

    def __getattr__(self, name: str) -> Any:
        if name not in _METHOD_ATTRIBUTES:
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or is_tracing():  # Each fuses the plain code itself.
            return type(self.module).forward(self.module, *args, **kwargs)
        if self.graphs is None:
            return type(self.module).forward(self.module, *args, **kwargs)
        return self.graphs.call(self.function, self.module, args, kwargs)

    def install(self) -> None:
        """Put this forward on its module."""
        vars(self.module).update(self._attributes)

    def remove(self) -> None:
        """Take this forward off its module, if it is there."""
        self._strip(vars(self.module))

    def retire(self) -> None:
        """Remove this forward for good. If a library has wrapped it since, it passes calls straight on."""
        self.graphs = None
        self.remove()

    def _strip(self, attributes: dict[str, Any]) -> None:
        for name, value in self._attributes.items():
            if name in attributes and attributes[name] in (value, None):
                del attributes[name]

    def plain_state(self) -> Any:
        """The module's state for pickling. It holds no graph, so it loads without opcost, on any machine."""
        state = type(self.module).__getstate__(self.module)
        if isinstance(state, dict):
            self._strip(state := dict(state))
        return state

    def deep_copy(self, memo: dict[int, Any]) -> nn.Module:
        """Copy the module. The copy runs the same graphs on its own weights, and `undo` doesn't reach it."""
        module, attributes = self.module, vars(self.module)
        if own := getattr(type(module), "__deepcopy__", None):
            return own(module, memo)  # type: ignore[no-any-return]
        attributes["__deepcopy__"] = None
        try:
            twin = copy.deepcopy(module, memo)
        finally:
            attributes["__deepcopy__"] = self._attributes["__deepcopy__"]
        if attributes.get("forward") is self and self.graphs:
            self.graphs.note_copy(module, twin)
            type(self)(twin, self.graphs, self.function).install()
        return twin

    def replicate(self) -> nn.Module:
        """Make a DataParallel replica with no graph, which would otherwise call the first device's module."""
        replica: nn.Module = getattr(type(self.module), REPLICATE)(self.module)
        self._strip(vars(replica))
        return replica


class LayerForward(GraphForward):
    """The forward of a layer that is called between a model's graphs. Dynamo never starts a trace in it."""

    __slots__ = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return GraphForward.__call__(self, *args, **kwargs)


skip_tracing(LayerForward.__call__)


def installed_on(modules: Iterable[nn.Module]) -> list[GraphForward]:
    """The forwards of ours that these modules now have."""
    forwards: Iterable[Any] = (vars(module).get("forward") for module in modules)
    return [forward for forward in forwards if issubclass(type(forward), GraphForward)]


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether other code has replaced the forward of a module, whose children may then take graphs."""
    own = vars(module).get("forward")
    return not (own is None or issubclass(type(own), GraphForward) or _is_compiled(module))


def why_not_replaceable(module: nn.Module) -> str:
    """The reason why a module's forward isn't ours to replace, or "" if it is."""
    if _is_compiled(module):
        return "it is compiled"
    return "other code has replaced its forward" if has_foreign_forward(module) else ""


def _is_compiled(module: nn.Module) -> bool:
    return runs_compiled(module) or isinstance(module, torch.jit.ScriptModule)


def reinstall(forwards: Iterable[GraphForward]) -> None:
    """Put back the forwards of an earlier acceleration, unless that was undone meanwhile."""
    for forward in forwards:
        if forward.graphs and "forward" not in vars(forward.module):
            forward.install()
