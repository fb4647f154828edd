"""Hands a region to the next executors at run time: a GPU library may first see that it cannot run it then."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from thunder_core.executors.base import Executor
from thunder_core.executors.ranking import get_always_executors
from thunder_core.fusion.partition import Region
from thunder_core.ir.context import current_trace
from thunder_core.ir.trace import Trace
from thunder_core.options import CompileData, compiling, get_compile_data
from thunder_core.pipeline.claiming import report_failure, transform_for_execution
from thunder_core.plugins import registry

__all__ = [
    "Handover", "function_of",
]  # fmt: skip


class Handover:
    """Make one in `compile_region`. It costs nothing until it is used."""

    def __init__(self, executor: Executor, region: Region) -> None:
        self._executor = executor
        self._region = region
        self._names, self._assumptions = current_trace().names, current_trace().assumptions
        self._data = get_compile_data() or CompileData(None)

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        """The region, as the executors that rank below this one run it."""
        region = self._region
        ranked = self._data.executors_list
        later = ranked[ranked.index(self._executor) + 1 :] if self._executor in ranked else get_always_executors()
        trace = Trace(region.name, region.inputs, names=self._names, assumptions=self._assumptions, grad_enabled=False)
        with compiling(self._data):
            return function_of(trace.with_body(region.lines, region.outputs), later)

    def report(self, error: Exception) -> None:
        report_failure(self._data, self._executor, error, self._region.lines[-1].location)


def function_of(trace: Trace, executors: Sequence[Executor]) -> Callable[..., Any]:
    """A part of a program that has been through the passes, as these executors run it."""
    trace = transform_for_execution(trace, executors)
    for transform in registry().all("thunder_transforms"):
        if transform.stage == "finishing":
            trace = transform.transform_trace(trace, executors_list=executors)
    return trace.python_callable()
