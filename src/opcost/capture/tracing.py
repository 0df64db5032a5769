"""Turn one of Dynamo's graphs, whose nodes are calls of torch's functions, into a graph of ATen operators.

There is no backward graph. Autograd records our kernels and torch's operators as they run, so hooks, second
derivatives and the wrappers of distributed training work as in eager code.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from opcost.capture import torchao_weights
from opcost.capture.symbols import SymbolTable
from opcost.capture.templates import CallTemplate, record_template
from opcost.fusion import opaque
from opcost.fusion.registry import LIBRARY_KERNELS
from opcost.fusion.tracer import autocast_state
from opcost.graph.builder import GraphBuilder
from opcost.graph.nodes import Effects, NodeOrigin, is_tensor, spec_of
from opcost.lowering.decompositions import replacement_for
from opcost.lowering.fragment import StridedSpec, TensorRef, hashable_key, leaves, map_leaves
from opcost.lowering.operators import name_of
from opcost.torch_private import dynamo_graphs
from opcost.torch_private.dispatch import operator_name
from opcost.torch_private.dynamo_graphs import SYMBOLIC_TYPES, GlobalModeReplay, example_of
from opcost.torch_private.kernels import any_autocast

# Dynamo keeps one fake tensor for a tensor's whole life, so these leave it wrong for all the earlier calls.
_REDEFINING = ("detach_", "requires_grad_", "set_", "aten.shallow_copy_data_")


class Untraceable(Exception):
    """Raised if a whole graph must run as Dynamo captured it. The message gives the reason."""


def call_method(name: str, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a method by name, so that a `call_method` node can be treated as a function call."""
    return getattr(owner, name)(*args, **kwargs)


def _inline_library_kernel(name: str, operands: Any, options: Any) -> Any:
    """Run the torch definition of an `opcost.functional` kernel, so that it can fuse with its neighbours."""
    return LIBRARY_KERNELS[name].definition(*operands, *options)


