"""A model with its inputs, as `count` and `profile` take them."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from opcost.errors import CountError
from opcost.reports.report import Setup
from opcost.runtime.setup import describe_inputs, describe_setup, name_of
from opcost.runtime.tensors import has_values, named_tensors, with_own_history
from opcost.torch_private import scripted
from opcost.torch_private.dispatch import unobserved
from opcost.torch_private.module_state import has_hooks, parameters_and_buffers

Model = Callable[..., Any] | torch.export.ExportedProgram
Backward = bool | Callable[[Any], Tensor]


@dataclass(frozen=True)
class Call:
    """A model with its arguments, and whether a backward pass follows its forward pass."""

    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    backward: Backward
    called: nn.Module | None = None  # For a function, the modules that it calls, if they were looked for.

    @staticmethod
    def of(
        model: Model, args: Any = (), kwargs: Mapping[str, Any] | None = None, backward: Backward = False
    ) -> Call:
        """Accept ``args`` as a tuple, one value, or a mapping of keyword arguments."""
        if isinstance(model, torch.export.ExportedProgram):
            model = _with_its_modules(model)
        elif isinstance(model, torch.ScriptMethod) and model.name == "forward":
            model = scripted.module_of(model) or model
        if isinstance(model, type) and issubclass(model, nn.Module):
            raise CountError(
                f"the model is the class {model.__name__}; pass an instance, {model.__name__}(...)"
            )
        if not callable(model):
            raise CountError(f"the model must be a module or a function, not {type(model).__name__}")
        if not (kwargs is None or isinstance(kwargs, Mapping)):
            raise CountError(
                f"kwargs must be a mapping, not {type(kwargs).__name__}; put all inputs in one tuple"
            )
        if not (callable(backward) or isinstance(backward, int)):
            raise CountError("backward must be True, False, or a function from the output to the loss")
        keywords = dict(kwargs or {})
        if isinstance(args, Mapping):
            if twice := sorted(keywords.keys() & args.keys()):
                raise CountError(f"{', '.join(twice)} given in both args and kwargs")
            args, keywords = (), {**args, **keywords}
        elif type(args) is not tuple:  # A named tuple, such as a PackedSequence, is one value.
            args = (args,)
        with unobserved():
            args, keywords = _without_history((args, keywords), {})
        call = Call(model, args, keywords, backward)
        if isinstance(model, nn.Module) and any(map(nn.parameter.is_lazy, call.state)):
            return replace(call, model=_copy_of_lazy(model))
        return call

    @property
    def module(self) -> nn.Module | None:
        """The model if it is a module, the module whose method it is, or else the modules that it calls."""
        function = self.model.func if isinstance(self.model, partial) else self.model
        owner = getattr(function, "__self__", function)
        return owner if isinstance(owner, nn.Module) else self.called

    @cached_property
    def state(self) -> list[Tensor]:
        """The module's parameters and buffers."""
        return state_of(self.module)

    @property
    def inputs(self) -> list[Tensor]:
        return [tensor for _, tensor in named_tensors((self.args, self.kwargs))]

    def run(self) -> Any:
        """Run the forward pass, and the backward pass if one was asked for. Returns the model's output."""
        with self.grad_mode():
            output = self.forward()
            if self.backward:
                self.run_backward(output)
        return output

    def forward(self) -> Any:
        return self.model(*self.args, **self.kwargs)

    def run_backward(self, output: object) -> None:
        """Run the backward pass from the model's output."""
        try:
            torch.autograd.backward(*self.roots(output))
        except RuntimeError as error:
            if "backward through the graph a second time" not in str(error):
                raise
            raise CountError(
                "the backward pass has already run on this graph. If the function calls backward() itself, "
                "leave out the backward argument. If the model keeps a tensor between calls, detach it"
            ) from error

    def grad_mode(self) -> AbstractContextManager[None]:
        """The gradient mode to run in: the caller's own, unless a backward pass needs gradients on."""
        if self.backward and torch.is_inference_mode_enabled():
            raise CountError("backward needs gradients, which inference_mode forbids; call this outside it")
        return torch.enable_grad() if self.backward else nullcontext()

    def roots(self, output: object) -> tuple[list[Tensor], list[Tensor]]:
        """Where the backward pass starts, and the gradients that it starts with.

        Starting from ones is the gradient of the outputs' sum, without adding our sum to the model's cost.
        """
        loss: object
        if callable(self.backward):
            loss = self.backward(output)
            if not isinstance(loss, Tensor):
                raise CountError(f"the backward function must return the loss, not {type(loss).__name__}")
        elif isinstance(output, Mapping):
            loss = output.get("loss")
        else:
            loss = getattr(output, "loss", None)
        candidates = list(named_tensors(output if loss is None else loss))
        if not candidates:
            candidates = list(named_tensors(getattr(output, "__dict__", None)))
        roots = [tensor for _, tensor in candidates if tensor.requires_grad]
        if not roots:
            raise CountError(
                "backward has nothing to start from: no floating-point output needs a gradient. Check that "
                "a parameter or an input has requires_grad=True, and that the model isn't under no_grad"
            )
        with unobserved():
            return roots, [torch.ones_like(root) for root in roots]

    def mistake(self, error: Exception) -> CountError | None:
        """A clearer error than the model's own, if the inputs can't be what it takes."""
        shape = self.args[0] if len(self.args) == 1 else self.args
        is_shape = isinstance(shape, list | tuple) and len(shape) > 1 and all(type(n) is int for n in shape)
        if is_shape and not self.kwargs and isinstance(error, TypeError | AttributeError):
            return CountError(
                f"args must hold the inputs, not their shape: pass a tensor such as torch.randn{tuple(shape)}"
            )
        weights = {tensor.device.type for tensor in self.state}
        inputs = {tensor.device.type for tensor in self.inputs}
        if weights and inputs - weights and "meta" in weights | inputs and "device" in str(error):
            return CountError(
                f"the model is on {' and '.join(sorted(weights))} and an input is on "
                f"{min(inputs - weights)}; move the inputs with .to({min(weights)!r})"
            )
        return None

    def setup(self) -> Setup:
        """Describe the call for the head of its report."""
        model = self.model if self.module is None else self.module
        setup = describe_setup(model, describe_inputs(self.args, self.kwargs))
        return setup if self.called is None else replace(setup, model=name_of(self.model))


