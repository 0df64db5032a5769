"""What Dynamo did for one call of a layer, and doing that again for another layer."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from traceback import StackSummary
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch._dynamo import guards as dynamo_guards
from torch._dynamo.exc import ObservedException
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables import builder
from torch._guards import Guard, Source
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.fx.node import map_aggregate

from opcost.torch_private.dynamo_graphs import example_of
from opcost.torch_private.dynamo_layers.accesses import Accesses
from opcost.torch_private.dynamo_layers.outlines import LAYER, Attribute, Numbered, Outliner
from opcost.torch_private.dynamo_module_tests import is_constant
from opcost.torch_private.dynamo_repeats import Indescribable
from opcost.torch_private.dynamo_saved_guards import ON_CONTENTS
from opcost.torch_private.fx_nodes import add_node
from opcost.torch_private.patching import patched

_BUILDER: Any = builder
_ON_IDENTITY = ("DUPLICATE_INPUT", "RELATION")


class Diverged(Exception):
    """Raised if a replay finds, once it has changed the graph, that its layer is different after all."""


@dataclass(frozen=True)
class Operation:
    """One node of the graph."""

    owner: str
    """The path from the layer to the module that made the call."""
    op: str
    target: Any
    arguments: Any
    layout: Hashable
    shared_node: Node | None = field(compare=False)
    """The recorded node, if it only works out a size. That is the same for each layer, so they share it."""


@dataclass(frozen=True)
class MethodCall:
    """A call of a method of one of the layer's arguments."""

    owner: str
    function: Callable[..., Any]
    arguments: Hashable
    result: Hashable
    callee: Any = field(compare=False)
    """Dynamo's variable for the function."""


class Test(NamedTuple):
    """One of Dynamo's guards on the layer."""

    path: Source
    kind: str
    options: tuple[tuple[str, Any], ...]

    def pinned(self, value: Any) -> Any:
        """Describe all that the guard lets a trace know of a value. If in doubt, that is its identity."""
        names = list(vars(value)) if isinstance(value, Tensor | nn.Module) else None
        if self.kind == "TENSOR_MATCH":
            layout = value.dtype, value.device, value.shape, value.stride()
            return type(value), names, value.requires_grad, layout
        if self.kind in ON_CONTENTS and self.kind not in _ON_IDENTITY:
            return type(value), names, ON_CONTENTS[self.kind](value, **dict(self.options))
        return repr(value) if is_constant(value) else id(value)


