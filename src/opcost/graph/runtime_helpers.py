"""The functions that a graph's generated code calls besides torch's operators and our kernels."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from opcost.errors import OpcostError
from opcost.graph.autograd import IS_POSITIONS, TensorSequence
from opcost.graph.kernel import Kernel
from opcost.torch_private.kernels import has_plain_memory, intercepted
from opcost.torch_private.tensor_state import PLAIN_TYPES

_MAX_CACHED_ARANGE = 2**18


def require_strides(tensor: Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    """Return an operator's result with the strides that it was traced with, copying it if needed.

    An operator's real kernel may give other strides than its fake kernel, and later views rely on the traced
    ones. A result of another shape is returned as it is.
    """
    if not isinstance(tensor, Tensor) or tensor.stride() == strides or tensor.shape != shape:
        return tensor
    if all(size <= 1 or a == b for size, a, b in zip(shape, tensor.stride(), strides, strict=True)):
        return tensor
    repeated = tuple(slice(1 if stride == 0 else None) for stride in strides)
    result = tensor.new_empty_strided(shape, strides)
    result[repeated].copy_(tensor[repeated])
    return result


def require_spec(
    tensor: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    """Return a tensor with the traced strides and dtype, or raise if it has another shape.

    Native code reads the tensor with no check of its own, so this call keeps it inside the tensor's memory.
    """
    if tensor.shape != shape:
        raise OpcostError(f"an operator gave shape {tuple(tensor.shape)}, where its fake kernel gave {shape}")
    if tensor.dtype is not dtype or not has_plain_memory(tensor):
        tensor = tensor.to(dtype, copy=True)
    return require_strides(tensor, shape, strides)


def cached_arange(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return `torch.arange(length)`. Short ones are shared between calls, so don't write to one."""
    # A CUDA graph would keep reading a shared tensor after the cache has freed it.
    is_captured = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    if is_captured or intercepted() or length > _MAX_CACHED_ARANGE:
        return _arange(length, dtype, device)
    return _shared_arange(length, dtype, device)


@lru_cache(maxsize=16)
def _shared_arange(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return _arange(length, dtype, device)


def _arange(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    positions = torch.arange(length, dtype=dtype, device=device)
    setattr(positions, IS_POSITIONS, True)
    return positions


def run_in_place(
    kernel: Kernel, operands: list[Tensor], written: dict[int, Tensor], elementwise: bool
) -> TensorSequence:
    """Run a kernel that needs no gradient, some of whose outputs are the new values of existing tensors.

    The kernel writes straight into those tensors where that is safe. Otherwise its outputs are copied there.

    Args:
        kernel: The kernel to run.
        operands: The kernel's inputs.
        written: The tensors to change, by the positions of their outputs.
        elementwise: Whether the kernel reads each element of a target only to compute that same element.
    """
    in_place = (
        elementwise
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
    results = kernel(operands)
    for position, target in written.items():
        target.copy_(results[position])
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
        reach = max(reach, end)
        if is_written:
            written_reach = max(written_reach, end)
    return False


class OverlapCheck:
    """Does `may_overlap` for one graph. Tensors that lie where they did in its latest call pass at once."""

    def __init__(self) -> None:
        self._apart: object = None

    def __call__(self, written: TensorSequence, others: TensorSequence, *symbols: float) -> bool:
        """`symbols` are the values that decide all the tensors' sizes and strides."""
        places = symbols, list(map(Tensor.data_ptr, written)), list(map(Tensor.data_ptr, others))
        if places != self._apart:
            if may_overlap(written, others):
                return True
            self._apart = places
        return False


def start_writing(targets: list[Tensor]) -> bool:
    """Tell autograd that native code is about to change these tensors, or return False if torch has to."""
    if not all(map(_is_writable, targets)):
        return False
    torch.autograd.graph.increment_version(targets)
    return True
