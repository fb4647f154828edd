"""Runs a call again as Python, without drawing from Python's `random` what it has drawn already."""

from __future__ import annotations

import functools
import random
import types
from collections.abc import Callable
from typing import Any

from thunder_core.ir.journal import Journal
from thunder_core.runtime.jit import compiler_of
from thunder_python_frontend.fallback.runner import PythonRunner
from thunder_python_frontend.handlers.randomness import NUMBER_DRAWS, PICKS, picked, population_of, shuffled
from thunder_python_frontend.recording.python_draws import draw_with


class Replay(PythonRunner):
    """Runs a call again as Python, and gives it the numbers that it has drawn already."""

    def __init__(self, journal: Journal) -> None:
        super().__init__()
        self._journal = journal

    def prepare_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
        """Answer a draw from the journal, and follow every other call for as long as draws remain there."""
        if not self._journal.has_results_ahead:
            return functools.partial(function, *args, **kwargs)
        is_bound = type(function) in (types.MethodType, types.BuiltinFunctionType)
        if is_bound and type(function.__self__) is random.Random:
            method = getattr(random.Random, function.__name__, None)
            return functools.partial(self._drawn, method, function, *args, **kwargs)
        compiler = compiler_of(function) if type(function) is types.FunctionType else None
        return self._as_python(function if compiler is None else compiler.data.fn, args, kwargs)

    def _drawn(self, method: Any, bound: Any, /, *args: Any, **kwargs: Any) -> Any:
        once = functools.partial(self._journal.once, draw_with)
        generator = bound.__self__
        if method in NUMBER_DRAWS or method is random.Random.seed:
            return once(method, generator, args, kwargs)
        if method not in (*PICKS, random.Random.shuffle):
            return bound(*args, **kwargs)
        items = list(args[0])
        drawn = once(method if method in PICKS else shuffled, generator, (population_of(items), *args[1:]), kwargs)
        if method in PICKS:
            return picked(items, drawn, int)
        for index, item in enumerate(picked(items, drawn, int)):
            args[0][index] = item
        return None
