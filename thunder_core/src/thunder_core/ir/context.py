"""The trace that symbols record into."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from thunder_core.ir.trace import Trace

__all__ = [
    "get_tracectx",
]  # fmt: skip

_current: ContextVar[Trace | None] = ContextVar("thunder_trace", default=None)

get_tracectx = _current.get


def is_tracing() -> bool:
    return _current.get() is not None


def current_trace() -> Trace:
    trace = _current.get()
    if trace is None:
        raise RuntimeError("This works only while a program is traced: inside a jitted function, rule or transform")
    return trace


@contextlib.contextmanager
def tracectx(trace: Trace | None) -> Iterator[None]:
    """Record calls of symbols into `trace`; with `None`, run them on real tensors."""
    token = _current.set(trace)
    try:
        yield
    finally:
        _current.reset(token)
