"""The error and the warning for generated code that a system can't load. Callers then give torch's result."""

from __future__ import annotations

import warnings

import torch

from opcost.errors import OpcostError

_warned: dict[str, object] = {}  # By type of device.


class LoadError(OpcostError):
    """Generated code can't be loaded on this system. Nothing of it has run."""


def warn_once(device: torch.device, reason: object) -> None:
    """Say that torch's operators run in place of kernels, once for each type of device."""
    if _warned.setdefault(device.type, ticket := object()) is ticket:
        message = f"opcost's kernels don't run on {device}, so torch's operators will: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
