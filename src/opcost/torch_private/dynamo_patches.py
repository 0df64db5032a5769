"""Changes to torch that last for one of Dynamo's traces, and act only on the thread that traces.

Some keep it from guarding on what neither the traced code nor a kernel depends on, or from ending a graph
early. The others keep a trace from disturbing the user, or threads that are serving. Hold Dynamo's lock
around each.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import LocalSource
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.tensor import SymNodeVariable
from torch.fx.experimental.symbolic_shapes import guard_bool

from opcost.torch_private.patching import patched

_C: Any = torch._C
_LARGE_BATCH = 16  # From here up, torch's choice of a convolution routine doesn't depend on sizes.
_LARGEST_FLOAT = 1e100

log = logging.getLogger("opcost")


def patched_here(owner: Any, name: str, replacement: Callable[..., Any]) -> AbstractContextManager[None]:
    """Replace a function for this thread. The replacement gets the original as its first argument."""
    original, thread = getattr(owner, name), threading.get_ident()

    def choose(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return replacement(original, *args, **kwargs)
        return original(*args, **kwargs)

    is_static = isinstance(vars(owner).get(name), staticmethod)
    return patched(owner, name, staticmethod(choose) if is_static else choose)


@contextmanager
def patches_here(*replacements: tuple[Any, str, Callable[..., Any]]) -> Iterator[None]:
    """Replace several functions for this thread, each given as the arguments of `patched_here`."""
    with ExitStack() as patches:
        for owner, name, replacement in replacements:
            patches.enter_context(patched_here(owner, name, replacement))
        yield


@contextmanager
def without_needless_guards() -> Iterator[None]:
    """Trace with no guards on the tensor that an input is a view of, or on the size of a convolution."""
    with (
        patched_here(Tensor, "_is_view", _is_view_for_autograd),
        patched_here(_C, "_select_conv_backend", _routine_for_any_size),
    ):
        yield


def _is_view_for_autograd(is_view: Callable[[Tensor], bool], tensor: Tensor) -> bool:
    """Hide that an input is a view, so that it gets the graph that a fresh tensor would.

    Dynamo lets any view with the right strides into such a graph anyway.
    """
    if type(tensor) is Tensor and not (tensor.requires_grad or torch.is_grad_enabled()):
        return False
    return is_view(tensor)


def _routine_for_any_size(
    select: Callable[..., Any], input: Tensor, weight: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Choose a convolution's routine as for a large batch, if that is oneDNN's.

    A trace uses the choice only for the result's memory format. In one and two dimensions, the routines that
    take small inputs in oneDNN's place give the same format as it does. An older torch passes both tensors by
    these names.
    """
    if input.device.type == "cpu" and input.dim() == weight.dim() <= 4:
        routine = select(input.new_empty((_LARGE_BATCH, *input.shape[1:])), weight, *args, **kwargs)
        if routine == _C._ConvBackend.Mkldnn:
            return routine
    return select(input, weight, *args, **kwargs)


def is_after_break(frame: Any) -> bool:
    """Return whether a frame is one in which Dynamo carries on with a function after a graph break."""
    return bool(frame.f_code.co_name.startswith("torch_dynamo_resume_in"))


@contextmanager
def letting_floats_vary(frame: Any) -> Iterator[None]:
    """Trace the floats that a frame holds after a graph break as inputs. They may come from `item`."""
    with ExitStack() as patches:
        if is_after_break(frame) and float in map(type, frame.f_locals.values()):
            patches.enter_context(torch._dynamo.config.patch(specialize_float=False))
            patches.enter_context(patched_here(VariableBuilder, "wrap_symfloat", _wrap_float))
        yield


def _wrap_float(as_input: Callable[..., Any], builder: Any, value: float) -> Any:
    """Keep any other float a constant, such as a module's setting, and one that isn't surely finite."""
    if type(builder.source) is LocalSource and abs(value) < _LARGEST_FLOAT:
        variable = as_input(builder, value)
        if isinstance(variable, SymNodeVariable):  # Its symbol is real, so `== math.inf` gets no guard.
            guard_bool(variable.sym_num < _LARGEST_FLOAT)
            guard_bool(variable.sym_num > -_LARGEST_FLOAT)
        return variable
    builder.install_guards(GuardBuilder.CONSTANT_MATCH)
    return ConstantVariable.create(value=value, source=builder.source)


def filling_from_tensors() -> AbstractContextManager[None]:
    """Trace `new_full` with a tensor as its value, where Dynamo would end the graph."""
    return patched_here(TensorVariable, "call_method", _call_method)


def _call_method(call: Callable[..., Any], tensor: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    is_plain = name == "new_full" and len(args) == 2 and kwargs.keys() <= {"dtype"}
    if is_plain and isinstance(args[1], TensorVariable):
        size, value = args[0], cast(TensorVariable, args[1].realize())
        dtype = (kwargs["dtype"].as_python_constant() if kwargs else None) or tensor.dtype
        is_exact = torch.promote_types(value.dtype, dtype) == dtype  # Eager code would raise on an overflow.
        if is_exact and value.ndim == 0 and not value.requires_grad and value.device == tensor.device:
            return call(tensor, tx, "new_empty", [size], kwargs).call_method(tx, "fill_", [value], {})
    return call(tensor, tx, name, args, kwargs)


@contextmanager
def without_torchs_advice() -> Iterator[None]:
    """Move what torch says about a trace to our debug log. It is for users of torch.compile."""
    with (
        patched_here(logging.Logger, "callHandlers", _handle_record),
        patched_here(torch._dynamo.utils, "warn_once", lambda _, text, *__, **___: log.debug("%s", text)),
    ):
        yield


def _handle_record(handle: Callable[..., None], logger: logging.Logger, record: logging.LogRecord) -> None:
    if record.name.startswith("torch.") and record.levelno >= logging.WARNING:
        log.debug("%s", record.getMessage(), exc_info=record.exc_info)
    else:
        handle(logger, record)


def beside_other_threads() -> AbstractContextManager[None]:
    """Trace without rewinding the random generators afterwards, or telling every thread that it is traced.

    A trace draws no numbers, so the rewinding would only make other threads draw theirs again.
    """
    replacements: list[Any] = [
        (owner, "set_rng_state", lambda *_: None) for owner in (torch.random, torch.cuda)
    ]
    if hasattr(torch.compiler, "_compile_session_context"):
        replacements.append((torch.compiler, "_compile_session_context", lambda _: nullcontext()))
    return patches_here(*replacements)
