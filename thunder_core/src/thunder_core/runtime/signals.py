"""Exceptions that a signal's handler raises, such as a timeout. They are no fault of the code that they interrupt."""

from __future__ import annotations

import functools
import signal
import traceback
from types import CodeType
from typing import Any


def comes_from_a_signal(error: BaseException) -> bool:
    """Whether a signal's handler raised this exception."""
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def _code_of(handler: Any) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(getattr(handler, "__call__", None), "__code__", None)  # noqa: B004
