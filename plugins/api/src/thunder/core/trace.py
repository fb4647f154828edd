"""Traces, and the context in which symbols record into one."""

from thunder_core import Trace, current_trace, from_trace, is_tracing, tracectx
from thunder_core import Trace as TraceCtx

__all__ = ["Trace", "TraceCtx", "from_trace", "get_tracectx", "is_tracing", "tracectx"]


def get_tracectx() -> Trace | None:
    """The trace that symbols record for now, if there is one."""
    return current_trace() if is_tracing() else None
