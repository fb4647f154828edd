"""A lock for work that takes long enough for another thread to fork in the middle of it."""

from __future__ import annotations

import os
import threading
import weakref


class ForkSafeLock:
    """Reentrant. A child has only the thread that forked, so what any other held is free there."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def acquire(self, blocking: bool = True) -> bool:
        return self._lock.acquire(blocking)

    def release(self) -> None:
        self._lock.release()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def _free_if_orphaned(self) -> None:
        if self.acquire(blocking=False):
            self.release()
        else:
            self._lock = threading.RLock()


_locks: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()


def _free_orphaned_locks() -> None:
    for lock in list(_locks):
        lock._free_if_orphaned()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_orphaned_locks)
