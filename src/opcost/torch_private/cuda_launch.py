"""The cheap forms of what a CUDA launch needs from torch.

`torch.cuda.device`, `torch.cuda.current_stream` and `torch.empty_strided` each take microseconds, which is as
long as a small kernel runs. These are the C functions that Inductor's generated code calls in their place.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C

set_device: Callable[[int], int] = torch.cuda._exchange_device
"""Make the device of this index current, and return the previous index. A negative index is ignored."""
restore_device: Callable[[int], int] = torch.cuda._maybe_exchange_device
"""Undo `set_device`, without making a context on a device that has none."""
current_stream: Callable[[int], int] = getattr(_C, "_cuda_getCurrentRawStream", lambda index: 0)
"""The handle of a device's current stream. A build of torch with no CUDA has no streams."""
empty_cuda: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]
empty_cuda = _C._dynamo.guards._empty_strided_cuda
"""`torch.empty_strided` on the current device, without the dispatcher."""
