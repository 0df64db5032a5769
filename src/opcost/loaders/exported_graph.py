"""An interpreter for the graph in a .pt2 archive. It calls tensor operators and size arithmetic, no more."""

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

from opcost.errors import OpcostError
from opcost.loaders import limits
from opcost.source_lines import SourceLine, call_from
from opcost.torch_private.export_schema import decode_enum, registered_operator

Json = Mapping[str, Any]
Values = dict[str, Any]
Step = Callable[[Values], Any]

_ARITHMETIC = "eq ne le ge lt gt neg pos mul add sub floordiv mod pow truediv and_ or_ lshift rshift getitem"
_FILE_OPERATORS = ("from_file", "save", "_print")
_OUTSIDE_NAMESPACES = ("c10d", "_c10d_functional", "debugprims", "profiler")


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
    **{f"torch.sym_{name}": getattr(torch, f"sym_{name}") for name in "not int float ite max min".split()},  # noqa: SIM905
    "torch._sym_sqrt": math.sqrt,
    "math.trunc": math.trunc,
    "torch.ops.higher_order.wrap_with_set_grad_enabled": _with_grad,
    "torch.ops.higher_order.wrap_with_autocast": _with_autocast,
    "torch.ops.higher_order.cond": _cond,
    # These hold the device and dtype of the export, which --device and --dtype change.
    "torch.ops.aten._assert_tensor_metadata.default": lambda *_, **__: None,
}


class Part(torch.nn.Module):
    """One of the exported model's modules. Calling it puts the work under its name in a report."""

    def forward(self, steps: Sequence[Step], values: Values) -> None:
        for step in steps:
            step(values)


@dataclass(frozen=True)
class _Name:
    """A reference to a value that an earlier node made."""

    name: str


@dataclass(frozen=True)
class Compiler:
    """Turns a serialised graph into a Python callable."""

    part: Callable[[str, str], Part]  # The module of a given path and class name.
    device: torch.device

    def graph(self, graph: Json, depth: int = 0) -> Callable[..., Any]:
        """A function of the graph's inputs. ``depth`` modules are already entered when it runs."""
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
            values: Values = {}
            _bind(inputs, operands, values)
            for step in nested:
                step(values)
            return _resolve(outputs, values)

        return run

    def _nest(self, steps: list[tuple[list[tuple[str, str]], Any]], depth: int) -> list[Step]:
        nested: list[Step] = []
        for scope, run in groupby(steps, key=lambda item: item[0][depth : depth + 1]):
            if scope:
                nested.append(partial(self.part(*scope[0]), self._nest(list(run), depth + 1)))
            else:
                nested.extend(step for _, step in run)
        return nested

    def _node(self, node: Json) -> tuple[Step, set[str]]:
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

        def step(values: Values) -> None:
            result = call_from(source, function, _resolve(args, values), _resolve(kwargs, values))
            _bind(outputs[0] if len(outputs) == 1 else outputs, result, values)

        return step, set(_names([args, list(kwargs.values()), outputs]))

    def argument(self, item: Json, depth: int = 0) -> Any:
        """A constant, a reference, or a list of those."""
        ((kind, value),) = item.items()
        match kind:
            case "as_none":
                return None
            case "as_tensor":
                return _Name(value["name"])
            case "as_name":
                return _Name(value)
            case "as_tensors":
                return [_Name(tensor["name"]) for tensor in value]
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
    if modules > limits.NESTING:
        raise OpcostError(
            f"the graph's modules are nested {modules:,} deep, and the limit for a .pt2 file is "
            f"{limits.NESTING}; use file.py:factory"
        )


def _function(target: str) -> Callable[..., Any]:
    if target in _BUILTINS:
        return _BUILTINS[target]
    match target.split("."):
        case ["torch", "ops", namespace, name, overload] if name not in _FILE_OPERATORS:
            if namespace not in _OUTSIDE_NAMESPACES and (
                found := registered_operator(namespace, name, overload)
            ):
                return found
    raise OpcostError(f"the graph calls {target}, which opcost won't run from a file; use file.py:factory")


def _module_stack(node: Json) -> list[tuple[str, str]]:
    """The path and class name of each module around a node, outermost first, without the model itself."""
    frames = (frame.split(",") for frame in node["metadata"].get("nn_module_stack", "").split(";"))
    return [
        (frame[1], frame[2].rpartition(".")[2])
        for frame in frames
        if len(frame) == 3 and frame[1] and not frame[1].startswith("_empty_nn_module_stack")
    ]


def _source(node: Json) -> SourceLine:
    """The innermost line outside torch that made a node, as the export recorded it."""
    frames = re.findall(r'File "(.+)", line (\d+), in .*\n +(\S.*)', node["metadata"].get("stack_trace", ""))
    outside = [frame for frame in frames if not re.search(r"[\\/]torch[\\/]", frame[0])] or frames
    return SourceLine(outside[-1][0], int(outside[-1][1]), outside[-1][2]) if outside else SourceLine()


def _run_and_drop(step: Step, dead: set[str], values: Values) -> None:
    step(values)
    for name in dead:
        values.pop(name, None)


def _names(template: Any) -> list[str]:
    if isinstance(template, list):
        return [name for item in template for name in _names(item)]
    return [template.name] if isinstance(template, _Name) else []


def _resolve(template: Any, values: Values) -> Any:
    if isinstance(template, list):
        return [_resolve(item, values) for item in template]
    if isinstance(template, dict):
        return {key: _resolve(item, values) for key, item in template.items()}
    return values[template.name] if isinstance(template, _Name) else template


def _bind(template: Any, result: Any, values: Values) -> None:
    if isinstance(template, _Name):
        # A subgraph returns a list even of one tensor.
        values[template.name] = result[0] if isinstance(result, list) else result
    elif isinstance(template, list) and template:
        for inner, item in zip(template, result, strict=True):
            _bind(inner, item, values)
