"""The private state and fast paths of torch that tracing and launching kernels need."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils import _pytree

from opcost.torch_private.dispatch import unobserved

_C: Any = torch._C
T = TypeVar("T", bound=torch.Tensor)

TRACING_TYPES = (FakeTensor, FunctionalTensor)
"""The subclasses that torch.compile and torch.export trace with."""

transforms_active: Callable[[], bool] = _C._are_functorch_transforms_active
"""Return whether `vmap`, `grad` or another of `torch.func`'s transforms is running."""
any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled
forward_grad_enabled: Callable[[], bool] = _C._is_fwd_grad_enabled
"""Return whether forward-mode gradients are on. Inference mode and a Function's forward turn them off."""
empty_cpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]
empty_cpu = _C._dynamo.guards._empty_strided_cpu
"""Allocate as `torch.empty_strided` does, without going through the dispatcher."""
without_function_modes: Callable[[], AbstractContextManager[Any]] = _C.DisableTorchFunction
flatten = _pytree.tree_flatten
unflatten = _pytree.tree_unflatten
_dispatch_modes, _function_modes = _C._len_torch_dispatch_stack, _C._is_torch_function_mode_enabled
_grad_enabled = torch.is_grad_enabled


def in_forward_mode() -> bool:
    """Return whether a level of forward-mode differentiation is open."""
    return forward_ad._current_level >= 0


def needs_torch_operators() -> bool:
    """Return whether forward-mode AD, `jit.trace` or `functionalize` is on, which need torch's operators."""
    return forward_ad._current_level >= 0 or _C._is_tracing() or (transforms_active() and _functionalizing())


def _functionalizing() -> bool:
    transforms = _C._functorch.get_interpreter_stack() or ()
    return any(transform.key() == _C._functorch.TransformType.Functionalize for transform in transforms)


def intercepted() -> bool:
    """Return whether a mode or a transform is active that has to see each operator."""
    return bool(_dispatch_modes() or transforms_active() or (_function_modes() and _watching_functions()))


def _watching_functions() -> bool:
    """Return whether a function mode is active other than `torch.set_default_device`'s, which is harmless."""
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode).__name__ != "DeviceContext" for mode in modes)


def plain_grad_mode() -> bool | None:
    """Return whether autograd is recording, or None under a mode or forward-mode differentiation.

    This is the state that a `tensor_guard` doesn't check.
    """
    if _dispatch_modes() or forward_ad._current_level >= 0 or (_function_modes() and _watching_functions()):
        return None
    return _grad_enabled()


def raw_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return a Function's C++ `apply`, which skips the microseconds of Python that prepare for torch.func."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def has_plain_memory(tensor: torch.Tensor) -> bool:
    """Return whether a kernel can read a tensor's values by its pointer and strides alone."""
    return bool(_C._has_storage(tensor)) and not (tensor.is_neg() or tensor._is_zerotensor())


def tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Return a fast guard, which checks that its arguments are distinct tensors with these ones' metadata.

    The guard compares type, dtype, device, shape, strides, `requires_grad` and the active dispatch keys.
    Those keys reflect autocast, inference mode, transforms and `jit.trace`.
    """
    check: Callable[..., bool] = tensor_guards(tensors).check
    return check


def tensor_guards(tensors: Sequence[torch.Tensor]) -> Any:
    """Return the object behind a `tensor_guard`, whose ``check_verbose`` says what differs."""
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    return _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)


def below_autograd() -> AbstractContextManager[Any]:
    """Return a context in which operators skip autograd."""
    guard: AbstractContextManager[Any] = _C._AutoDispatchBelowAutograd()
    return guard


def assert_on_device(holds: torch.Tensor, message: str) -> None:
    """Assert that the scalar ``holds`` is true, without waiting for its device."""
    torch._assert_async(holds, message)


def without_python_decompositions() -> AbstractContextManager[Any]:
    """Return a context in which a traced operator isn't replaced by torch's Python version of it."""
    guard: AbstractContextManager[Any] = _C._DisablePythonDispatcher()
    return guard


def without_autocast() -> AbstractContextManager[Any]:
    guard: AbstractContextManager[Any] = _C._DisableAutocast()
    return guard


@contextmanager
def modes_disabled() -> Iterator[None]:
    """Run operators with every mode and transform off, and outside inference mode so composites decompose."""
    with unobserved(), _C.DisableTorchFunction(), _C._DisableFuncTorch(), torch.inference_mode(False):
        yield


def example_value(size: int | torch.SymInt) -> int:
    """Return a size as an integer. A symbolic size gives its traced value, or 2 if it has none."""
    if isinstance(size, int):
        return size
    return 2 if size.node.hint is None else int(size.node.hint)
