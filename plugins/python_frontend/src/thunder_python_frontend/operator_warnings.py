"""The warnings of PyTorch's operators. They are caught while tracing, and the epilogue gives them on every call."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any

import torch

from thunder_core import BoundSymbol, Tag
from thunder_core.pytree import tree_leaves, tree_map
from thunder_python_frontend import deferred, private

if TYPE_CHECKING:
    from thunder_python_frontend.tracer import Tracing

Caught = list[tuple[str, type[Warning]]]

_FROM_CPP = "(Triggered internally at"


class _Catcher:
    """Both the pattern and the category of a filter, which matches only on its own thread.

    `warnings.catch_warnings` would take the warnings of other threads too.
    """

    def __init__(self, only: Collection[str] | None) -> None:
        self.caught: Caught = []
        self.thread: int | None = threading.get_ident()
        self._only = only
        self._text = None

    def match(self, text: Any) -> bool:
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
    filters: Any = warnings.filters
    entry = "ignore", catcher, catcher, None, 0
    filters.insert(0, entry)
    try:
        yield catcher.caught
    finally:
        catcher.thread = None  # another thread may have copied the filters
        with contextlib.suppress(ValueError):
            filters.remove(entry)


def record(tracing: Tracing, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Have the recorder call an operator."""
    if tracing.first_time("warnings"):
        private.forget_shown_warnings()  # or one that has been shown would not come as far as the filters
    lines = tracing.recorder.trace.scope
    first = len(lines)
    with catching() as caught:
        result = tracing.recorder.call(function, args, kwargs)
    if not caught:
        return result
    recurring = _recurring(tracing, caught, function, args, kwargs, lines[first:])
    for message, category in caught:
        if not recurring and tracing.first_time("warning", message):
            deferred.warn_now(tracing, message, category)
    for message, category in recurring:
        tracing.first_time("warning", message)
        if any(map(str.isdigit, message.partition(_FROM_CPP)[0])):  # it may name sizes
            _fix_sizes(tracing, (args, kwargs))
        deferred.warn_for_operator(tracing, message, category)
    if recurring:
        lines[first:] = [_muted(line, {message for message, _ in recurring}) for line in lines[first:]]
    return result


def _recurring(
    tracing: Tracing, caught: Caught, function: Any, args: Any, kwargs: Any, lines: list[BoundSymbol]
) -> Caught:
    """PyTorch's C++ gives many warnings only once in a process. Running the operator again, on zeros, tells which."""
    of_python = [warning for warning in dict.fromkeys(caught) if _FROM_CPP not in warning[0]]
    if len(of_python) == len(set(caught)) or any(line.tags & {Tag.RANDOM, Tag.EFFECT} for line in lines):
        return of_python

    def stand_in(value: Any) -> Any:
        value = tracing.recorder.examples.real(value)
        return torch.zeros(value.shape, dtype=value.dtype, device=value.device) if torch.is_tensor(value) else value

    args, kwargs = tree_map(stand_in, (args, kwargs))
    with tracing.paused(), catching() as again, contextlib.suppress(Exception):
        function(*args, **kwargs)
    return of_python + [warning for warning in again if _FROM_CPP in warning[0]]


def _fix_sizes(tracing: Tracing, arguments: Any) -> None:
    for tensor in filter(tracing.recorder.knows, tree_leaves(arguments)):
        for size in tracing.recorder.proxy_of(tensor).shape:
            tracing.concrete(size)


def _muted(line: BoundSymbol, messages: Collection[str]) -> BoundSymbol:
    """If PyTorch runs the line, it must not give the warning a second time."""
    function: Callable[..., Any] | None = line.spelling or line.sym.python_impl
    if function is None or line.sym.executor is not None:
        return line

    def without_warning(*args: Any, **kwargs: Any) -> Any:
        with catching(messages):
            return function(*args, **kwargs)

    return line.replace(spelling=without_warning)
