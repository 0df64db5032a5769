"""Python source for a chain: as it ran, and as a user would replace it. What is shown is what was timed."""

from __future__ import annotations

import keyword
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

import opcost
from opcost.profiling.chains import Chain
from opcost.profiling.records import OperatorCall, TensorInfo
from opcost.torch_private.dispatch import schema_of

_STATISTICS = "{self}, dim={dim}, correction={correction}, keepdim={keepdim}"
# The call in opcost.functional that does an ATen operator's job, over the names in that operator's schema.
_KERNELS = {
    **{name: name + "({self})" for name in ("sigmoid", "silu", "tanh", "mish")},
    **{name: f"{name}({_STATISTICS})" for name in ("var", "std", "var_mean", "std_mean")},
    "gelu": "gelu({self}, approximate={approximate})",
    "softplus": "softplus({self}, {beta}, {threshold})",
    "log_sigmoid_forward": "logsigmoid({self})",
    "native_layer_norm": "layer_norm({input}, {normalized_shape}, {weight}, {bias}, {eps})",
    "_fused_rms_norm": "rms_norm({input}, {normalized_shape}, {weight}, {eps})",
    "native_group_norm": "group_norm({input}, {group}, {weight}, {bias}, {eps})",
    "_softmax": "softmax({self}, dim={dim})",
    "_log_softmax": "log_softmax({self}, dim={dim})",
}
_INFIX = {"add": ("+", 1), "sub": ("-", 1), "mul": ("*", 2), "div": ("/", 2)}
_IN_FUNCTIONAL = ("gelu", "silu", "mish", "softplus", "hardswish", "hardsigmoid", "hardtanh", "leaky_relu")
_ATOM = 3  # The precedence of a name or a call.
_RESULT_NAMES = {"var_mean": ("var", "mean"), "std_mean": ("std", "mean")}
_LINE = 60


@dataclass(frozen=True)
class Snippet:
    """The source of a function named ``chain``, over a chain's inputs."""

    text: str

    def compiled(self) -> Any:
        """The function. Its text holds only operators' names and the literals of numbers and options."""
        namespace: dict[str, Any] = {"torch": torch, "opcost": opcost}
        exec(compile(self.text, "<opcost snippet>", "exec"), namespace)
        return namespace["chain"]


def kernel_call(step: OperatorCall) -> str | None:
    """The ``opcost.functional`` call that replaces one step, if there is one."""
    schema = schema_of(step.op)
    template = _KERNELS.get(_base_name(step)) if step.name.startswith("aten.") else None
    bound = schema.bind(step.args, step.kwargs)
    plain = all(value.stride is not None and value.dtype.is_floating_point for value in step.inputs)
    if template is None or not plain or "out" in step.kwargs or bound.get("half_to_float"):
        return None
    if "correction" in bound and bound["correction"] is None:
        bound["correction"] = 1
    names = _input_names(Chain((step,)))
    return "opcost.functional." + template.format_map(
        {key: _literal(value, names) for key, value in bound.items()}
    )


def kernel_snippet(step: OperatorCall, call: str) -> Snippet:
    """A `kernel_call` as a function."""
    return Snippet(f"def chain({', '.join(_input_names(Chain((step,))).values())}):\n    return {call}")


def original_snippet(chain: Chain, in_place: bool, outputs: list[TensorInfo] | None = None) -> Snippet:
    """The very ATen calls that ran. Without ``in_place``, writes go to new tensors."""
    names = _input_names(chain)
    lines = [f"def chain({', '.join(names.values())}):"]
    for index, step in enumerate(chain.needed):
        name = step.name if in_place else step.name.removesuffix("_")
        call = f"torch.ops.{name}.{schema_of(step.op).overload}({_arguments(step, names)})"
        names.update({value: f"t{index}_{number}" for number, value in enumerate(step.outputs)})
        lines.append(f"    {_targets(step, names)} = {call}" if step.outputs else f"    {call}")
    returned = outputs or chain.outputs
    return Snippet("\n".join([*lines, f"    return [{', '.join(names[value] for value in returned)}]"]))


