"""The settings and statistics of a jitted function, and the step that hands a trace to executors."""

from collections.abc import Iterable

from thunder_core import CompileData, Executor, Trace, claiming
from thunder_core.jit import CompileStats
from thunder_core.ranking import add_executor_lists, get_always_executors

__all__ = ["CompileData", "CompileStats", "transform_for_execution"]


def transform_for_execution(trace: Trace, executors_list: Iterable[Executor | str] = ()) -> list[Trace]:
    """The stages from `trace` to one in which these executors, or the always-on ones, run every line."""
    return [trace, claiming.transform_for_execution(trace, add_executor_lists(executors_list, get_always_executors()))]
