"""Runs a finished trace so that a profiler sees each of its calls.

A trace's function has no hook in it. While something watches, a twin of that function runs in its place.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch

from thunder_core.ir.functions import TWIN
from thunder_core.ir.symbol import BoundSymbol
from thunder_core.ir.trace import Trace
from thunder_core.private import IS_PROFILING, profiler_state

__all__ = ["Watcher", "is_watched", "runs_eagerly", "watched", "watching"]

_MOST_IN_A_LABEL = 8


class Watcher:
    """Sees one thread's calls of jitted functions, and the calls that their traces make."""

    def bypasses(self) -> bool:
        """Whether a jitted function that is being called is to run as its original."""
        return False

    def run_function(self, compiler: Any, run: Callable[[], Any]) -> Any:
        """Make the call of a jitted function, given its `Compiler`."""
        return run()

    def run_line(
        self, trace: Trace, line: BoundSymbol, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Make the call of one line. Lines that only make views are not shown to it."""
        return function(*args, **kwargs)


watchers: dict[int, Watcher] = {}  # by thread


@contextlib.contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Have a watcher see this thread's calls. Backward passes stay on this thread meanwhile."""
    thread = threading.get_ident()
    if thread in watchers:
        raise RuntimeError("This thread is being profiled already")
    watchers[thread] = watcher
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        del watchers[thread]


def current_watcher() -> Watcher | None:
    """This thread's watcher."""
    return watchers.get(threading.get_ident())


def is_watched() -> bool:
    """Whether any thread has a watcher, or one of PyTorch's profilers is on."""
    return bool(watchers or profiler_state[IS_PROFILING])


def runs_eagerly() -> bool:
    """Whether this thread's watcher wants the originals to run, in place of what was compiled from them."""
    watcher = current_watcher()
    return watcher is not None and watcher.bypasses()


def watched(function: Callable[..., Any], trace: Trace) -> Callable[..., Any]:
    """The twin of the function that `trace` prints. It reports each call to the watcher, or else to PyTorch."""
    twin: Callable[..., Any] | None = vars(function).get(TWIN)
    if twin is None:
        twin = vars(function).setdefault(TWIN, _reporting(trace, trace).python_callable())
    return twin


def _reporting(trace: Trace, whole: Trace) -> Trace:
    def report(line: BoundSymbol) -> BoundSymbol:
        sym = line.sym
        if sym.executor is None or sym.python_impl is None or line.is_view:
            return line
        call = functools.partial(_call, whole, line, label_of(line))
        printer = sym.python_printer if sym.module is None else None  # a library's function may print as an operator
        return line.replace(sym=attrs.evolve(sym, python_impl=call, module=None, python_printer=printer))

    tail = trace.frame.tail
    frame = trace.frame if tail is None else attrs.evolve(trace.frame, tail=_reporting(tail, whole))
    return attrs.evolve(trace, bound_symbols=list(map(report, trace.bound_symbols)), frame=frame)


def _call(trace: Trace, line: BoundSymbol, label: str, /, *args: Any, **kwargs: Any) -> Any:
    function = line.sym.python_impl
    assert function is not None
    if (watcher := current_watcher()) is not None:
        return watcher.run_line(trace, line, function, args, kwargs)
    with torch.profiler.record_function(label):
        return function(*args, **kwargs)


def label_of(line: BoundSymbol) -> str:
    """What `torch.profiler` and NVTX call a line. It is the same for each of a model's repeated layers."""
    name = line.sym.name
    parts = [line]
    if line.sym.is_fusion and line.sym.executor is not None:
        parts = [part for part in line.subsymbols if not part.is_view]
        name = f"{line.sym.executor.name}_fusion({_some([part.sym.name for part in parts])})"
    label = f"thunder::{name}"
    locations = [part.location for part in parts if part.location]
    for words, is_backward in (("at", False), ("backward of", True)):
        if places := [where.place for where in locations if where.is_backward == is_backward]:
            label += f", {words} {_some(places)}"
    # PyTorch writes a label into JSON as it is.
    return "".join(each if each.isprintable() and each not in '"\\' else " " for each in label)


def _some(texts: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(texts))
    return ", ".join(distinct[:_MOST_IN_A_LABEL] + ["..."] * (len(distinct) > _MOST_IN_A_LABEL))
