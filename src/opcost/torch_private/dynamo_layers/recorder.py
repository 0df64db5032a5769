"""Watching Dynamo trace one call of a layer, without changing that trace."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._guards import GuardsSet
from torch.fx import Node
from torch.fx.node import map_arg

from opcost.torch_private.dynamo_breaks import is_in_try
from opcost.torch_private.dynamo_graphs import SYMBOLIC_TYPES, example_of, innermost_module
from opcost.torch_private.dynamo_layers.accesses import Accesses, Written
from opcost.torch_private.dynamo_layers.outlines import Attribute, Numbered, Outliner, is_new
from opcost.torch_private.dynamo_layers.traces import LayerTrace, MethodCall, Operation, Test
from opcost.torch_private.dynamo_patches import patches_here
from opcost.torch_private.dynamo_repeats import Indescribable, described
from opcost.torch_private.dynamo_saved_guards import options_of
from opcost.torch_private.patching import patched

_FILES: Any = variables
_SIZES = (int, torch.Size, *SYMBOLIC_TYPES)
_FUNCTIONS = (_FILES.UserFunctionVariable, _FILES.UserMethodVariable)


class LayerRecorder:
    """Records one call. The outliner must have seen its arguments."""

    def __init__(self, tx: Any, layer: Any, outliner: Outliner) -> None:
        self._output, self._layer, self._outliner = tx.output, layer.value, outliner
        self._owners: dict[int, str] = {id(module): path for path, module in layer.value.named_modules()}
        self._steps: list[Operation | MethodCall] = []
        self._accesses = Accesses()
        self._methods_accesses, self._methods_guards = Accesses(), GuardsSet()
        self._last = self._last_node()
        self._is_in_method, self._is_repeatable = False, True

    def record(self, call: Callable[[], Any]) -> tuple[Any, LayerTrace | None]:
        """Make the call. Return its result, and its trace if that can be replayed."""
        output = self._output
        before = {owner: dict(values) for owner, values in output.side_effects.store_attr_mutations.items()}
        trace = None
        try:
            with self._watching(), self._accesses.watching(self._is_shared):
                result = call()
            with self._or_refusal():
                trace = self._trace(result, before)
        finally:
            output.guards.update(self._methods_guards)
        return result, trace if self._is_repeatable else None

    def _watching(self) -> Any:
        return patches_here(
            (InstructionTranslatorBase, "inline_user_function_return", self._inline),
            (SideEffects, "mutation", self._change_container),
            (_FILES.UnspecializedNNModuleVariable, "hash_impl", self._hash_module),
            (_FILES.object_protocol, "vt_identity_compare", self._compare),
            (_FILES.builtin, "vt_identity_compare", self._compare),
        )

    @contextmanager
    def _or_refusal(self) -> Iterator[None]:
        try:
            yield
        except Indescribable:
            self._is_repeatable = False

    def _trace(self, result: Any, before: Written) -> LayerTrace:
        self._take_new_nodes()
        output, paths, accesses = self._output, self._outliner.paths, self._accesses
        state = accesses.state_in(before)
        if state != accesses.state_in(output.side_effects.store_attr_mutations):
            raise Indescribable
        if not accesses.is_independent_of(self._methods_accesses):
            raise Indescribable
        tests = {}
        for guard in output.guards:
            if path := paths[guard.originating_source]:
                tests[Test(path, guard.create_fn_name(), tuple(options_of(guard).items()))] = guard.create_fn
        ordered = {path for source in output.guard_on_key_order if (path := paths[source])}
        outline = self._outliner.outline(result)
        return LayerTrace(self._steps, outline, tests, ordered, state, accesses, self._layer)

    def _last_node(self) -> Node:
        graph = self._output.graph
        node: Node = next(reversed(graph.nodes), graph._root)
        return node

    def _take_new_nodes(self) -> None:
        node = self._last
        while (node := node.next) is not self._output.graph._root:
            if node.op != "placeholder":
                self._steps.append(self._operation(node))
                self._outliner.append(node)

    def _operation(self, node: Node) -> Operation:
        example = example_of(node)
        if example is None or node.op not in ("call_function", "call_method"):  # It may switch a mode.
            raise Indescribable
        owner = self._owner(node.meta["nn_module_stack"])
        arguments = map_arg((node.args, node.kwargs), self._operand)
        shared = node if _is_about_sizes(node) else None
        return Operation(owner, node.op, node.target, arguments, described(example, []), shared)

    def _operand(self, node: Node) -> Any:
        if node in self._outliner.numbers:
            return Numbered(self._outliner.numbers[node])
        source = getattr(node.meta.get("grapharg"), "source", None)
        if source is None or (path := self._outliner.paths[source]) is None:
            return node
        return Attribute(path)

    def _owner(self, stack: dict[str, Any]) -> str:
        _, module_id = innermost_module(stack) or ("", 0)
        if module_id not in self._owners:
            raise Indescribable
        return self._owners[module_id]

    def _inline(self, inline: Any, tx: Any, function: Any, args: Any, kwargs: Any, **options: Any) -> Any:
        """Inline a call. One of an argument's method becomes a step of its own."""
        outliner, receiver = self._outliner, args[0].unwrap() if args else None
        is_method = type(receiver) is _FILES.UserDefinedObjectVariable and outliner.has_outlined(receiver)
        if self._is_in_method or not (is_method and self._is_repeatable):
            return inline(tx, function, args, kwargs, **options)
        passed = args, kwargs
        with self._or_refusal():
            if is_in_try(tx) or type(function) not in _FUNCTIONS:
                raise Indescribable
            self._take_new_nodes()
            owner, arguments = self._owner(tx.nn_module_stack), outliner.outline_call(args, kwargs)
            passed = outliner.with_new_settings(args, kwargs)
        with self._in_method():
            result = inline(tx, function, *passed, **options)
        with self._or_refusal():
            if not self._is_repeatable or outliner.outline_call(args, kwargs) != arguments:
                raise Indescribable
            self._steps.append(MethodCall(owner, function.fn, arguments, outliner.outline(result), function))
        return result

    @contextmanager
    def _in_method(self) -> Iterator[None]:
        """Keep what a method reads, writes and guards from counting as the layer's."""
        output, outliner = self._output, self._outliner
        try:
            self._is_in_method = True
            with (
                patched(output.tracing_context.guards_context, "dynamo_guards", self._methods_guards),
                self._methods_accesses.watching(),
            ):
                yield
        except Exception:  # The layer may catch it.
            self._is_repeatable = False
            raise
        finally:
            self._is_in_method = False
        self._last = self._last_node()
        # Dynamo guards a place only when it first wraps it, so the layer's own use would go unseen.
        guarded = {guard.originating_source for guard in self._methods_guards}
        if any(outliner.paths[source] for source in guarded - outliner.settings):
            self._is_repeatable = False
        for source in outliner.settings:
            output.variable_tracker_cache.pop(source, None)

    def _is_shared(self, variable: Any) -> bool:
        """Return whether the layer's own code is using a variable that other code has too."""
        return not self._is_in_method and (not is_new(variable) or self._outliner.has_outlined(variable))

    def _change_container(self, change: Any, effects: Any, variable: Any) -> Any:
        if self._is_shared(variable):
            self._is_repeatable = False
        return change(effects, variable)

    def _hash_module(self, compute: Any, module: Any, tx: Any) -> Any:
        if not self._is_in_method:  # A table may hold one layer, and no guard says which this is.
            self._is_repeatable = False
        return compute(module, tx)

    def _compare(self, compare: Any, left: Any, right: Any) -> Any:
        are_modules = all(isinstance(side, _FILES.UnspecializedNNModuleVariable) for side in (left, right))
        if are_modules and not self._is_in_method:
            self._is_repeatable = False
        return compare(left, right)


def _is_about_sizes(node: Node) -> bool:
    """Return whether a call reads a tensor's sizes, or only computes with such."""
    operands = [example_of(operand) for operand in node.all_input_nodes]
    is_arithmetic = bool(operands) and all(
        isinstance(value, _SIZES) for value in (*operands, example_of(node))
    )
    return is_arithmetic or node.target == "size"
