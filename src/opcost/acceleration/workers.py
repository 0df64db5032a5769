"""Keeping torch's threads usable in a forked process.

A fork copies OpenMP's record of its thread pool, but not the threads, and the child's first parallel operator
waits for them for ever. So the pool is ended before each fork. Each process starts a new one when needed.
"""

from __future__ import annotations

import ctypes
import os
import sys
from pathlib import Path

import torch

_SOFT_PAUSE = 1  # `omp_pause_soft`, which keeps the settings.
_FORKED_WITHOUT_EXEC = 0x40  # Linux's `PF_FORKNOEXEC`.


def _was_forked() -> bool:
    try:
        status = Path("/proc/self/stat").read_bytes()
    except OSError:
        return False
    flags = status.rpartition(b")")[2].split()[6]
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


class _Pool:
    """torch's thread pool. Only GNU's OpenMP, which torch uses on Linux, doesn't see to a fork by itself."""

    def __init__(self) -> None:
        self._may_be_lost = False
        """Whether an earlier fork may have taken the threads, so that ending them would hang too."""
        if sys.platform == "linux":
            self._may_be_lost = _was_forked()
            os.register_at_fork(before=self._end)

    def note_use(self) -> None:
        """Note that a model has just run, which on several threads shows that the pool works."""
        if torch.get_num_threads() > 1:
            self._may_be_lost = False

    def _end(self) -> None:
        pause = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
        if pause and not self._may_be_lost:
            pause(_SOFT_PAUSE)


pool = _Pool()
