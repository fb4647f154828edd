"""A lock for work that takes long enough for another thread to fork in the middle of it."""

from __future__ import annotations

import os
import threading
import weakref

__all__ = [
    "ForkSafeLock",
]  # fmt: skip


class ForkSafeLock:
    """A reentrant lock that is free in a forked child, which has none of the other threads.

    `with lock.held:` goes straight to the native lock, so Ctrl-C cannot come between the block and the release.
    """

    def __init__(self) -> None:
        self.held = threading.RLock()
        _locks.add(self)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ForkSafeLock, ()


_locks: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()


def _free_orphaned_locks() -> None:
    for lock in list(_locks):
        if lock.held.acquire(blocking=False):
            lock.held.release()
        else:
            lock.held = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_orphaned_locks)
