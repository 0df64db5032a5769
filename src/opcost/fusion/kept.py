"""Turn the proxies that a function still holds into real tensors, once their values are known."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opcost.fusion.proxy import TorchFunction
from opcost.torch_private.dispatch import Args, Kwargs
from opcost.torch_private.kernels import flatten, unflatten
from opcost.torch_private.tensor_state import PARAMETER_MARK, swap_contents


class StandIn(Tensor):
    """The former proxy of a tensor that is an object of the caller's, and so can't take the proxy's place.

    Python's calls go to that tensor. torch's C++, as in `autograd.Function.apply`, sees a view of it.
    """

    @classmethod
    def __torch_function__(
        cls, func: TorchFunction, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        real_args, real_kwargs = without_stand_ins((tuple(args), kwargs or {}))
        return func(*real_args, **real_kwargs)

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        real = real_of(self)
        return isinstance(real, torch.nn.Parameter) if name == PARAMETER_MARK else getattr(real, name)

    def __setattr__(self, name: str, item: object) -> None:
        setattr(real_of(self), name, item)

    def __hash__(self) -> int:
        return hash(real_of(self))


def real_of(tensor: Tensor) -> Tensor:
    """Return the tensor behind a `StandIn`, and any other tensor as it is."""
    real: Tensor = vars(tensor)["real"] if type(tensor) is StandIn else tensor
    return real


def without_stand_ins(nested: object) -> Any:
    """Replace each `StandIn` in nested containers by the tensor behind it."""
    leaves, structure = flatten(nested)
    if StandIn not in map(type, leaves):
        return nested
    return unflatten(map(real_of, leaves), structure)


def give_values(
    proxies: Sequence[Tensor], values: Sequence[Tensor], given: Sequence[Tensor]
) -> dict[int, Tensor]:
    """Make each proxy its value. `given` are the real tensors that the function has used.

    A computed value moves into its proxy's object, and must not be used again. The result maps its id to
    that object.
    """
    moved: dict[int, Tensor] = {}
    callers = set(map(id, given))
    for proxy, value in zip(proxies, values, strict=True):
        vars(proxy).clear()
        if type(value) is Tensor and id(value) not in callers and id(value) not in moved:
            swap_contents(proxy, value)
            moved[id(value)] = proxy
            # torch's C++ may hold the proxy's former contents, as it does after `weight.grad = proxy`.
            vars(value)["real"] = proxy
            object.__setattr__(value, "__class__", StandIn)
            continue
        real = moved.get(id(value), value)
        vars(proxy)["real"] = real
        with torch.enable_grad():
            view = real.view_as(real)
        if type(view) is Tensor:
            swap_contents(proxy, view)
        object.__setattr__(proxy, "__class__", StandIn)
    return moved
