"""Locks that survive a fork, such as the one that starts a data loader's workers."""

from __future__ import annotations

import os
import threading


def fork_safe_lock() -> threading.Lock:
    """A fork waits for it. A child would otherwise inherit it locked, by a thread that the child lacks."""
    lock = threading.Lock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
