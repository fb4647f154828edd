"""An entry of a function's cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from thunder_core.ir.trace import Trace
from thunder_core.pipeline.executable import Executable
from thunder_core.pipeline.frontends import Fallback, Program
from thunder_core.pipeline.lowering import Lowered
from thunder_core.runtime.signals import comes_from_a_signal

__all__ = ["Entry"]


@attrs.define(eq=False)
class Entry:
    """What to run for the calls that one prologue accepts: an executable, or else a fallback."""

    prologue: Callable[..., Any]
    _get_program: Callable[[], Program]
    executable: Executable | None = None
    fallback: Fallback | None = None
    was_loaded: bool = False  # from a saved program, and not traced by this process
    # The executable's functions, if they need no journal. The hit path finds them here.
    computation: Callable[..., Any] | None = None
    epilogue: Callable[..., Any] | None = None

    @staticmethod
    def of_fallback(program: Program) -> Entry:
        return Entry(program.prologue_stages[-1].python_callable(), lambda: program, fallback=program.fallback)

    @staticmethod
    def of_executable(executable: Executable, get_program: Callable[[], Program], was_loaded: bool = False) -> Entry:
        computation = None if executable.takes_a_journal else executable.computation
        return Entry(executable.prologue, get_program, executable, None, was_loaded, computation, executable.epilogue)

    @property
    def program(self) -> Program:
        return self._get_program()

    @property
    def lowered(self) -> Lowered | None:
        return None if self.executable is None else self.executable.lowered

    @property
    def prologue_stages(self) -> tuple[Trace, ...]:
        return self.program.prologue_stages if self.lowered is None else self.lowered.prologue


def inputs_for(prologue: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The arguments of the computation and of the epilogue, or `None` if the prologue does not accept the call."""
    try:
        return prologue(args, kwargs)
    except Exception as error:
        raise_unless_a_miss(error)
        return None


def raise_unless_a_miss(error: Exception) -> None:
    """A prologue raises where something that it looks up is gone. A signal's handler may raise inside it too."""
    in_prologue = error.__traceback__ and error.__traceback__.tb_next
    if in_prologue and in_prologue.tb_next and comes_from_a_signal(error):
        raise error
