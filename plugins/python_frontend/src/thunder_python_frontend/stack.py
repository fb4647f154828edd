"""Raises the recursion limit while tracing, since the tracer's own frames come between those of the program."""

from __future__ import annotations

import sys

from thunder_core.locks import ForkSafeLock

_LIMIT_WHILE_TRACING = 3000

_lock = ForkSafeLock()
_outer_limits: dict[int, int] = {}  # by the id of each trace in progress, in any thread


def recursion_limit() -> int:
    """Give the limit that the user has set."""
    return next(iter(list(_outer_limits.values())), None) or sys.getrecursionlimit()


def make_room(owner: object) -> None:
    """Raise the limit for the tracing `owner`."""
    with _lock.held:
        limit = _outer_limits[id(owner)] = recursion_limit()
        sys.setrecursionlimit(max(limit, _LIMIT_WHILE_TRACING))


def give_room_back(owner: object) -> None:
    """End the claim of `owner`. All threads share one limit, so the last to finish puts it back."""
    with _lock.held:
        if list(_outer_limits) == [id(owner)]:
            sys.setrecursionlimit(_outer_limits[id(owner)])
        _outer_limits.pop(id(owner), None)