class _AtenTracer:
    """Translates Dynamo's graph node by node. A call that can't be decomposed becomes an opaque node."""

    def __init__(self, module: GraphModule, state: GlobalModeReplay) -> None:
        self.module, self.state = module, state
        self.builder, self.symbols = GraphBuilder(), SymbolTable()
        self.values: dict[Node, Any] = {}
        """What each of Dynamo's nodes became: an ATen node, a number, or a tuple of those."""
        self.parts: dict[Node, dict[str, Node]] = {}
        """The inputs that stand for the plain tensors in each quantised weight."""
        self.templates: dict[Any, CallTemplate] = {}
        self.restrided: dict[Node, Any] = {}
        """Our fake tensor for each node whose strides in eager code aren't Dynamo's, or None if unknown."""
        self.unknown_state_change = ""
        """The name of a call that may have changed torch's global state. All later calls stay opaque."""
        self.vmap_depth = 0
        """How many `vmap` calls enclose the current node. Only the calls inside one stay opaque."""

    def trace(self) -> Graph:
        """Return the ATen graph. Symbols are bound first, as one input's sizes may use another's."""
        nodes = list(self.module.graph.nodes)
        inputs = {node: self.builder.input(None, node.name) for node in nodes if node.op == "placeholder"}
        for node, aten_node in inputs.items():
            aten_node.meta |= {
                "symbols": self.symbols.bind(example_of(node)),
                "weight": dynamo_graphs.is_weight(node),
                "requires_grad": dynamo_graphs.starts_with_gradient(node),
            }
        for node, aten_node in inputs.items():
            example = example_of(node)
            aten_node.meta["val"] = self.symbols.spec(example, is_input=True)
            aten_node.meta["unguarded"] = dynamo_graphs.is_python_number(node)
            number = self.symbols.number(example) if isinstance(example, SYMBOLIC_TYPES) else None
            self.values[node] = aten_node if number is None else number
        for index, node in enumerate(inputs):
            for name, part in torchao_weights.parts_of(example_of(node)).items():
                self._add_part(inputs[node], index, name, part)
        for node in nodes:
            if node.op == "output":
                return self.builder.output(self._aten_values(node.args[0]))
            if node.op != "placeholder":
                self.values[node] = self._translate(node)
        raise Untraceable("it has no output")

    def _add_part(self, weight: Node, index: int, name: str, part: Tensor) -> None:
        """Add an input for one of the plain tensors that a quantised weight is made of."""
        node = self.builder.input(None, f"{weight.name}_{name}", requires_grad=False)
        node.meta |= {
            "symbols": self.symbols.bind(part),
            "weight": weight.meta["weight"],
            "part": (index, name),
        }
        node.meta["val"] = self.symbols.spec(part, is_input=True)
        self.parts.setdefault(weight, {})[name] = node

    def _quantised_linear(self, node: Node, args: Any) -> Node | None:
        """Add a linear layer whose weight torchao has quantised, or return None if this call isn't one."""
        if node.target is not torch.nn.functional.linear or node.kwargs or args[1] not in self.parts:
            return None
        x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
        examples = dict(zip(args, map_arg(node.args, example_of), strict=True))
        origin, example = self._origin(node), examples[weight]
        plain, parts = [x] if bias is None else [x, bias], torchao_weights.parts_of(example)
        operands = [*plain, *self.parts[weight].values()]
        if origin.needs_grad or origin.autocast or not all(map(is_tensor, operands)):
            return None
        fakes: dict[Node, Any] = {value: self.restrided.get(value, examples[value]) for value in plain}
        arguments = example, fakes[x], bias and fakes[bias], parts
        tensors = [*map(fakes.__getitem__, plain), *parts.values()]
        template = record_template(torchao_weights.linear, arguments, {}, tensors, self.symbols)
        if template.calls is None:
            return None
        nodes: dict[TensorRef, Node] = dict(zip(template.operands, operands, strict=True))
        self.builder.replay(template.calls, nodes, origin)
        return nodes[template.result]

    def _aten_values(self, argument: Any) -> Any:
        """Replace each of Dynamo's nodes in an argument with what it became."""
        return map_arg(argument, self.values.__getitem__)

    def _translate(self, node: Node) -> Any:
        """Return what one of Dynamo's nodes becomes, and add any nodes that it needs to the ATen graph."""
        example, (args, kwargs) = example_of(node), self._aten_values((node.args, node.kwargs))
        target: Any = node.target
        if node.op == "get_attr":
            attribute = operator.attrgetter(target)(self.module)
            if not isinstance(attribute, Tensor):
                return self.builder.constant(attribute)
            return self._opaque(
                node, operator.attrgetter(target), (self.module,), {}, "is a module's attribute"
            )
        indexes_sequence = target is operator.getitem and isinstance(args[0], tuple | list)
        if indexes_sequence and (
            isinstance(args[1], slice) or all(type(index) is int for index in leaves(args[1]))
        ):
            return args[0][args[1]]
        if target == "item" and args[0].op == "placeholder" and isinstance(example, torch.SymFloat):
            # Dynamo passes a Python float as a tensor input, and reads it with `item`.
            args[0].meta["symbols"] |= self.symbols.bind(example, ".item()")
        if (number := self._number(example)) is not None or dynamo_graphs.only_logs(target):
            return number
        if node.op == "call_method":
            target, args = call_method, (target, *args)
        elif node.op == "call_module":
            target = self.module.get_submodule(target)
        if _name_of(node) in _REDEFINING:
            raise Untraceable(f"it calls {_name_of(node)}")
        if self.unknown_state_change:
            return self._opaque(node, target, args, kwargs, f"follows {self.unknown_state_change}")
        if self.state.follow(node):
            return self._opaque(node, target, args, kwargs, "switches gradients or autocast", Effects.STATE)
        if self.parts and not self.vmap_depth and (result := self._quantised_linear(node, args)):
            return result
        return self._decompose(node, target, args, kwargs)

    def _number(self, example: Any) -> Any:
        """Return a node's value if it is a number or a shape that input sizes determine, or else None."""
        if isinstance(example, torch.Size):
            sizes = tuple(map(self.symbols.number, example))
            return None if None in sizes else sizes
        return self.symbols.number(example) if isinstance(example, (*SYMBOLIC_TYPES, int, float)) else None

    def _decompose(self, node: Node, target: Any, args: Any, kwargs: Any) -> Any:
        """Add a call to the graph as its ATen operators, or as one opaque node if that isn't possible."""
        example = example_of(node)
        operands = list(dict.fromkeys(_nodes_in((args, kwargs))))
        is_known = node.op == "call_method" or target is opaque.call or dynamo_graphs.is_torchs(target)
        if is_known and (isinstance(example, SYMBOLIC_TYPES) or dynamo_graphs.is_assertion(node.target)):
            return self._opaque(node, target, args, kwargs, "needs a tensor's values", Effects.READS)
        gives_tensors = any(isinstance(leaf, Tensor) for leaf in leaves(example))
        depth_change = dynamo_graphs.vmap_depth_change(target)
        if not (gives_tensors or operands) and depth_change is None:
            self.unknown_state_change = _name_of(node)
        if self.vmap_depth or depth_change is not None:
            self.vmap_depth += depth_change or 0
            return self._opaque(node, target, args, kwargs, "is part of a vmap")
        works_in_place = bool(operands) and _works_in_place(node)
        runnable = (gives_tensors or works_in_place) and is_known
        if not runnable or dynamo_graphs.is_control_flow(target):
            return self._opaque(node, target, args, kwargs, "")
        if not all(map(is_tensor, operands)):
            reason = "has tensors that aren't plain, or whose sizes depend on values"
            return self._opaque(node, target, args, kwargs, reason)
        fakes = self._fakes(node, operands)
        template = self._template(node, target, (args, kwargs), fakes)
        if template.calls is None or (works_in_place and not template.calls):
            if works_in_place or not template.is_pure:
                return self._opaque(node, target, args, kwargs, "")
            whole = self._opaque(node, target, args, kwargs, "", Effects.NONE)
            if template.is_guessed and any(spec_of(operand).has_ambiguous_order for operand in operands):
                whole.meta["val"] = self.restrided[whole] = None
            elif isinstance(template.fakes, Tensor):
                whole.meta["val"] = self.symbols.spec(template.fakes)
                self._note_strides(whole, template.fakes, example)
            return whole
        nodes: dict[TensorRef, Any] = dict(zip(template.operands, operands, strict=True))
        if "dropout" in _name_of(node) and [name_of(e.op) for e in template.calls] == ["clone"]:
            return operands[0]  # In eval mode, eager dropout returns its input rather than a copy.
        self.builder.replay(template.calls, nodes, self._origin(node))
        result = map_leaves(template.result, lambda ref: None if ref is None else nodes[ref])
        for value, ours, dynamos in zip(*map(leaves, (result, template.fakes, example)), strict=False):
            if value is not None and value not in operands:
                self._note_strides(value, ours, dynamos)
        return result

    def _note_strides(self, value: Node, ours: Tensor, dynamos: Tensor) -> None:
        """Have later calls traced on our fake tensor for a value, if Dynamo's has other strides."""
        self.restrided.pop(value, None)
        if not is_tensor(value):
            return
        own, theirs = StridedSpec.of(ours), StridedSpec.of(dynamos)
        if not own.same_layout(theirs) or (own.has_ambiguous_order and own.strides != theirs.strides):
            self.restrided[value] = torch.ops.aten.alias.default(ours)  # Each value needs a fake of its own.

    def _fakes(self, node: Node, operands: list[Node]) -> dict[Node, Any]:
        """Map each ATen operand of a call to the fake tensor that Dynamo holds for it."""
        fakes = {}
        for dynamo_node in node.all_input_nodes:
            for aten_node, fake in zip(
                leaves(self.values[dynamo_node]), leaves(example_of(dynamo_node)), strict=False
            ):
                if isinstance(aten_node, Node) and aten_node not in fakes:
                    fakes[aten_node] = self.restrided.get(aten_node, fake)
                    if not _has_same_rank_and_dtype(spec_of(aten_node), fake):
                        raise Untraceable(f"a tensor changes its shape in place, before {_name_of(node)}")
        return {operand: fakes[operand] for operand in operands}

    def _template(self, node: Node, target: Any, arguments: Any, fakes: dict[Node, Any]) -> CallTemplate:
        """Return the call's template, recording it unless a call with the same key has been seen.

        The key is the function, its constant arguments, its operands' specs, the gradient mode and the
        autocast state.
        """
        numbers = {operand: at for at, operand in enumerate(fakes)}
        key = (
            target,
            hashable_key(arguments, lambda v: (Node, numbers[v]) if isinstance(v, Node) else _hashable(v)),
            *((spec_of(operand), fake.requires_grad) for operand, fake in fakes.items()),
            torch.is_grad_enabled(),
            autocast_state(),
        )
        if key not in self.templates:

            def fake(dynamo_node: Node) -> Any:
                aten_node = self.values[dynamo_node]
                if _nodes_in(aten_node):
                    return map_arg(aten_node, fakes.__getitem__)
                return example_of(dynamo_node)

            args: Any
            args, kwargs = map_arg((node.args, node.kwargs), fake)
            args = (node.target, *args) if node.op == "call_method" else args
            function: Callable[..., Any] = (
                _inline_library_kernel if target is opaque.call else replacement_for(target)
            )
            torch.clear_autocast_cache()  # A cast that autocast had cached wouldn't be recorded.
            self.templates[key] = record_template(function, args, kwargs, list(fakes.values()), self.symbols)
        return self.templates[key]

    def _origin(self, node: Node) -> NodeOrigin:
        """Describe where a call comes from: its name, its module, and its gradient and autocast state."""
        trains = torch.is_grad_enabled() and _requires_grad(list(map(example_of, node.all_input_nodes)))
        name = node.args[0] if node.target is opaque.call else _name_of(node)
        return NodeOrigin(str(name), *dynamo_graphs.module_of(node), node.name, trains, any_autocast())

    def _opaque(
        self, node: Node, target: Any, args: Any, kwargs: Any, reason: str, effects: Effects = Effects.UNKNOWN
    ) -> Node:
        """Add a node that makes the original call, with no kernel. `explain` shows the `reason`."""
        example = example_of(node)
        aten_node = self.builder.opaque(target, args, kwargs, None, self._origin(node), effects)
        aten_node.meta |= {"reason": reason, "requires_grad": _requires_grad(example)}
        if any(operand in self.restrided for operand in aten_node.all_input_nodes):
            self.restrided[aten_node] = None
        elif not self.unknown_state_change:
            aten_node.meta["val"] = self.symbols.spec(example)
        return aten_node


