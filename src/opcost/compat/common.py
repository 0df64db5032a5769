"""Helpers that the thop, fvcore and DeepSpeed interfaces share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from opcost.errors import CountError


def checked_module(model: object) -> nn.Module:
    """Return ``model``, or raise CountError if it isn't a module."""
    if not isinstance(model, nn.Module):
        raise CountError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    return model


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Put a model in eval mode inside the block, and then restore the mode of each of its modules."""
    # A frozen TorchScript module has no mode.
    modes = {module: module.training for module in model.modules() if hasattr(module, "training")}
    try:
        if model in modes:
            model.eval()
        yield
    finally:
        if modes.get(model):
            model.train()  # Some modules do more than set the flag, such as unmerging an adapter.
        for module in model.modules():
            if module in modes:
                module.training = modes[module]
            else:
                vars(module).pop("training", None)


@contextmanager
def module_hooks(
    model: nn.Module,
    enter: Callable[[str, nn.Module], None],
    leave: Callable[[str, nn.Module, Any, Any], None],
) -> Iterator[None]:
    """Call ``enter(name, module)`` before each module's call, and ``leave`` after it even if it raises.

    Like the hooks of the other counters, these stop torch from fusing a transformer layer, whose children
    would otherwise show no work.
    """

    def hook(name: str, module: nn.Module, hooks: ExitStack) -> None:
        before = module.register_forward_pre_hook(lambda m, _: enter(name, m), prepend=True)
        hooks.enter_context(before)
        after = module.register_forward_hook(lambda m, x, y: leave(name, m, x, y), always_call=True)
        hooks.enter_context(after)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # They take no hooks.
                hook(name, module, hooks)
        yield
