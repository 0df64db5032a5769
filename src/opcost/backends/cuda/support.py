"""Find out whether kernels can run on a CUDA device."""

from __future__ import annotations

from functools import cache

import torch

from opcost.backends.cuda.source import NAME, TritonSource
from opcost.backends.fallback import LoadError

OLDEST = (8, 0)
_PROBE = TritonSource(f"def {NAME}(t0):\n    tl.store(t0, 0.0)\n", (("t0", "*fp32"),), (), warps=1)


@cache
def obstacle(device: torch.device) -> str | None:
    """Return the reason why no kernel can run on a device, or None if kernels can."""
    if torch.version.hip:
        return "they are written for NVIDIA GPUs"
    try:
        from opcost.backends.cuda.toolchain import load
    except ImportError as error:
        return f"Triton can't be imported ({error})"
    try:
        capability = torch.cuda.get_device_capability(device)
    except Exception as error:  # A fake tensor may name a device that isn't there.
        return f"torch can't reach this GPU ({error})"
    if capability < OLDEST:
        return "Triton needs compute capability {}.{}, and this GPU has {}.{}".format(*OLDEST, *capability)
    try:
        # Loading shows that Triton knows this GPU and its driver, and finds a C compiler for its launcher.
        load(_PROBE, (True,), 1, device)
    except LoadError as error:
        return str(error)
    return None
