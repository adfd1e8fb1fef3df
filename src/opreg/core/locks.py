"""Locks that a forked child finds free."""

from __future__ import annotations

import os
import sys
import threading


def fork_safe_lock() -> threading.RLock:
    """A re-entrant lock, for a module to keep. A fork waits for it, so that what it guards is whole
    in the child.

    A fork takes these newest first. So hold a module's own only while taking those of modules that
    it imports.
    """
    lock = threading.RLock()
    if sys.platform != "win32":
        free = lock.release
        os.register_at_fork(before=lock.acquire, after_in_parent=free, after_in_child=free)
    return lock
