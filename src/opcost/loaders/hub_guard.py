"""Keeping the Hugging Face libraries from fetching code, or asking a service to act, while a model loads.

Their own switches don't cover every path: some layers fetch a kernel whatever ``USE_HUB_KERNELS`` says, and
a missing safetensors file starts a conversion on a web service. So we close the functions that do it.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from typing import Any, NoReturn

import torch

from opcost.errors import OpcostError
from opcost.torch_private.patching import patched

_KERNEL_LOADERS = {
    "transformers.integrations.hub_kernels": ("get_kernel", "get_kernel_hub"),
    "kernels": ("get_kernel", "get_locked_kernel", "install_kernel", "load_kernel"),
}


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """Refuse every kernel from the hub inside the block. Layers that can then fall back on torch's.

    Unless the user has set ``USE_HUB_KERNELS``, it stays off afterwards, for later calls of the model.
    """
    is_open = True

    def guarded(load: Callable[..., Any]) -> Callable[..., Any]:
        def refuse(*args: Any, **kwargs: Any) -> Any:
            if is_open:
                raise OpcostError(
                    "the model needs a kernel's code from the hub; if you trust it, add --trust-remote-code"
                )
            return load(*args, **kwargs)  # A module that was imported inside the block has kept this name.

        return refuse

    with ExitStack() as stack:
        stack.callback(os.environ.update, USE_HUB_KERNELS=os.environ.get("USE_HUB_KERNELS", "NO"))
        os.environ["USE_HUB_KERNELS"] = "NO"
        for name, loaders in _KERNEL_LOADERS.items():
            with suppress(ImportError):
                module = import_module(name)
                for loader in vars(module).keys() & loaders:
                    stack.enter_context(patched(module, loader, guarded(getattr(module, loader))))
        try:
            yield
        finally:
            is_open = False


@contextmanager
def safetensors_only() -> Iterator[None]:
    """Raise OSError where transformers would unpickle weights, or have the hub convert them."""
    modeling = import_module("transformers.modeling_utils")
    # An index of safetensors files can list a pickle among them.
    with patched(torch, "load", _refuse_weights), patched(modeling, "auto_conversion", _refuse_weights):
        yield


def _refuse_weights(*args: Any, **kwargs: Any) -> NoReturn:
    raise OSError("the weights aren't in safetensors")
