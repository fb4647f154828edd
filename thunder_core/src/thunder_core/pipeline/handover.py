"""Hands a region to the next executors at run time: a GPU library may only then see that it cannot run it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from thunder_core.executors.base import Executor
from thunder_core.executors.ranking import get_always_executors
from thunder_core.fusion.partition import Region
from thunder_core.pipeline.claiming import report_failure
from thunder_core.pipeline.compilation import compilation_of

__all__ = ["Handover"]


class Handover:
    """Runs a region on the executors that rank below its own. It costs nothing until it is used."""

    def __init__(self, executor: Executor, region: Region) -> None:
        self._executor = executor
        self._region = region

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        """A function from the region's inputs to its outputs."""
        compilation = compilation_of(self._region)
        ranked = compilation.executors
        later = ranked[ranked.index(self._executor) + 1 :] if self._executor in ranked else get_always_executors()
        return compilation.recompile("handover", self._region, later)

    def report(self, error: Exception) -> None:
        """Warn that the executor has failed, or raise under `fallback="error"`."""
        report_failure(compilation_of(self._region).data, self._executor, error, self._region.lines[-1].location)
