"""Handlers for `print`, warnings and logging, all of which the epilogue repeats."""

from __future__ import annotations

import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_python_frontend import private
from thunder_python_frontend.bytecode.twins import program_frames
from thunder_python_frontend.codegen.sources import Call
from thunder_python_frontend.codegen.statements import Live
from thunder_python_frontend.handlers import Handlers
from thunder_python_frontend.semantics import tensors, text, warning_calls
from thunder_python_frontend.semantics.plain_values import copy_containers
from thunder_python_frontend.state.tracing import TracingState
from thunder_python_frontend.values import (
    RUN_TIME_NUMBERS,
    Address,
    DeferredText,
    has_type,
    is_array,
    is_immutable_class,
)

_FORMATTED_LATER = (torch.Tensor, DeferredText, Address, type, int, float, str, dict, BaseException, *RUN_TIME_NUMBERS)


def _frozen(state: TracingState, value: Any) -> Any:
    """Copy a value as it is now. The epilogue replays writes in order, so an external object needs no copy."""

    def leaf(item: Any) -> Any:
        if has_type(item, torch.Tensor):
            return tensors.snapshot(state, item)
        return state.arrays.snapshot(item) if is_array(item) and state.externals.find(item) is None else item

    return copy_containers(state, value, leaf)


def _defer_from(
    state: TracingState,
    frame: types.FrameType,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> None:
    args, kwargs = _frozen(state, (args, kwargs))
    call = Call(warning_calls.relay_from(frame), (Live(function), Live(args), Live(kwargs)))
    state.effects.log_write("the output", call)


def _print(state: TracingState, *values: Any, **options: Any) -> None:
    strings = tuple(text.convert(state, value, "s") for value in values)
    state.effects.log_write("the output", Call(print, Live(strings), Live(options) if options else None))


def _warn(state: TracingState, message: Any, category: Any = None, stacklevel: int = 1, *_: Any, **__: Any) -> None:
    frames = program_frames()
    frame = frames[min(max(stacklevel, 1), len(frames)) - 1]
    warning_calls.raise_if_error(state, frame, message, category)
    _defer_from(state, frame, warnings.warn, (message, category), {})


def _as_formatted_now(state: TracingState, value: object) -> Any:
    """Format now the objects that were made during the call, since the epilogue has them only in their final state."""

    def leaf(item: object) -> Any:
        is_instance = not is_immutable_class(type(item)) and not has_type(item, _FORMATTED_LATER)
        return text.verbatim(state, item) if is_instance and state.externals.find(item) is None else item

    return copy_containers(state, value, leaf)


def log_record(
    function: Callable[..., Any], state: TracingState, /, *args: Any, stacklevel: int = 1, **kwargs: Any
) -> None:
    """Stand for `Logger._log`: have the epilogue log the record, as from the program's line."""
    if kwargs.get("exc_info") or kwargs.get("stack_info"):
        state.fall_back("it logs a traceback")
    frames = program_frames()
    callers = [frame for frame in frames if frame.f_globals is not function.__globals__] or frames
    _defer_from(state, callers[min(stacklevel, len(callers)) - 1], function, _as_formatted_now(state, args), kwargs)


def handlers() -> Handlers:
    """Give the handlers of this module."""

    def note_change(state: TracingState) -> None:
        state.effects.has_changed_warning_filters = True
        state.effects.log_write("the warning filters", Call(private.forget_shown_warnings))

    # Item by item, because mypy infers a display's type by joining its values, in an order that varies between runs.
    table: Handlers = {}
    table[print] = _print
    table[warnings.warn] = _warn
    table[private.note_changed_filters] = note_change
    for function in private.WARNINGS_LOCKING:
        table[function] = lambda state: None  # the program changes a copy of the filters, which no other thread sees
    return table
