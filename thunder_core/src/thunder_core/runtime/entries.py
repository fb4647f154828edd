"""An entry of a function's cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from thunder_core.ir.trace import Trace
from thunder_core.pipeline.frontends import Program
from thunder_core.pipeline.lowering import Lowered
from thunder_core.runtime.executable import Executable

__all__ = ["Entry"]


@attrs.define(eq=False)
class Entry:
    """What to run for the calls that one prologue accepts: an executable, or else the program's fallback."""

    program: Program
    prologue: Callable[..., Any]
    executable: Executable | None = None
    # The executable's functions, if they need no journal. The hit path finds them here.
    computation: Callable[..., Any] | None = None
    epilogue: Callable[..., Any] | None = None

    @staticmethod
    def of_fallback(program: Program) -> Entry:
        return Entry(program, program.prologue_stages[-1].python_callable())

    @staticmethod
    def of_lowered(program: Program, lowered: Lowered) -> Entry:
        executable = Executable(lowered)
        prologue = lowered.prologue[-1].python_callable()
        computation = None if executable.takes_a_journal else executable.computation
        return Entry(program, prologue, executable, computation, executable.epilogue)

    @property
    def lowered(self) -> Lowered | None:
        return None if self.executable is None else self.executable.lowered

    @property
    def prologue_stages(self) -> tuple[Trace, ...]:
        return self.program.prologue_stages if self.lowered is None else self.lowered.prologue
