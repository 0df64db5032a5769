"""Watch what a fused function does to real tensors, while its work on proxies waits for the kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opcost.fusion.proxy import CallHandler, Proxy, TorchFunction
from opcost.lowering.fragment import leaves
from opcost.torch_private.dispatch import Args, Kwargs, Mode, Operator, run, schema_of
from opcost.torch_private.kernels import modes_disabled, without_function_modes
from opcost.torch_private.tensor_state import PLAIN_TYPES, has_storage


def memory_of(values: Iterable[object]) -> list[int | None]:
    """Return the identity of each plain tensor's storage, and None for anything else."""
    with without_function_modes():
        return [id(value.untyped_storage()) if _has_memory(value) else None for value in values]


def _has_memory(value: object) -> TypeGuard[Tensor]:
    return type(value) in PLAIN_TYPES and has_storage(value)  # type: ignore[arg-type]


class UnseenWrites:
    """Finds the changes to a function's real tensors that run no operator, so that no mode sees them.

    Those are an assignment to `.data`, and a write through memory that other code holds, as NumPy does.
    """

    def __init__(self) -> None:
        self._watched: list[tuple[int, Tensor, torch.UntypedStorage, bytearray | None]] = []

    def watch(self, tensors: Sequence[Tensor], first_position: int, with_contents: bool = True) -> None:
        """Note the tensors' memory. `with_contents` copies it too, if it is borrowed and no parameter's."""
        with without_function_modes():
            for position, tensor in enumerate(tensors, first_position):
                if _has_memory(tensor):
                    storage = tensor.untyped_storage()
                    contents = None
                    if with_contents and type(tensor) is Tensor and tensor.is_cpu and not storage.resizable():
                        contents = bytearray(_bytes_of(tensor))
                    self._watched.append((position, tensor, storage, contents))

    def first_changed(self) -> int | None:
        """Return the position of a tensor that has changed since `watch`, or None."""
        with without_function_modes():
            for position, tensor, storage, contents in self._watched:
                if tensor.untyped_storage() is not storage:
                    return position
                if contents is not None and contents != _bytes_of(tensor):
                    return position
        return None


def _bytes_of(tensor: Tensor) -> memoryview:
    """Return a CPU tensor's values as bytes, which are copied only if they aren't contiguous."""
    with modes_disabled():
        dense = tensor.detach().resolve_neg().contiguous()
        return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data


class RealWork(Mode):
    """Sees the operators that run at once, as they touch no proxy. It announces each write."""

    def __init__(self, before_write: Callable[[list[Tensor]], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._before_write, self.has_run = before_write, False

    def dispatch(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        self.has_run = True
        if written := schema_of(op).all_written(args, kwargs):
            self._before_write(written)
        return run(op, args, kwargs, [value for value in args if isinstance(value, Tensor)])


class DeferredReads(TorchFunctionMode):
    """Sends the tracer every call on a real tensor that the function has changed in place.

    Such a tensor gets its new values only when the kernel runs, so later work on it has to be deferred too.
    """

    def __init__(self, tracer: CallHandler) -> None:
        super().__init__()
        self._tracer = tracer
        self.memory: set[int | None] = set()
        """The storages of the tensors that have been changed, as `memory_of` gives them."""

    def __torch_function__(
        self, func: TorchFunction, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if not self._tracer.is_recording and Proxy not in types:
            read = memory_of(leaves([args, list((kwargs or {}).values())]))
            if not self.memory.isdisjoint(filter(None, read)):
                return self._tracer.call(func, args, kwargs)
        return func(*args, **kwargs or {})
