"""Reading module state that is private in torch, or too slow to get publicly on every call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as _module

REPLICATE = "_replicate_for_data_parallel"
"""The method by which DataParallel copies a module for each device."""

_COMMON_ATTRIBUTES = frozenset(vars(nn.Module()))


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Return the hooks that run before and after a module's own forward."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def global_hooks() -> list[Callable[..., Any]]:
    """Return the hooks that run on every module's call."""
    return [
        *_module._global_forward_hooks.values(),
        *_module._global_forward_pre_hooks.values(),
        *_module._global_backward_hooks.values(),
        *_module._global_backward_pre_hooks.values(),
    ]


@contextmanager
def after_every_module(hook: Callable[..., None]) -> Iterator[None]:
    """Call ``hook(module, args, kwargs, output)`` after each module, or without ``kwargs`` if it raises."""
    handle = _module.register_module_forward_hook(hook, with_kwargs=True, always_call=True)
    try:
        yield
    finally:
        handle.remove()
        _module._global_forward_hooks_with_kwargs.pop(handle.id, None)  # The handle leaves this behind.


@contextmanager
def calls_wrapped(modules: Sequence[nn.Module], wrapper: Callable[..., Any]) -> Iterator[None]:
    """Send these modules' calls through ``wrapper(module, call, *args, **kwargs)``.

    Unlike a hook, this fails none of Dynamo's guards, and turns off none of torch's fast paths.
    """
    try:
        for module in modules:
            vars(module)["_call_impl"] = partial(wrapper, module, module._call_impl)
        yield
    finally:
        for module in modules:
            vars(module).pop("_call_impl", None)


def runs_compiled(module: nn.Module) -> bool:
    """Return whether this module itself came from torch.compile, or had its ``compile`` method called."""
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def own_parameters(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module._parameters.values() if parameter is not None]


def own_buffers(module: nn.Module) -> Iterable[tuple[str, Tensor | None]]:
    return module._buffers.items()


def own_attributes(module: nn.Module) -> list[tuple[str, Any]]:
    """Return a module's plain attributes, without those that every module has."""
    return [item for item in vars(module).items() if item[0] not in _COMMON_ATTRIBUTES]


def parameters_and_buffers(model: nn.Module) -> list[Tensor]:
    """Return the tensors of ``model.parameters()`` and then ``model.buffers()``, faster than those do."""
    modules = list(model.modules())
    tables: list[Mapping[str, Tensor | None]] = [
        *(module._parameters for module in modules),
        *(module._buffers for module in modules),
    ]
    return list({id(t): t for table in tables for t in table.values() if t is not None}.values())


def class_name(module: nn.Module) -> str:
    """Return a module's class name. A submodule of an exported program gives that of the original module."""
    original = vars(module).get("_ty")
    return original.rpartition(".")[2] if isinstance(original, str) else type(module).__name__
