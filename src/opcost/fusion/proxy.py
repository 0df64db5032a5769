"""Proxies: tensors with a shape and no values, on which a fused function's Python runs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from sys import getrefcount
from typing import Any, NoReturn, Protocol

import torch

from opcost.errors import FuseError
from opcost.fusion.random_ops import RANDOM_OPS
from opcost.fusion.recorder import CallSite
from opcost.lowering.fragment import TensorRef
from opcost.torch_private.dataless import refuse_as_data, without_data
from opcost.torch_private.dispatch import Args, Kwargs
from opcost.torch_private.kernels import flatten, modes_disabled, transforms_active
from opcost.torch_private.tensor_state import PARAMETER_MARK

TorchFunction = Callable[..., Any]
"""A function or a method of torch's Python interface, as `__torch_function__` gets it."""


class CallHandler(Protocol):
    """What proxies need of the tracer that is running the function."""

    is_recording: bool
    is_plain: bool

    def call(self, func: TorchFunction, args: Args, kwargs: Kwargs | None) -> Any: ...
    def real_tensor(self, tensor: Proxy) -> torch.Tensor | None: ...
    def run_plainly(self) -> None: ...
    def refuse(self, error: FuseError) -> NoReturn: ...


class _CurrentTracer(threading.local):
    tracer: CallHandler | None = None


current = _CurrentTracer()


def is_tracing() -> bool:
    """Return whether this thread is inside a fused function."""
    return current.tracer is not None


class Proxy(torch.Tensor):
    """A tensor of a traced function. Every torch function that is called on it goes to the current tracer.

    Its own attributes are set through `vars`, as `__setattr__` is for the function's.
    """

    ref: TensorRef
    pool: ProxyPool

    @classmethod
    def __torch_function__(
        cls, func: TorchFunction, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        tracer = current.tracer
        if tracer is None:
            return call_plainly(func, args, kwargs)
        if func in RANDOM_OPS and not (tracer.is_recording or tracer.is_plain):
            if transforms_active():  # Under vmap, each sample may need numbers of its own.
                tracer.run_plainly()
            elif (result := RANDOM_OPS[func](*args, **kwargs or {})) is not NotImplemented:
                return result
        return tracer.call(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return call_plainly(func, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        """Read an attribute that the user has put on the real tensor."""
        real = current.tracer.real_tensor(self) if current.tracer and name != "ref" else None
        if real is None:
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        if name == PARAMETER_MARK:
            return isinstance(real, torch.nn.Parameter)
        return getattr(real, name)

    def __hash__(self) -> int:
        """Refuse to stand for an argument in a dict or a set, where only the real tensor would be found."""
        tracer = current.tracer
        if tracer and not tracer.is_recording and tracer.real_tensor(self) is not None:
            reason = "inside a kernel an argument is another object (look it up before the call)"
            tracer.refuse(CallSite.of(hash).error(reason))
        return id(self)

    def __setattr__(self, name: str, item: object) -> None:
        """Set an attribute on the real tensor, which the function then has to compute at once."""
        tracer = current.tracer
        if tracer and not tracer.is_recording and not hasattr(torch.Tensor, name):
            tracer.run_plainly()
        if type(self) is Proxy:
            super().__setattr__(name, item)
        else:
            setattr(self, name, item)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.ref.spec.dtype} tensor of shape {self.ref.spec.shape}, inside a fused function>"

    def __format__(self, _: str) -> str:
        return repr(self)


def escaped_proxy_error(site: CallSite) -> FuseError:
    """Return the error for a proxy that never got its values, or that another thread uses too soon."""
    return site.error("its tensor is from a call of a fused function that has failed, or is still running")


def call_plainly(func: TorchFunction, args: Args, kwargs: Kwargs | None) -> Any:
    """Call a torch function that no tracer records. Every proxy must have become a real tensor by now."""
    if Proxy in map(type, flatten((tuple(args), kwargs))[0]):
        raise escaped_proxy_error(CallSite.of(func))
    return func(*args, **kwargs or {})


def _method(func: TorchFunction) -> TorchFunction:
    """Make a method that calls the tracer directly, a microsecond sooner than `__torch_function__` would."""

    def method(*args: Any, **kwargs: Any) -> Any:
        if tracer := current.tracer:
            return tracer.call(func, args, kwargs)
        return call_plainly(func, args, kwargs)

    return method


for _name in (
    *(f"__{side}{name}__" for name in ("add", "sub", "mul", "truediv", "pow") for side in ("", "r")),
    *("__neg__", "float", "to", "type_as", "pow", "square", "sqrt", "rsqrt", "sum", "mean", "var", "view"),
):
    setattr(Proxy, _name, _method(getattr(torch.Tensor, _name)))


def _factory(name: str) -> TorchFunction:
    """Make a method such as `new_zeros`. It needs only a dtype and a device, so it gives a real tensor."""

    def method(self: Proxy, *args: Any, **kwargs: Any) -> Any:
        like = torch.empty(0, dtype=self.ref.spec.dtype, device=self.ref.spec.device)
        return getattr(like, name)(*args, **kwargs)

    return method


for _name in ("new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"):
    setattr(Proxy, _name, _factory(_name))


def _refuse_assignment() -> NoReturn:
    error = CallSite.of(".data =").error("inside a kernel a tensor has no memory to give (use `.data.copy_`)")
    if current.tracer:
        current.tracer.refuse(error)
    raise error


refuse_as_data(_refuse_assignment)


def make_proxy(ref: TensorRef) -> Proxy:
    """Make a proxy with the shape, strides, dtype and device that `ref` describes."""
    tensor = without_data(Proxy, *ref.spec)  # type: ignore[arg-type]
    vars(tensor)["ref"] = ref
    return tensor


class ProxyPool(list[Proxy]):
    """The idle proxies for one tensor of a trace. Making a proxy costs more than looking up an operation."""

    __slots__ = ("ref",)

    def __init__(self, ref: TensorRef) -> None:
        self.ref = ref

    def acquire(self) -> Proxy:
        """Take an idle proxy, or make one."""
        try:
            return self.pop()
        except IndexError:
            with modes_disabled():
                tensor = make_proxy(self.ref)
            vars(tensor)["pool"] = self
            return tensor


KeptProxy = tuple[Proxy, TensorRef]
"""A proxy that its function has stored, and the tensor of the trace that it stands for."""
[_UNSHARED] = map(getrefcount, [object()])  # The reference count of an object that only a list holds.


def release(tensors: list[Proxy]) -> list[KeptProxy]:
    """Put a call's proxies back in their pools, and empty the list. Return the kept ones and their refs.

    A kept proxy gets a new `ref`, so that it can't pass for a later call's tensor if this call fails.
    """
    kept = []
    for references in list(map(getrefcount, reversed(tensors))):
        tensor = tensors.pop()
        if references == _UNSHARED:
            vars(tensor)["ref"] = tensor.pool.ref
            tensor.pool.append(tensor)
        else:
            kept.append((tensor, tensor.ref))
            vars(tensor)["ref"] = TensorRef(tensor.ref.spec)
    return kept
