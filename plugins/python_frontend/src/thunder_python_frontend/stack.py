"""Room for the tracer's own frames, which come between those of the program."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from thunder_core.locks import ForkSafeLock

_LIMIT_WHILE_TRACING = 3000

_lock = ForkSafeLock()
_outer_limits: list[int] = []  # one for each trace in progress, in any thread


def recursion_limit() -> int:
    """The limit that the user has set."""
    return next(iter(_outer_limits), None) or sys.getrecursionlimit()


@contextlib.contextmanager
def deeper_stack() -> Iterator[None]:
    """The limit is one for all threads, so the last to finish tracing puts it back."""
    with _lock:
        _outer_limits.append(recursion_limit())
        sys.setrecursionlimit(max(_outer_limits[0], _LIMIT_WHILE_TRACING))
    try:
        yield
    finally:
        with _lock:
            limit = _outer_limits.pop()
            if not _outer_limits:
                sys.setrecursionlimit(limit)
