"""Reading the graphs that Dynamo hands to a back end. Importing this loads torch's compiler."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import UnspecializedParamBufferSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch._subclasses.fake_tensor import FakeTensor
from torch.amp import autocast_mode
from torch.autograd import grad_mode
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols
from torch.utils._sympy.functions import Max
from torch.utils._sympy.printers import PythonPrinter

from opcost.torch_private.tensor_state import fake_mode_of

_C: Any = torch._C
SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)
STANDS_FOR_VIEW = "_opcost_stands_for_view"
"""The attribute that is true of a fake tensor that was copied from a view."""
_BLOCKS: dict[Any, Any] = {
    autocast_mode._enter_autocast: autocast_mode._exit_autocast,
    grad_mode._enter_inference_mode: grad_mode._exit_inference_mode,
}
_SETTERS = (_C._set_grad_enabled,)
_LOGGERS = (_C._log_api_usage_once,)
_PURE_PACKAGES = ("torch", "builtins", "_operator", "math", "einops")
_ASSERTIONS = ("_check", "_assert", "sym_constrain_range")
_VMAP_DEPTH_CHANGES = {
    "lazy_load_decompositions": 0,
    "_vmap_increment_nesting": 1,
    "_vmap_decrement_nesting": -1,
}


def example_of(node: Node) -> Any:
    """Return the fake tensor or symbolic number that a node had while Dynamo traced it."""
    return node.meta.get("example_value", node.meta.get("val"))


def is_plain_fake(tensor: Any) -> bool:
    """Return whether a fake tensor stands for a dense one that a kernel can read by pointer and strides."""
    if type(tensor) is not FakeTensor or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    return not (tensor.is_neg() or tensor.is_conj() or tensor.is_quantized or tensor._is_zerotensor())


def is_fake_view(tensor: Any) -> bool:
    """Return whether a fake tensor stands for a view."""
    return bool(tensor._is_view() or getattr(tensor, STANDS_FOR_VIEW, False))


def is_weight(placeholder: Node) -> bool:
    """Return whether a graph input is a parameter or a registered buffer, and no plain tensor attribute."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    is_registered = isinstance(getattr(source, "base", None), UnspecializedParamBufferSource)
    return is_registered or isinstance(example_of(placeholder), torch.nn.Parameter)


def starts_with_gradient(placeholder: Node) -> bool:
    """Return whether a graph input requires a gradient. Its fake tensor may have gained one since."""
    tensor = getattr(placeholder.meta.get("grapharg"), "example", example_of(placeholder))
    return isinstance(tensor, torch.Tensor) and tensor.requires_grad


def is_torchs(target: Any) -> bool:
    """Return whether a node's target does nothing but run operators, as torch's own functions do.

    Any other was put in the graph whole, as by `allow_in_graph`, and its Python may do anything.
    """
    if isinstance(target, torch.nn.Module):
        return False
    owner = getattr(target, "__module__", None) or getattr(target, "__objclass__", type(target)).__module__
    return owner.partition(".")[0] in _PURE_PACKAGES and not owner.startswith("torch._dynamo")


def reads_data(target: Any) -> bool:
    """Return whether a node's target is how Dynamo spells `x.data`."""
    return target is _C._autograd._get_data_attr


def is_python_number(placeholder: Node) -> bool:
    """Return whether a graph input is a Python number that Dynamo wraps in a tensor at each call."""
    return bool(getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False))


def is_control_flow(target: Any) -> bool:
    """Return whether a node's target is a higher-order operator, such as ``cond`` or a checkpoint."""
    return isinstance(target, torch._ops.HigherOrderOperator)


def only_logs(target: Any) -> bool:
    """Return whether a node's target does nothing but log torch's API usage."""
    return any(target is logger for logger in _LOGGERS)


def is_assertion(target: Any) -> bool:
    """Return whether a node's target is a run-time check, such as ``torch._check``."""
    return getattr(target, "__name__", "").startswith(_ASSERTIONS)


def vmap_depth_change(target: Any) -> int | None:
    """Return 1 for a call that enters ``vmap``, -1 for one that leaves it, and 0 for one that prepares it.

    Return None for any other call.
    """
    return _VMAP_DEPTH_CHANGES.get(getattr(target, "__name__", ""))


def checkpointed_body(module: GraphModule, node: Node) -> tuple[GraphModule, dict[str, Any]] | None:
    """Return an activation checkpoint's subgraph and options, or None if ``node`` isn't a checkpoint."""
    if not is_control_flow(node.target) or node.target.name() != "tag_activation_checkpoint":  # type: ignore[union-attr]
        return None
    body = getattr(module, node.args[0].target)  # type: ignore[union-attr, arg-type]
    options = {**node.kwargs, "use_reentrant": False}
    if context := body.meta.get("_checkpoint_context_fn"):
        options["context_fn"] = context
    return body, options


def module_of(node: Node) -> tuple[str, int]:
    """Return the path and the id of the innermost module that ran a node.

    The path starts from the compiled function's argument.
    """
    if found := innermost_module(node.meta.get("nn_module_stack", {})):
        return found
    try:
        owner = InstructionTranslator.current_tx().f_locals.get("self")
    except AttributeError:  # Dynamo isn't tracing.
        owner = None
    return "", id(owner) if isinstance(owner, torch.nn.Module) else 0