def _requires_grad(examples: Any) -> bool:
    return any(isinstance(example, Tensor) and example.requires_grad for example in leaves(examples))


def _nodes_in(arguments: Any) -> list[Node]:
    found: list[Node] = []
    map_arg(arguments, found.append)
    return found


def _name_of(node: Node) -> str:
    if dynamo_graphs.reads_data(node.target):
        return "data"
    return operator_name(node.target) or str(getattr(node.target, "__name__", node.target))


def _works_in_place(node: Node) -> bool:
    """Whether a call writes to its first argument, judging by its name, as `add_` and `x[i] = y` do."""
    return node.target is operator.setitem or _name_of(node).endswith("_")


def _hashable(value: Any) -> Any:
    return value if getattr(value, "__hash__", None) else id(value)


def _has_same_rank_and_dtype(spec: StridedSpec, fake: Any) -> bool:
    """Whether a fake tensor still matches the spec that was recorded for it.

    Dynamo keeps one fake tensor for a tensor's whole life, so after an in-place reshape it shows only the
    last shape.
    """
    return dynamo_graphs.is_plain_fake(fake) and len(spec.shape) == fake.dim() and spec.dtype == fake.dtype


def trace(module: GraphModule) -> Graph:
    """Return the ATen graph for one of Dynamo's graphs.

    `Untraceable` or `MetadataChanged` is raised if the graph has to run as Dynamo captured it.
    """
    examples = [leaf for node in module.graph.nodes for leaf in leaves(example_of(node))]
    while True:
        with GlobalModeReplay() as state, dynamo_graphs.fake_tracing(examples):
            try:
                graph = (tracer := _AtenTracer(module, state)).trace()
            finally:
                torch.clear_autocast_cache()
        # Decomposing a call can prove two sizes equal. torch then replaces a symbol, and we trace again.
        if tracer.symbols.are_current():
            return graph