@dataclass(frozen=True)
class LayerTrace:
    """The nodes and the guards that one call added. Traces are equal if either would replay as the other."""

    steps: list[Operation | MethodCall]
    result: Hashable
    tests: dict[Test, Callable[..., None]] = field(compare=False)
    """Each guard, with the function that builds it."""
    ordered: set[Source]
    """The dicts whose order matters."""
    state: dict[tuple[Any, str], Hashable]
    """What the frame had put in the attributes that the call used. The call left those as they were."""
    accesses: Accesses = field(compare=False)
    layer: nn.Module = field(compare=False)

    def agrees_with(self, other: LayerTrace) -> bool:
        return self == other and self.tests.keys() == other.tests.keys()

    @cached_property
    def _values_in(self) -> Callable[[nn.Module], list[Any]]:
        """The function that fetches the value that each guard tests."""
        places = ", ".join(test.path.name for test in self.tests)
        fetch = eval(f"lambda L: [{places}]", dict(dynamo_guards._get_closure_vars()))
        return lambda layer: fetch({LAYER.local_name: layer})

    @cached_property
    def _recorded(self) -> tuple[list[Any], Any]:
        values = self._values_in(self.layer)
        return values, self._pinned(values)

    def _pinned(self, values: list[Any]) -> Any:
        """Describe what the guards pin about a layer's values, and which of those are one object."""
        firsts: dict[int, int] = {}
        aliases = [
            firsts.setdefault(id(value), at) for at, value in enumerate(values) if not is_constant(value)
        ]
        return list(map(Test.pinned, self.tests, values)), aliases

    def fits(self, layer: Any, effects: SideEffects) -> bool:
        """Return whether a layer passes the guards, and the frame has done nothing to set it apart."""
        try:
            (recorded, pinned), values = self._recorded, self._values_in(layer.value)
            is_alike = self._pinned(values) == pinned
            is_alike &= self.accesses.state_in(effects.store_attr_mutations) == self.state
        except Exception:  # What a guard looks at may be missing, or may be anything at all.
            return False
        # The frame may have changed a part that Dynamo knows already, or compared it with the layer's.
        parts = (new for new, old in zip(values, recorded, strict=True) if new is not old)
        is_known = any(part in effects for part in parts if part is not layer.value)
        return is_alike and not (is_known or effects.has_pending_mutation(layer))

    def replay(self, tx: Any, layer: Any, outliner: Outliner) -> Any:
        """Add the nodes and the guards for a layer that fits, and return its result. Or raise `Diverged`."""
        values = self._values_in(layer.value)
        weights = self._install_guards(tx, values, outliner)
        stacks = {owner: _module_stack(layer, owner) for owner in {step.owner for step in self.steps}}

        def operand(value: Any) -> Any:
            if type(value) is Numbered:
                return outliner.nodes[value.number]
            return weights[value.path] if type(value) is Attribute else value

        try:
            for step in self.steps:
                if isinstance(step, MethodCall):
                    with patched(tx, "nn_module_stack", dict(stacks[step.owner])):
                        self._call_method(step, tx, outliner, [layer.value, *values])
                elif step.shared_node:
                    outliner.append(step.shared_node)
                else:
                    args, kwargs = map_aggregate(step.arguments, operand)
                    node = add_node(tx.output.graph, step.op, step.target, args, kwargs)
                    node.meta["nn_module_stack"] = stacks[step.owner]
                    node.meta["example_value"] = _BUILDER.get_fake_value(node, tx, allow_non_graph_fake=True)
                    outliner.append(node)
            result = outliner.variable(self.result)
            _expect(outliner.outline(result), self.result)
        except (Indescribable, ObservedException) as error:
            raise Diverged from error
        return result

    def _install_guards(self, tx: Any, values: list[Any], outliner: Outliner) -> dict[Source, Node]:
        """Install the guards on a layer. Return the graph's inputs for its weights, by their paths."""
        weights = {}
        for (test, build), value in zip(self.tests.items(), values, strict=True):
            source = outliner.sources[test.path]
            if test.kind == "TENSOR_MATCH":
                weights[test.path] = builder.VariableBuilder(tx, source)(value).as_proxy().node
                if has_free_symbols(example_of(weights[test.path])):  # Its sizes are allowed to vary.
                    raise Diverged
            else:
                tx.output.guards.add(
                    Guard(source, build, user_stack=StackSummary()), collect_debug_stack=False
                )
        tx.output.guard_on_key_order.update(outliner.sources[path] for path in self.ordered)
        return weights

    def _call_method(self, step: MethodCall, tx: Any, outliner: Outliner, parts: list[Any]) -> None:
        args, kwargs = outliner.arguments(step.arguments)
        _expect(outliner.outline_call(args, kwargs), step.arguments)
        with (accesses := Accesses()).watching():
            result = tx.inline_user_function_return(step.callee, *outliner.with_new_settings(args, kwargs))
        _expect(outliner.outline_call(args, kwargs), step.arguments)
        _expect(outliner.outline(result), step.result)
        written = {id(vars(variable).get("value", variable)) for variable, _ in accesses.writes}
        if not (accesses.is_independent_of(self.accesses) and written.isdisjoint(map(id, parts))):
            raise Diverged


def _expect(outline: Hashable, recorded: Hashable) -> None:
    if outline != recorded:
        raise Diverged


def _module_stack(layer: Any, path: str) -> dict[str, Any]:
    """Return the entry by which Dynamo says that one of a layer's modules is running."""
    module = layer.value.get_submodule(path)
    return {str(id(module)): (f"{layer.source.name}.{path}", type(module))}