def fused_snippet(chain: Chain) -> Snippet:
    """The chain in everyday torch under ``@opcost.fuse``, with results that are used once inlined."""
    names = _input_names(chain)
    lines = ["@opcost.fuse", f"def chain({', '.join(names.values())}):"]
    uses = Counter([*(value for step in chain.needed for value in step.inputs), *chain.outputs])
    precedence: dict[TensorInfo, int] = {}
    for step in chain.needed:
        text, binding = _expression(step, names, precedence)
        if (
            not step.returns_many
            and uses[step.outputs[0]] == 1
            and (len(text) <= _LINE or step is chain.needed[-1])
        ):
            names[step.outputs[0]], precedence[step.outputs[0]] = text, binding
            continue
        for value, wanted in zip(
            step.outputs, _RESULT_NAMES.get(_base_name(step), "y" * len(step.outputs)), strict=True
        ):
            names[value] = _unused(wanted, names) if uses[value] else "_"
        lines.append(f"    {_targets(step, names)} = {text}")
    return Snippet("\n".join([*lines, f"    return {', '.join(names[value] for value in chain.outputs)}"]))


def _expression(
    step: OperatorCall, names: Mapping[TensorInfo, str], precedence: Mapping[TensorInfo, int]
) -> tuple[str, int]:
    name = _base_name(step)
    if name in _INFIX and len(step.args) == 2 and not step.kwargs:
        symbol, binding = _INFIX[name]
        left, right = (
            f"({_literal(operand, names)})"
            if precedence.get(operand, _ATOM) < needed
            else _literal(operand, names)
            for operand, needed in zip(step.args, (binding, binding + 1), strict=True)
        )
        return f"{left} {symbol} {right}", binding
    if name == "_to_copy" and step.kwargs.keys() == {"dtype"}:
        source = _literal(step.args[0], names)
        atom = precedence.get(step.args[0], _ATOM) == _ATOM
        return f"{source if atom else f'({source})'}.to({step.kwargs['dtype']})", _ATOM
    home = "torch.ops.aten"
    if not name.startswith("_"):
        home = "torch" if hasattr(torch, name) else "torch.nn.functional" if name in _IN_FUNCTIONAL else home
    return f"{home}.{name}({_arguments(step, names)})", _ATOM


def _base_name(step: OperatorCall) -> str:
    return step.name.removeprefix("aten.").removesuffix("_")


def _targets(step: OperatorCall, names: Mapping[TensorInfo, str]) -> str:
    return ", ".join(names[value] for value in step.outputs) + "," * (
        step.returns_many and len(step.outputs) == 1
    )


def _arguments(step: OperatorCall, names: Mapping[TensorInfo, str]) -> str:
    keywords = (f"{key}={_literal(value, names)}" for key, value in step.kwargs.items())
    return ", ".join([*(_literal(value, names) for value in step.args), *keywords])


def _literal(value: Any, names: Mapping[TensorInfo, str]) -> str:
    if isinstance(value, TensorInfo):
        return names[value]
    if isinstance(value, list):
        return f"[{', '.join(_literal(item, names) for item in value)}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    return f"torch.{value!r}" if isinstance(value, torch.device) else repr(value)


def _input_names(chain: Chain) -> dict[TensorInfo, str]:
    names: dict[TensorInfo, str] = {}
    for value in chain.inputs:
        usable = value.weight.isidentifier() and not keyword.iskeyword(value.weight)
        names[value] = _unused(value.weight if usable else "x", names)
    return names


def _unused(wanted: str, names: Mapping[TensorInfo, str]) -> str:
    taken = {"torch", "opcost", "float", *names.values()}
    return next(
        name
        for number in range(1, len(taken) + 2)
        if (name := wanted + str(number) * (number > 1)) not in taken
    )