def state_of(module: nn.Module | None) -> list[Tensor]:
    """A module's parameters and buffers."""
    return [] if module is None else parameters_and_buffers(module)


def is_offloaded(module: nn.Module | None, inputs: list[Tensor]) -> bool:
    """Whether weights rest on meta between calls, and hooks load them to run on real inputs."""
    if module is None or not all(map(has_values, inputs)) or not any(t.is_meta for t in state_of(module)):
        return False
    return bool(inputs) and any(has_hooks(part) or "forward" in vars(part) for part in module.modules())


def _copy_of_lazy(model: nn.Module) -> nn.Module:
    """Copy a model, so that its lazy layers can be initialised once for all of our runs."""
    attributes = (value for module in model.modules() for value in vars(module).values())
    with unobserved():
        # deepcopy refuses a computed tensor, such as a pruned weight, which the next call computes again.
        computed = {id(t): t.detach() for t in attributes if isinstance(t, Tensor) and not t.is_leaf}
        try:
            return copy.deepcopy(model, computed)
        except (RuntimeError, TypeError) as error:
            raise CountError(
                f"the model has lazy layers and can't be copied ({error}); run it once to initialise them"
            ) from error


def _with_its_modules(program: torch.export.ExportedProgram) -> nn.Module:
    """An exported program as the modules that it came from, or as one flat graph if torch can't split it."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.export.unflatten(program)
    except Exception:
        return program.module()


def _without_history(value: Any, copies: dict[int, Tensor]) -> Any:
    """Cut inputs off from the graph that made them, which our backward pass would otherwise run and free."""
    if isinstance(value, Tensor) and value.grad_fn is not None:
        if id(value) not in copies:
            copies[id(value)] = with_own_history(value)
        return copies[id(value)]
    if not any(tensor.grad_fn is not None for _, tensor in named_tensors(value)):
        return value
    if isinstance(value, list | tuple):
        items = [_without_history(item, copies) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    twin = copy.copy(value)
    contents = twin if isinstance(twin, Mapping) else getattr(twin, "__dict__", {})
    for key, item in list(contents.items()):
        contents[key] = _without_history(item, copies)  # type: ignore[index]
    return twin
