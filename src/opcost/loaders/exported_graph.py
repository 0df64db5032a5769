"""An interpreter for the graph in a .pt2 archive, which calls only tensor operators and size arithmetic."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch

from opcost.counting.registry import BUILTIN, forms_of
from opcost.errors import OpcostError
from opcost.loaders import limits
from opcost.source_lines import SourceLine, call_from
from opcost.torch_private.dispatch import Schema, schema_of
from opcost.torch_private.export_schema import decode_enum, registered_operator

JsonObject = Mapping[str, Any]
# The graph's live values, by name.
Environment = dict[str, Any]
# A function that runs one node, or all the nodes of a submodule.
NodeRunner = Callable[[Environment], Any]

_ARITHMETIC = "eq ne le ge lt gt neg pos mul add sub floordiv mod pow truediv and_ or_ lshift rshift getitem"
_SYMBOLIC = ("sym_not", "sym_int", "sym_float", "sym_ite", "sym_max", "sym_min")
_TENSOR_LIBRARIES = ("aten", "prims", "quantized", "torchvision", "transformers", "bitsandbytes", "opcost")
_INPUT_AND_OUTPUT = ("aten.from_file", "aten._print")  # They have cost rules, but reach outside the graph.


def _with_grad(enabled: bool, body: Callable[..., Any], *operands: Any) -> Any:
    with torch.set_grad_enabled(enabled and torch.is_grad_enabled()):
        return body(*operands)


def _with_autocast(
    device: str, dtype: torch.dtype, enabled: bool, cache: bool, body: Callable[..., Any], *operands: Any
) -> Any:
    with torch.autocast(device, dtype, enabled, cache):
        return body(*operands)


def _cond(test: Any, yes: Callable[..., Any], no: Callable[..., Any], operands: Sequence[Any]) -> Any:
    return (yes if test else no)(*operands)


_BUILTINS: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _ARITHMETIC.split()},
    **{f"torch.{name}": getattr(torch, name) for name in _SYMBOLIC},
    "torch._sym_sqrt": math.sqrt,
    "math.trunc": math.trunc,
    "torch.ops.higher_order.wrap_with_set_grad_enabled": _with_grad,
    "torch.ops.higher_order.wrap_with_autocast": _with_autocast,
    "torch.ops.higher_order.cond": _cond,
    # This check would insist on the export's device and dtype, which --device and --dtype change.
    "torch.ops.aten._assert_tensor_metadata.default": lambda *_, **__: None,
}


class ExportedSubmodule(torch.nn.Module):
    """A submodule of an exported model. Calling it attributes its nodes' work to its name in a report."""

    def forward(self, steps: Sequence[NodeRunner], values: Environment) -> None:
        for step in steps:
            step(values)


@dataclass(frozen=True)
class _ValueRef:
    """A reference to a value that an earlier node made."""

    name: str


@dataclass(frozen=True)
class GraphCompiler:
    """A translator from a serialised graph to a Python callable."""

    part: Callable[[str, str], ExportedSubmodule]  # Returns the submodule with a given path and class name.
    device: torch.device

    def graph(self, graph: JsonObject, depth: int = 0) -> Callable[..., Any]:
        """Return a function that runs ``graph``. It will be called from inside ``depth`` submodules."""
        inputs = [self.argument(item) for item in graph["inputs"]]
        outputs = [self.argument(item) for item in graph["outputs"]]
        nodes = graph["nodes"]
        # Each value is dropped after its last use, as eager code would, so that peak memory is right.
        needed, steps = set(_names(outputs)), []
        for node in reversed(nodes):
            step, touched = self._node(node)
            steps.append(partial(_run_and_drop, step, touched - needed))
            needed |= touched
        nested = self._nest(list(zip(map(_module_stack, nodes), reversed(steps), strict=True)), depth)

        def run(*operands: Any) -> Any:
            values: Environment = {}
            _bind(inputs, operands, values)
            for step in nested:
                step(values)
            return _resolve(outputs, values)

        return run

    def _nest(self, steps: list[tuple[list[tuple[str, str]], NodeRunner]], depth: int) -> list[NodeRunner]:
        """Group consecutive nodes of the same submodule into one call of that submodule."""
        nested: list[NodeRunner] = []
        for scope, run in groupby(steps, key=lambda item: item[0][depth : depth + 1]):
            if scope:
                nested.append(partial(self.part(*scope[0]), self._nest(list(run), depth + 1)))
            else:
                nested.extend(step for _, step in run)
        return nested

    def _node(self, node: JsonObject) -> tuple[NodeRunner, set[str]]:
        """Return a function that runs one node, and the names of the values that the node reads or writes."""
        function = _function(node["target"])
        depth = len(_module_stack(node))
        check_depth(depth)
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        for item in node["inputs"]:
            value = self.argument(item["arg"], depth)
            # An argument left at its default is missing, so ATen's later ones have to go by name.
            positional = not item["name"] or item["name"] == "self" or node["target"] in _BUILTINS
            if positional or (item.get("kind") == 1 and not kwargs):
                args.append(value)
            else:
                kwargs[item["name"]] = value
        outputs = [self.argument(item) for item in node["outputs"]]
        source = _source(node)

        def step(values: Environment) -> None:
            result = call_from(source, function, _resolve(args, values), _resolve(kwargs, values))
            _bind(outputs[0] if len(outputs) == 1 else outputs, result, values)

        return step, set(_names([args, list(kwargs.values()), outputs]))

    def argument(self, item: JsonObject, depth: int = 0) -> Any:
        """Decode a serialised argument into a constant, a reference to a value, a subgraph or a list."""
        ((kind, value),) = item.items()
        match kind:
            case "as_none":
                return None
            case "as_tensor":
                return _ValueRef(value["name"])
            case "as_name":
                return _ValueRef(value)
            case "as_tensors":
                return [_ValueRef(tensor["name"]) for tensor in value]
            case "as_sym_int" | "as_sym_float" | "as_sym_bool" | "as_optional_tensor":
                return self.argument(value)
            case "as_sym_ints" | "as_sym_floats" | "as_sym_bools" | "as_optional_tensors":
                return [self.argument(inner) for inner in value]
            case "as_int" | "as_ints" | "as_int_lists" | "as_bool" | "as_bools" | "as_string" | "as_strings":
                return value
            case "as_float":
                return float(value)  # Infinities and NaN are stored as text.
            case "as_floats":
                return list(map(float, value))
            case "as_complex":
                return complex(value["real"], value["imag"])
            case "as_device":
                return self.device
            case "as_scalar_type" | "as_layout" | "as_memory_format":
                return decode_enum(kind, value)
            case "as_graph":
                return self.graph(value["graph"], depth)
        raise OpcostError(f"the graph holds an argument that opcost won't load ({kind}); use file.py:factory")


