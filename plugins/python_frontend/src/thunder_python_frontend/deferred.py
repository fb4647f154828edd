"""Output that the epilogue repeats: `print`, warnings and logging."""

from __future__ import annotations

import sys
import types
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from thunder_python_frontend import text
from thunder_python_frontend.files import is_library_file
from thunder_python_frontend.values import RUN_TIME_NUMBERS, Identity, Text, has_type, is_array, is_immutable_class

if TYPE_CHECKING:
    from thunder_python_frontend.tracer import Tracing

# All on one line, so that the line that it runs on is its first.
_RELAY = (lambda function, args, kwargs: function(*args, **kwargs)).__code__
_RELAYED = "{0}({1}, {2}, {3})"
_CHANGED_FILTERS = ("changed warning filters",)
_FORMATTED_LATER = (torch.Tensor, Text, Identity, type, int, float, str, dict, BaseException, *RUN_TIME_NUMBERS)


def _frozen(tracing: Tracing, value: Any) -> Any:
    """The value as it is now. The epilogue replays writes in order, so an outside object needs no copy."""

    def leaf(item: Any) -> Any:
        if has_type(item, torch.Tensor):
            return tracing.snapshot(item)
        return tracing.arrays.snapshot(item) if is_array(item) and tracing.outside.known(item) is None else item

    return text.copy_containers(tracing, value, leaf)


def _relay(frame: types.FrameType) -> Callable[..., Any]:
    """Warnings and log records name the line of their caller, so the call is made from a frame that has that line."""
    code = frame.f_code
    relay = _RELAY.replace(co_filename=code.co_filename, co_name=code.co_name, co_firstlineno=frame.f_lineno)
    return types.FunctionType(relay, frame.f_globals)


def _defer_from(tracing: Tracing, frame: types.FrameType, function: Any, args: Any, kwargs: Any) -> None:
    caller = tracing.outside.pin(_relay(frame), "as_from_the_program").value
    tracing.log_write("the output", _RELAYED, caller, function, *_frozen(tracing, (args, kwargs)))


def _print(tracing: Tracing, *values: Any, **options: Any) -> None:
    strings = tuple(text.convert(tracing, value, "s") for value in values)
    tracing.log_write("the output", "{0}(*{1}, **{2})" if options else "{0}(*{1})", print, strings, options)


def is_error(message: str | None, category: type, module: str, line: int, filters: Any = None) -> bool:
    """Whether `warnings.warn` would raise. A message that is not known yet may match any pattern."""
    for action, pattern, kind, modules, lineno in warnings.filters if filters is None else filters:
        is_here = modules is None or (modules == module if isinstance(modules, str) else modules.match(module))
        matches = pattern is None or (action == "error" if message is None else pattern.match(message))
        if is_here and lineno in (0, line) and matches and issubclass(category, kind):
            return bool(action == "error")
    return False


def _raise_if_error(tracing: Tracing, frame: types.FrameType, message: Any, category: Any) -> None:
    """A warning that the filters make an error ends the program where it is given, and the program may catch it."""
    is_instance = has_type(message, Warning)
    category = type(message) if is_instance else category or UserWarning
    if not has_type(category, type) or not issubclass(category, Warning):
        raise TypeError(f"category must be a Warning subclass, not {type(category).__name__!r}")
    wording = tracing.convert_value(message, "s")
    about = wording if type(wording) is str else None, category, frame.f_globals.get("__name__", ""), frame.f_lineno
    if _CHANGED_FILTERS in tracing.guarded:
        raises = is_error(*about, tracing.plain(tracing.get_attribute(warnings, "filters")))
    else:
        raises = tracing.outside.ambient(is_error, about, {})
    if raises and type(wording) is not str:
        tracing.refuse("it gives a warning that may be an error, with a text that depends on data")
    if raises:
        raise message if is_instance else category(wording)


def _warn(tracing: Tracing, message: Any, category: Any = None, stacklevel: int = 1, *_: Any, **__: Any) -> None:
    frames = tracing.program_frames()
    frame = frames[min(max(stacklevel, 1), len(frames)) - 1]
    _raise_if_error(tracing, frame, message, category)
    _defer_from(tracing, frame, warnings.warn, (message, category), {})


def _users_frame(tracing: Tracing) -> types.FrameType:
    frames = tracing.program_frames() or [sys._getframe()]
    return next((frame for frame in frames if not is_library_file(frame.f_code.co_filename)), frames[0])


def warn_now(tracing: Tracing, message: str, category: type[Warning]) -> None:
    _relay(_users_frame(tracing))(warnings.warn, (message, category), {})


def warn_for_operator(tracing: Tracing, message: str, category: type[Warning]) -> None:
    """It is no effect of the program's own, and so no sharp edge."""
    frame = _users_frame(tracing)
    _raise_if_error(tracing, frame, message, category)
    caller = tracing.outside.pin(_relay(frame), "as_from_the_program").value
    tracing.log.append((_RELAYED, (caller, warnings.warn, (message, category), {}), tracing.location))


def _as_formatted_now(tracing: Tracing, value: Any) -> Any:
    """An object that was made during the call is rebuilt as it is at the end, which may read differently."""

    def leaf(item: Any) -> Any:
        is_instance = not is_immutable_class(type(item)) and not has_type(item, _FORMATTED_LATER)
        return text.verbatim(tracing, item) if is_instance and tracing.outside.known(item) is None else item

    return text.copy_containers(tracing, value, leaf)


def log_record(function: Any, tracing: Tracing, /, *args: Any, stacklevel: int = 1, **kwargs: Any) -> None:
    if kwargs.get("exc_info") or kwargs.get("stack_info"):
        tracing.refuse("it logs a traceback")
    frames = tracing.program_frames()
    callers = [frame for frame in frames if frame.f_globals is not function.__globals__] or frames
    _defer_from(tracing, callers[min(stacklevel, len(callers)) - 1], function, _as_formatted_now(tracing, args), kwargs)


def models() -> dict[Any, Callable[..., Any]]:
    filters_changed = getattr(warnings, "_filters_mutated", None)

    def note_change(tracing: Tracing) -> None:
        tracing.first_time(*_CHANGED_FILTERS)
        tracing.log_write("the warning filters", "{0}()", filters_changed)

    # Item by item, because mypy infers a display's type by joining its values, in an order that varies between runs.
    table: dict[Any, Callable[..., Any]] = {}
    table[print] = _print
    table[warnings.warn] = _warn
    table[filters_changed] = note_change
    return table