def innermost_module(stack: dict[str, Any]) -> tuple[str, int] | None:
    """Return the path and the id of the last module on Dynamo's stack that isn't a global, if any."""
    for key, (path, _) in reversed(stack.items()):
        if "L[" in path:
            number = key.partition("@")[0]
            return _dotted(path), int(number) if number.isdigit() else 0
    return None


@lru_cache(maxsize=4096)
def _dotted(path: str) -> str:
    return ".".join(re.findall(r"\w+", re.sub(r"^(getattr\()*[LG]\['\w+'\](\[\d+\])?|_modules", "", path)))


def set_module_of(node: Node, path: str, module_id: int) -> None:
    """Give a node that was loaded from disk the answer of `module_of`."""
    node.meta["nn_module_stack"] = {str(module_id): (f"L['self'].{path}", None)}


def lazy_module(graph: Graph) -> GraphModule:
    """Return a module that runs a graph, and writes the Python for that only when it is first called."""
    return _LazyGraphModule(torch.nn.Module(), graph)


@contextmanager
def fake_tracing(tensors: list[Any]) -> Iterator[None]:
    """Run operators on ``tensors`` as Dynamo did: in their fake mode, with the Python dispatcher on.

    The caller's saved-tensor hooks, such as those of an activation checkpoint, don't see the fake tensors.
    """
    with fake_mode_of(tensors), enable_python_dispatcher(), _disable_saved_tensors_hooks_during_tracing():
        yield


class GlobalModeReplay:
    """A context that replays a graph's switches of grad, autocast and inference mode, then undoes them."""

    def __enter__(self) -> GlobalModeReplay:
        self._grad_enabled = torch.is_grad_enabled()
        self._entered: list[tuple[Callable[[Any], None], Any]] = []
        return self

    def follow(self, node: Node) -> bool:
        """Run ``node`` if it switches one of those modes, and return whether it does."""
        if node.op != "call_function":
            return False
        target: Any = node.target
        if any(target is enter for enter in _BLOCKS):
            self._entered.append((_BLOCKS[target], target(*node.args)))
        elif any(target is leave for leave in _BLOCKS.values()) and self._entered:
            target(self._entered.pop()[1])
        elif any(target is setter for setter in _SETTERS):
            target(*node.args)
        else:
            return False
        return True

    def __exit__(self, *_: object) -> None:
        for leave, block in reversed(self._entered):
            leave(block)
        _C._set_grad_enabled(self._grad_enabled)


def expression_of(value: Any) -> Any:
    """Return a symbolic number's sympy expression. Unlike the number, the expression is hashable."""
    return value.node.expr


def symbol_name(value: Any) -> str | None:
    """Return the name of a symbolic number that is a single symbol with a traced value, or else None."""
    if not isinstance(value, SYMBOLIC_TYPES) or free_unbacked_symbols(value):
        return None
    return str(value.node.expr) if isinstance(value.node.expr, sympy.Symbol) else None


def factors_of(value: Any, known: set[str]) -> tuple[Any, list[tuple[str, Any]]] | None:
    """Factorise a symbolic number into a constant and factors, each as Python source and a traced value.

    Return None if the number uses a symbol that isn't in ``known``. Sizes are taken to be 1 or more.
    """
    expression, hints = value.node.expr, _hints(value.node.shape_env)
    if not {str(symbol) for symbol in expression.free_symbols} <= known:
        return None
    kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(value)]
    if not expression.free_symbols:
        return kind(expression), []
    coefficient, parts = 1, [expression]
    if kind is int:
        expression = _without_needless_maxima(expression, value.node.shape_env)
        number, powers = sympy.factor_list(expression) if expression.has(sympy.Add) else _powers(expression)
        if number.is_Integer and all(power == int(power) > 0 for _, power in powers):
            coefficient, parts = int(number), [base for base, power in powers for _ in range(power)]
    return coefficient, [(PythonPrinter().doprint(part), kind(part.xreplace(hints))) for part in parts]


def _without_needless_maxima(expression: sympy.Expr, shapes: ShapeEnv) -> sympy.Expr:
    """Replace `Max(1, size)`, which torch puts in strides, with the size if that is never less."""

    def is_at_least_one(part: sympy.Expr) -> bool:
        return isinstance(part, Max | sympy.Max) and len(part.args) == 2 and 1 in part.args

    def simplified(maximum: sympy.Expr) -> sympy.Expr:
        [size] = (argument for argument in maximum.args if argument != 1)
        return size if shapes.bound_sympy(size).lower >= 1 else maximum

    return expression.replace(is_at_least_one, simplified)


def _powers(expression: sympy.Expr) -> tuple[sympy.Expr, list[tuple[sympy.Expr, sympy.Expr]]]:
    """Split a sympy product into its coefficient and (base, exponent) pairs."""
    number, rest = expression.as_coeff_Mul()
    return number, list(rest.as_powers_dict().items())


def _hints(shapes: Any) -> Any:
    """Return the value that each symbol had in the traced call. torch has renamed this table."""
    return shapes.backed_var_to_val if hasattr(shapes, "backed_var_to_val") else shapes.var_to_val
