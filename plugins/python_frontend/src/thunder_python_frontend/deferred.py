"""Output that the epilogue repeats: `print`, warnings and logging."""

from __future__ import annotations

import types
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from thunder_python_frontend import text
from thunder_python_frontend.values import has_type

if TYPE_CHECKING:
    from thunder_python_frontend.tracer import Tracing

# All on one line, so that the line that it runs on is its first.
_RELAY = (lambda function, args, kwargs: function(*args, **kwargs)).__code__


def _frozen(tracing: Tracing, value: Any) -> Any:
    """The value as it is now. The epilogue replays writes in order, so an outside object needs no copy."""
    return text.copy_containers(tracing, value, lambda x: tracing.snapshot(x) if has_type(x, torch.Tensor) else x)


def _defer_from(tracing: Tracing, frame: types.FrameType, function: Any, args: Any, kwargs: Any) -> None:
    """Warnings and log records name the line of their caller, so the call is made from a frame that has that line."""
    code = frame.f_code
    relay = _RELAY.replace(co_filename=code.co_filename, co_name=code.co_name, co_firstlineno=frame.f_lineno)
    caller = tracing.outside.pin(types.FunctionType(relay, frame.f_globals), "as_from_the_program").value
    tracing.log_write("the output", "{0}({1}, {2}, {3})", caller, function, *_frozen(tracing, (args, kwargs)))


def _print(tracing: Tracing, *values: Any, **options: Any) -> None:
    strings = tuple(text.convert(tracing, value, "s") for value in values)
    tracing.log_write("the output", "{0}(*{1}, **{2})" if options else "{0}(*{1})", print, strings, options)


def _warn(tracing: Tracing, message: Any, category: Any = None, stacklevel: int = 1, *_: Any, **__: Any) -> None:
    frames = tracing.program_frames()
    _defer_from(tracing, frames[min(max(stacklevel, 1), len(frames)) - 1], warnings.warn, (message, category), {})


def log_record(function: Any, tracing: Tracing, /, *args: Any, stacklevel: int = 1, **kwargs: Any) -> None:
    if kwargs.get("exc_info") or kwargs.get("stack_info"):
        tracing.refuse("it logs a traceback")
    frames = tracing.program_frames()
    callers = [frame for frame in frames if frame.f_globals is not function.__globals__] or frames
    _defer_from(tracing, callers[min(stacklevel, len(callers)) - 1], function, args, kwargs)


def models() -> dict[Any, Callable[..., Any]]:
    filters_changed = getattr(warnings, "_filters_mutated", None)

    def note_change(tracing: Tracing) -> None:
        tracing.log_write("the warning filters", "{0}()", filters_changed)

    # Item by item, because mypy infers a display's type by joining its values, in an order that varies between runs.
    table: dict[Any, Callable[..., Any]] = {}
    table[print] = _print
    table[warnings.warn] = _warn
    table[filters_changed] = note_change
    return table
