"""Hands a region to the next executors at run time: a GPU library may first see that it cannot run it then."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from thunder_core.claiming import transform_for_execution
from thunder_core.context import current_trace
from thunder_core.errors import FallbackError, FallbackWarning, SourceLocation
from thunder_core.executors import Executor
from thunder_core.options import FALLBACK_OPTIONS, CompileData, compiling, get_compile_data
from thunder_core.partition import Region
from thunder_core.plugins import registry
from thunder_core.ranking import get_always_executors
from thunder_core.trace import Trace

_warned: weakref.WeakKeyDictionary[CompileData, set[str]] = weakref.WeakKeyDictionary()


class Handover:
    """Make one in `compile_region`. It costs nothing until it is used."""

    def __init__(self, executor: Executor, region: Region) -> None:
        self._executor, self._region = executor, region
        self._names, self._assumptions = current_trace().names, current_trace().assumptions
        self._data = get_compile_data() or CompileData(None)

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        """The region, as the executors that rank below this one run it."""
        region, ranked = self._region, self._data.executors_list
        later = ranked[ranked.index(self._executor) + 1 :] if self._executor in ranked else get_always_executors()
        trace = Trace(region.name, region.inputs, names=self._names, assumptions=self._assumptions, grad_enabled=False)
        with compiling(self._data):
            trace = transform_for_execution(trace.with_body(region.lines, region.outputs), later)
            for transform in registry().all("thunder_transforms"):
                if transform.stage == "finishing":
                    trace = transform.transform_trace(trace, executors_list=later)
        return trace.python_callable()

    def report(self, error: Exception) -> None:
        report_failure(self._data, self._executor, error, self._region.lines[-1].location)


def report_failure(data: CompileData, executor: Executor, error: Exception, location: SourceLocation | None) -> None:
    """Warn, once for each executor and jitted function, or raise under `fallback="error"`."""
    message = f"The executor {executor.name} failed to compile a region ({type(error).__name__}: {error})"
    message += f"\n  {location}" if location else ""
    if data.fallback is FALLBACK_OPTIONS.ERROR:
        raise FallbackError(f'{message}\nPass fallback="eager" to hand it to the next executor.') from error
    if executor.name not in _warned.setdefault(data, set()):
        _warned[data].add(executor.name)
        warnings.warn(f"{message}\nThe next executor takes it.", FallbackWarning, stacklevel=3)
