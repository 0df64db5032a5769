"""Catching the calls that mix Python numbers with meta tensors but never reach a dispatch mode."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opcost.counting.lazy_values import CPU
from opcost.runtime.tensors import tensors_in
from opcost.torch_private.dispatch import Args, Kwargs, unobserved

_CONSTRUCTORS = (torch.tensor, torch.as_tensor, Tensor.new_tensor)


class LiteralRecorder(TorchFunctionMode):
    """A function mode that calls ``learn(tensor, values)`` for each meta tensor made from Python numbers.

    The mode also lets a meta tensor be indexed by a list of integers, and a known meta scalar be formatted.
    ``on_autocast`` is called once, before the first call that is made under autocast.
    """

    def __init__(
        self, learn: Callable[[Tensor, Tensor], None], on_autocast: Callable[[], object] | None = None
    ) -> None:
        super().__init__()
        self._learn, self._on_autocast = learn, on_autocast

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        """Run a torch function, handling the calls that mix Python numbers with meta tensors."""
        kwargs = kwargs or {}
        if self._on_autocast and (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")):
            notify, self._on_autocast = self._on_autocast, None
            notify()
        if func is Tensor.__getitem__ and args[0].is_meta:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(map(_is_numbers, index)):
                args = (args[0], tuple(torch.tensor(i, device=CPU) if _is_numbers(i) else i for i in index))
        elif func is Tensor.__format__ and args[0].is_meta and not args[0].dim():
            with suppress(RuntimeError):  # A real scalar reads as its value, as in f"expert_{index}".
                return format(args[0].item(), args[1])
        out = func(*args, **kwargs)
        if func in _CONSTRUCTORS and out.is_meta:
            position = 1 if func is Tensor.new_tensor else 0
            data = kwargs["data"] if "data" in kwargs else args[position]
            if not tensors_in(data):
                with unobserved():
                    self._learn(out, torch.tensor(data, dtype=out.dtype, device=CPU))
        return out


def _is_numbers(index: object) -> bool:
    return isinstance(index, list) and bool(index) and all(isinstance(item, int) for item in index)
