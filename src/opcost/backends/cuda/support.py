"""Whether kernels can run on a CUDA device."""

from __future__ import annotations

import threading
import warnings
from functools import cache

import torch

from opcost.backends.cuda.source import NAME, Source

OLDEST = (8, 0)
_PROBE = Source(f"def {NAME}(t0):\n    tl.store(t0, 0.0)\n", (("t0", "*fp32"),), (), warps=1)
_warned: set[str] = set()
_asking = threading.Lock()


@cache
def obstacle(device: torch.device) -> str | None:
    """Why they can't, if they can't."""
    if torch.version.hip:
        return "they are written for NVIDIA GPUs"
    try:
        from opcost.backends.cuda.toolchain import load
    except ImportError as error:
        return f"Triton can't be imported ({error})"
    try:
        if (capability := torch.cuda.get_device_capability(device)) < OLDEST:
            return "Triton needs compute capability {}.{}, and this GPU has {}.{}".format(
                *OLDEST, *capability
            )
        # Loading shows that Triton knows this GPU and its driver, and finds a C compiler for its launcher.
        load(_PROBE, (True,), 1, device)
    except Exception as error:
        return f"Triton can't build for this GPU ({type(error).__name__}: {error})"
    return None


def usable(device: torch.device) -> bool:
    """It warns once for each obstacle, however many devices share it."""
    with _asking:
        reason = obstacle(device)
        if reason and reason not in _warned:
            _warned.add(reason)
            message = f"opcost's kernels don't run on {device}, so torch's operators will: {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return reason is None
