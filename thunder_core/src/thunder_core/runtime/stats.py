"""The counts, the traces and the timings of a jitted function."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs

from thunder_core.ir.trace import Trace
from thunder_core.pipeline.frontends import Fallback
from thunder_core.pipeline.lowering import Lowered
from thunder_core.runtime.entries import Entry

__all__ = ["CompileStats"]


@attrs.define(eq=False)
class CompileStats:
    """What has happened to one jitted function."""

    cache_hits: int = 0
    cache_misses: int = 0
    loads: int = 0  # the misses that a saved program served, so that nothing was traced
    compile_seconds: float = 0.0
    tracing_seconds: float = 0.0  # a part of those, as are the next
    loading_seconds: float = 0.0
    last_entry: Entry | None = None
    fallbacks: list[Fallback] = attrs.Factory(list)
    recompilations: list[str] = attrs.Factory(list)

    @property
    def calls(self) -> int:
        return self.cache_hits + self.cache_misses

    @property
    def last_lowered(self) -> Lowered | None:
        return None if self.last_entry is None else self.last_entry.lowered

    @property
    def last_traces(self) -> list[Trace] | None:
        return self._stages(lambda lowered: lowered.computation)

    @property
    def last_prologue_traces(self) -> list[Trace] | None:
        return None if self.last_entry is None else list(self.last_entry.prologue_stages)

    @property
    def last_epilogue_traces(self) -> list[Trace] | None:
        return self._stages(lambda lowered: lowered.epilogue)

    @property
    def last_backward_traces(self) -> list[Trace] | None:
        return self._stages(lambda lowered: [stage for stages in lowered.backward for stage in stages])

    def _stages(self, select: Callable[[Lowered], Sequence[Trace]]) -> list[Trace] | None:
        """`None` before the first call, and none for a call that ran as Python."""
        if self.last_entry is None:
            return None
        return [] if self.last_lowered is None else list(select(self.last_lowered))
