"""Traces, and the context in which symbols record into one."""

from thunder_core import Trace, from_trace, is_tracing, tracectx
from thunder_core import Trace as TraceCtx
from thunder_core.ir.context import get_tracectx

__all__ = ["Trace", "TraceCtx", "from_trace", "get_tracectx", "is_tracing", "tracectx"]
