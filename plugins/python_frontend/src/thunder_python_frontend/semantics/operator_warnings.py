"""Catches the warnings of PyTorch's operators while tracing, so that the epilogue can give them on every call."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import attrs
import torch

from thunder_core import BoundSymbol, Tag
from thunder_core.pytree import tree_leaves, tree_map
from thunder_python_frontend import private
from thunder_python_frontend.semantics import warning_calls
from thunder_python_frontend.semantics.plain_values import concrete
from thunder_python_frontend.state.cursor import not_tracing
from thunder_python_frontend.state.tracing import TracingState

Caught = list[tuple[str, type[Warning]]]

_FROM_CPP = "(Triggered internally at"


class _Catcher:
    """Collects one thread's warnings, by acting as both the pattern and the category of a filter.

    `warnings.catch_warnings` would take the warnings of other threads too.
    """

    def __init__(self, only: Collection[str] | None) -> None:
        self.caught: Caught = []
        self.thread: int | None = threading.get_ident()
        self._only = only
        self._text = None

    def match(self, text: Any) -> bool:
        """Say whether to catch a warning with this text, as a filter's pattern would."""
        if threading.get_ident() != self.thread:
            return False
        self._text = text if self._only is None or text in self._only else None
        return self._text is not None

    def __subclasscheck__(self, category: type[Warning]) -> bool:
        if threading.get_ident() == self.thread and self._text is not None:
            self.caught.append((self._text, category))
        return True


@contextlib.contextmanager
def catching(only: Collection[str] | None = None) -> Iterator[Caught]:
    """Keep this thread's warnings from being shown or raised: all, or `only` those with these texts."""
    catcher = _Catcher(only)
    filters = private.warning_filters()
    entry = "ignore", catcher, catcher, None, 0
    filters.insert(0, entry)
    try:
        yield catcher.caught
    finally:
        catcher.thread = None  # another thread may have copied the filters
        with contextlib.suppress(ValueError):
            filters.remove(entry)


def record(state: TracingState, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Have the recorder call an operator, and deal with the warnings that it gives."""
    if state.first_time("warnings"):
        private.forget_shown_warnings()  # or one that has been shown would not come as far as the filters
    lines = state.recorder.builder.lines
    first = len(lines)
    with catching() as caught:
        result = state.recorder.call(function, args, kwargs)
    if state.modes.flags.changed:
        lines[first:] = map(state.modes.flags.applied_to, lines[first:])
    if not caught:
        return result
    recurring = _recurring(state, caught, function, args, kwargs, lines[first:])
    if not recurring:
        for message, category in caught:
            if state.first_time("warning", message):
                warning_calls.warn_now(state, message, category)
        return result
    for message, category in recurring:
        state.first_time("warning", message)
        if any(map(str.isdigit, message.partition(_FROM_CPP)[0])):  # it may name sizes
            _fix_sizes(state, (args, kwargs))
        warning_calls.warn_for_operator(state, message, category)
    lines[first:] = [_muted(line, {message for message, _ in recurring}) for line in lines[first:]]
    return result


def _recurring(
    state: TracingState,
    caught: Caught,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    lines: list[BoundSymbol],
) -> Caught:
    """Find the warnings that every call would give. C++ gives many only once, so the operator runs again on zeros."""
    of_python = [warning for warning in dict.fromkeys(caught) if _FROM_CPP not in warning[0]]
    if len(of_python) == len(set(caught)) or any(line.tags & {Tag.RANDOM, Tag.EFFECT} for line in lines):
        return of_python

    def stand_in(value: object) -> Any:
        value = state.recorder.examples.real(value)
        return torch.zeros(value.shape, dtype=value.dtype, device=value.device) if torch.is_tensor(value) else value

    args, kwargs = tree_map(stand_in, (args, kwargs))
    with not_tracing(), catching() as again, contextlib.suppress(Exception):
        function(*args, **kwargs)
    return of_python + [warning for warning in again if _FROM_CPP in warning[0]]


def _fix_sizes(state: TracingState, arguments: Any) -> None:
    for tensor in filter(state.recorder.knows, tree_leaves(arguments)):
        for size in state.recorder.proxy_of(tensor).shape:
            concrete(state, size)


@attrs.frozen
class WithoutWarnings:
    """Calls a function, and drops the warnings with these texts."""

    function: Callable[..., Any]
    messages: frozenset[str]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with catching(self.messages):
            return self.function(*args, **kwargs)


def _muted(line: BoundSymbol, messages: Collection[str]) -> BoundSymbol:
    """Keep a line from giving these warnings a second time, if PyTorch runs it."""
    function: Callable[..., Any] | None = line.spelling or line.sym.python_impl
    if function is None or line.sym.executor is not None:
        return line
    return line.replace(spelling=WithoutWarnings(function, frozenset(messages)))