def check_depth(modules: int) -> None:
    """Raise if a graph's modules are nested deeper than the limit."""
    if modules > limits.NESTING:
        raise OpcostError(
            f"the graph's modules are nested {modules:,} deep, and the limit for a .pt2 file is "
            f"{limits.NESTING}; use file.py:factory"
        )


def _function(target: str) -> Callable[..., Any]:
    """Return the function that a node's target names, or raise if it isn't one that is safe to run."""
    if target in _BUILTINS:
        return _BUILTINS[target]
    match target.split("."):
        case ["torch", "ops", namespace, name, overload] if namespace in _TENSOR_LIBRARIES:
            if (found := registered_operator(namespace, name, overload)) and _is_allowed(schema_of(found)):
                return found
    raise OpcostError(f"the graph calls {target}, which opcost won't run from a file; use file.py:factory")


def _is_allowed(schema: Schema) -> bool:
    """Return whether we know that an operator only computes on tensors.

    The list is that of the built-in cost rules, with the views and compositions that ATen makes of those.
    """
    if any(name in BUILTIN for name in forms_of(schema.name, schema.overload)):
        return schema.name not in _INPUT_AND_OUTPUT
    takes_tensor = any("Tensor" in parameter.type for parameter in schema.parameters)
    return schema.name.startswith("aten.") and takes_tensor and (schema.is_view or schema.is_composite)


def _module_stack(node: JsonObject) -> list[tuple[str, str]]:
    """Return the path and class name of each submodule around a node, outermost first."""
    frames = (frame.split(",") for frame in node["metadata"].get("nn_module_stack", "").split(";"))
    return [
        (frame[1], frame[2].rpartition(".")[2])
        for frame in frames
        if len(frame) == 3 and frame[1] and not frame[1].startswith("_empty_nn_module_stack")
    ]


def _source(node: JsonObject) -> SourceLine:
    """Return the innermost line outside torch that made a node, as the export recorded it."""
    frames = re.findall(r'File "(.+)", line (\d+), in .*\n +(\S.*)', node["metadata"].get("stack_trace", ""))
    outside = [frame for frame in frames if not re.search(r"[\\/]torch[\\/]", frame[0])] or frames
    if not outside:
        return SourceLine()
    file, line, text = outside[-1]
    return SourceLine(file, int(line), text)


def _run_and_drop(step: NodeRunner, dead: set[str], values: Environment) -> None:
    step(values)
    for name in dead:
        values.pop(name, None)


def _names(template: Any) -> list[str]:
    """List the names of the values that a decoded argument refers to."""
    if isinstance(template, list):
        return [name for item in template for name in _names(item)]
    return [template.name] if isinstance(template, _ValueRef) else []


def _resolve(template: Any, values: Environment) -> Any:
    """Replace each reference in a decoded argument with its value."""
    if isinstance(template, list):
        return [_resolve(item, values) for item in template]
    if isinstance(template, dict):
        return {key: _resolve(item, values) for key, item in template.items()}
    return values[template.name] if isinstance(template, _ValueRef) else template


def _bind(template: Any, result: Any, values: Environment) -> None:
    """Store ``result`` in ``values`` under the names in a decoded output."""
    if isinstance(template, _ValueRef):
        # A subgraph returns a list even of one tensor.
        values[template.name] = result[0] if isinstance(result, list) else result
    elif isinstance(template, list) and template:
        for inner, item in zip(template, result, strict=True):
            _bind(inner, item, values)
