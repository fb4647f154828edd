"""The builder that symbols record into. It is a context variable, since `a + b` takes no other argument."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from thunder_core.ir.builder import Builder
    from thunder_core.ir.trace import Trace

active_builder: ContextVar[Builder | None] = ContextVar("thunder_builder", default=None)


def is_tracing() -> bool:
    """Whether calling a symbol records a line now."""
    return active_builder.get() is not None


def current_builder() -> Builder:
    """The builder that symbols record into now. It raises if there is none."""
    builder = active_builder.get()
    if builder is None:
        raise RuntimeError("This works only while a program is traced: inside a jitted function, rule or transform")
    return builder


def current_trace() -> Trace:
    """The trace that lines are being recorded for. It raises if there is none."""
    return current_builder().trace
