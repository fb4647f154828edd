"""Gives warnings as from the program's own line, and raises those that the filters make errors."""

from __future__ import annotations

import sys
import types
import warnings
from collections.abc import Callable
from typing import Any

from thunder_core.ir.saved_forms import ByPath
from thunder_python_frontend import private
from thunder_python_frontend.bytecode.twins import program_frames
from thunder_python_frontend.codegen.operands import Pinned
from thunder_python_frontend.codegen.sources import Call
from thunder_python_frontend.files import is_library_file
from thunder_python_frontend.semantics.plain_values import plain
from thunder_python_frontend.state.tracing import TracingState
from thunder_python_frontend.values import has_type

# All on one line, so that the line that it runs on is its first.
_RELAY = (lambda function, args, kwargs: function(*args, **kwargs)).__code__


def make_relay(filename: str, name: str, lineno: int, namespace: dict[str, Any]) -> Callable[..., Any]:
    """Make a function that passes a call on from this line, since warnings and log records name their caller's."""
    return types.FunctionType(_RELAY.replace(co_filename=filename, co_name=name, co_firstlineno=lineno), namespace)


def relay_from(frame: types.FrameType) -> Pinned:
    """Give the epilogue's `relay(function, args, kwargs)`, which calls as from the present line of `frame`."""
    place = frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno
    finder = make_relay, *place, ByPath(frame.f_globals)
    return Pinned(make_relay(*place, frame.f_globals), "as_from_the_program", finder)


def is_error(message: str | None, category: type, module: str, line: int, filters: Any = None) -> bool:
    """Whether `warnings.warn` would raise. A message that is not known yet may match any pattern."""
    if filters is None:
        filters = private.warning_filters()
    for action, pattern, kind, modules, lineno in filters:
        is_here = modules is None or (modules == module if isinstance(modules, str) else modules.match(module))
        matches = pattern is None or (action == "error" if message is None else pattern.match(message))
        if is_here and lineno in (0, line) and matches and issubclass(category, kind):
            return bool(action == "error")
    return False


def raise_if_error(state: TracingState, frame: types.FrameType, message: Any, category: Any) -> None:
    """Raise a warning that the filters make an error. That happens while tracing, since the program may catch it."""
    is_instance = has_type(message, Warning)
    category = type(message) if is_instance else category or UserWarning
    if not has_type(category, type) or not issubclass(category, Warning):
        raise TypeError(f"category must be a Warning subclass, not {type(category).__name__!r}")
    wording = state.call(str, (message,), {})
    about = wording if type(wording) is str else None, category, frame.f_globals.get("__name__", ""), frame.f_lineno
    if state.effects.has_changed_warning_filters:
        raises = is_error(*about, plain(state, state.call(getattr, (warnings, "filters"), {})))
    else:
        raises = state.externals.guarded_call(is_error, about, {})
    if raises and type(wording) is not str:
        state.fall_back("it gives a warning that may be an error, with a text that depends on data")
    if raises:
        raise message if is_instance else category(wording)


def _users_frame(state: TracingState) -> types.FrameType:
    frames = program_frames() or [sys._getframe()]
    return next((frame for frame in frames if not is_library_file(frame.f_code.co_filename)), frames[0])


def warn_now(state: TracingState, message: str, category: type[Warning]) -> None:
    """Give a warning once, while tracing."""
    relay_from(_users_frame(state)).target(warnings.warn, (message, category), {})


def warn_for_operator(state: TracingState, message: str, category: type[Warning]) -> None:
    """Have the epilogue give an operator's warning. It is no effect of the program's own, so no sharp edge."""
    frame = _users_frame(state)
    raise_if_error(state, frame, message, category)
    statement = Call(relay_from(frame), (warnings.warn, (message, category), {}))
    state.effects.log.append((statement, state.cursor.location))
