"""Reading private state of process groups and DTensor."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import Any

import torch.distributed as dist

_PLANNER = os.path.join("distributed", "tensor", "_sharding_prop.py")


def group_of(handle: Any) -> dist.ProcessGroup:
    """Return the process group that a collective operator was given, either by name or as a boxed object."""
    if isinstance(handle, str):
        return dist.distributed_c10d._resolve_process_group(handle)  # type: ignore[attr-defined, arg-type]
    return handle if isinstance(handle, dist.ProcessGroup) else dist.ProcessGroup.unbox(handle)


def is_planning_shards() -> bool:
    """Return whether DTensor is running an operator on fake tensors only to infer its result's shape.

    Only the call stack shows this, since a model with no weights runs on fake or meta tensors anyway.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not frame.f_code.co_filename.endswith(_PLANNER):
        frame = frame.f_back
    return frame is not None
