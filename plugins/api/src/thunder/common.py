"""The settings and statistics of a jitted function, and the step that hands a trace to executors."""

from collections.abc import Iterable

from thunder_core import Compilation, CompileData, Executor, Trace, get_compile_data
from thunder_core.executors.ranking import add_executor_lists, get_always_executors
from thunder_core.runtime.stats import CompileStats

__all__ = ["CompileData", "CompileStats", "transform_for_execution"]


def transform_for_execution(trace: Trace, executors_list: Iterable[Executor | str] = ()) -> list[Trace]:
    """The stages from `trace` to one in which these executors, or the always-on ones, run every line."""
    compilation = Compilation(get_compile_data() or CompileData(None))
    return [trace, compilation.claim(trace, add_executor_lists(executors_list, get_always_executors()))]
