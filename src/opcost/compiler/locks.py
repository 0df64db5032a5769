"""This module makes locks that survive a fork, such as the one that starts a data loader's workers."""

from __future__ import annotations

import os
import threading


def fork_safe_lock() -> threading.Lock:
    """Return a lock that `os.fork` waits for, so that a child never inherits it locked by a lost thread."""
    lock = threading.Lock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
