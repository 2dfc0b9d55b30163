"""Keeps a lock, and what it protects, consistent across `os.fork`."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable


def register_fork_lock(lock: threading.RLock, prepare: Callable[[], None] | None = None) -> None:
    """Acquire `lock` and call `prepare` before each fork. Both processes then release `lock`."""

    def before_fork() -> None:
        lock.acquire()
        if prepare:
            prepare()

    if hasattr(os, "register_at_fork"):  # Windows has no fork
        os.register_at_fork(
            before=before_fork, after_in_parent=lock.release, after_in_child=lock.release
        )
