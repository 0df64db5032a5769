"""Facts about process groups and DTensor that torch keeps to itself."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import Any

import torch.distributed as dist

_PLANNER = os.path.join("distributed", "tensor", "_sharding_prop.py")


def group_of(handle: Any) -> dist.ProcessGroup:
    """The process group that a collective operator was given, by name or as the dispatcher boxes it."""
    if isinstance(handle, str):
        return dist.distributed_c10d._resolve_process_group(handle)  # type: ignore[attr-defined, arg-type]
    return handle if isinstance(handle, dist.ProcessGroup) else dist.ProcessGroup.unbox(handle)


def is_planning_shards() -> bool:
    """Whether DTensor is trying an operator out on stand-ins of the global shapes, to learn its result's.

    Only the call stack tells: in a model with no weights, the stand-ins are no more fake than the rest.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not frame.f_code.co_filename.endswith(_PLANNER):
        frame = frame.f_back
    return frame is not None
