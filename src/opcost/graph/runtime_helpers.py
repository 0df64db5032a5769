"""The functions that a graph's generated code calls besides torch's operators and our kernels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from opcost.errors import OpcostError
from opcost.graph.autograd import TensorSequence
from opcost.graph.functionalize import THROUGH_DATA
from opcost.graph.kernel import PLAIN_TYPES, Kernel
from opcost.torch_private.kernels import has_plain_memory, intercepted

_MAX_CACHED_ARANGE = 2**18


def require_strides(tensor: Any, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Any:
    """Return an operator's result with the strides that it was traced with, copying it if needed.

    An operator's real kernel may give other strides than its fake kernel, and later views rely on the traced
    ones. A result of another shape is returned as it is. `dtype` is unused: it matches `require_spec`'s
    signature.
    """
    if not isinstance(tensor, Tensor) or tensor.stride() == strides or tensor.shape != shape:
        return tensor
    if all(size <= 1 or a == b for size, a, b in zip(shape, tensor.stride(), strides, strict=True)):
        return tensor
    repeated = tuple(slice(1 if stride == 0 else None) for stride in strides)
    result = tensor.new_empty_strided(shape, strides)
    result[repeated].copy_(tensor[repeated])
    return result


def require_spec(tensor: Any, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Any:
    """Return a tensor with the traced strides and dtype, or raise if it has another shape.

    Native code reads the tensor with no check of its own, so this call keeps it inside the tensor's memory.
    """
    if tensor.shape != shape:
        raise OpcostError(f"an operator gave shape {tuple(tensor.shape)}, where its fake kernel gave {shape}")
    if tensor.dtype is not dtype or not has_plain_memory(tensor):
        tensor = tensor.to(dtype, copy=True)
    return require_strides(tensor, shape, strides, dtype)


def cached_arange(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return `torch.arange(length)`. Short ones are shared between calls, so don't write to one."""
    if intercepted() or length > _MAX_CACHED_ARANGE:
        return torch.arange(length, dtype=dtype, device=device)
    return _shared_arange(length, dtype, device)


@lru_cache(maxsize=16)
def _shared_arange(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.arange(length, dtype=dtype, device=device)


def _autograd_records(tensors: TensorSequence) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def clone_overwritten(operands: list[Any], overwritten: Sequence[int]) -> list[Any]:
    """Clone the operands at the positions `overwritten`, if autograd is recording.

    A later step changes those tensors in place, and autograd may have saved them for backward by then.
    """
    if _autograd_records([operand for operand in operands if isinstance(operand, Tensor)]):
        for at in overwritten:
            operands[at] = operands[at].clone()
    return operands


def run_in_place(
    kernel: Kernel,
    operands: list[Tensor],
    overwritten: Sequence[int],
    targets: Sequence[tuple[int, Tensor, bool | str]],
    elementwise: bool,
) -> TensorSequence:
    """Run a kernel some of whose outputs are the new values of existing tensors.

    The kernel writes straight into those tensors where that is safe. Otherwise its outputs are copied there.

    Args:
        kernel: The kernel to run.
        operands: The kernel's inputs.
        overwritten: The positions of the operands that this step or a later one changes.
        targets: For each tensor to change: the output's position, the tensor and its `detached` flag.
        elementwise: Whether the kernel reads each element of a target only to compute that same element.
    """
    written = {at: target.data if detached == THROUGH_DATA else target for at, target, detached in targets}
    hidden = len(targets) == len(kernel.program.outputs) and all(detached for _, _, detached in targets)
    in_place = (
        elementwise
        and (hidden or not _autograd_records([*operands, *written.values()]))
        and not intercepted()
        and all(map(_is_writable, written.values()))
        and all(map(_is_in_memory, operands))
    )
    if in_place and (launch := kernel.launch_for(operands)):
        outputs = [
            written[at]
            if at in written
            else operands[0].new_empty_strided(
                slot.shape(kernel.sizes), slot.strides(kernel.sizes), dtype=getattr(torch, slot.dtype)
            )
            for at, slot in enumerate(kernel.program.outputs)
        ]
        torch.autograd.graph.increment_version(list(written.values()))
        return launch(operands, outputs)
    results = kernel(clone_overwritten(operands, overwritten))
    for position, _, detached in targets:
        with torch.set_grad_enabled(torch.is_grad_enabled() and not detached):
            written[position].copy_(results[position])
    return results


def _is_in_memory(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and has_plain_memory(tensor) and not tensor.is_meta


def _is_writable(tensor: Tensor) -> bool:
    return _is_in_memory(tensor) and (torch.is_inference_mode_enabled() or not tensor.is_inference())


def may_overlap(written: TensorSequence, others: TensorSequence) -> bool:
    """Return whether a written tensor's address range meets that of any other tensor in either list."""
    spans = []
    for is_written, tensors in ((True, written), (False, others)):
        for tensor in tensors:
            if _is_in_memory(tensor) and (count := tensor.numel()):
                if not tensor.is_contiguous():
                    count = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
                start = tensor.data_ptr()
                spans.append((start, start + count * tensor.element_size(), is_written))
    reach = written_reach = 0
    for start, end, is_written in sorted(spans):
        if start < (reach if is_written else written_reach):
            return True
        reach, written_reach = max(reach, end), max(written_reach, end * is_written)
    return False
