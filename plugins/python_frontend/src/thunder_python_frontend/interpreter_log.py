"""The log of one tracing: the lines that ran and the facts that were guarded."""

from __future__ import annotations

import dis
import re
import types

import attrs

from thunder_core import SourceLocation
from thunder_python_frontend.bytecode.rewriter import instructions_on_line
from thunder_python_frontend.files import is_library_file
from thunder_python_frontend.guards.prologue import STANDS_FOR, Facts

_HALF = 30
_TABLE_OF_A_MODULE = re.compile(r"\.(__dict__|_modules|_parameters|_buffers)(?=\.)")


@attrs.frozen
class Step:
    """A line of source that ran, `depth` calls below the jitted function."""

    code: types.CodeType
    lineno: int
    depth: int

    @property
    def location(self) -> SourceLocation:
        """The file, line and function."""
        return SourceLocation(self.code.co_filename, self.lineno, self.code.co_qualname)

    @property
    def instructions(self) -> list[dis.Instruction]:
        """The bytecode of the line."""
        return instructions_on_line(self.code, self.lineno)


@attrs.frozen
class InterpreterLog:
    """What one tracing relied on and ran.

    `steps` has each line once, or with `record_history=True` as often as it ran.
    """

    facts: Facts
    steps: tuple[Step, ...] = ()

    def __reduce__(self) -> tuple[type, tuple[Facts]]:
        return InterpreterLog, (self.facts,)  # a saved program needs none of the code that it ran

    @property
    def instructions(self) -> list[dis.Instruction]:
        """The bytecode of all the steps."""
        return [instruction for step in self.steps for instruction in step.instructions]

    def _definition(self) -> SourceLocation | None:
        """Give the line that defines the user's outermost function, which is where its arguments are."""
        code = next((step.code for step in self.steps if not is_library_file(step.code.co_filename)), None)
        return None if code is None else SourceLocation(code.co_filename, code.co_firstlineno, code.co_qualname)

    def first_difference(self, newer: InterpreterLog) -> str | None:
        """Describe the first fact that this tracing relied on and that differs in the newer one."""
        for path, (old, location) in self.facts.items():
            new = newer.facts.get(path, (old,))[0]
            if new.rpartition(STANDS_FOR)[2] != old.rpartition(STANDS_FOR)[2]:
                location = location or newer._definition()
                old, new = _where_they_differ(old, new)
                return f"{_short(path)} was {_short(old)} and is now {_short(new)}" + (
                    f"\n  {location}" if location else ""
                )
        return None


def _where_they_differ(old: str, new: str) -> tuple[str, str]:
    """Two long texts without most of their common start, so that shortening them keeps the difference."""
    start = next((at for at, (a, b) in enumerate(zip(old, new)) if a != b), min(len(old), len(new))) - _HALF // 2
    if max(len(old), len(new)) <= 2 * _HALF or start <= 0:
        return old, new
    return f"...{old[start:]}", f"...{new[start:]}"


def _short(text: str) -> str:
    """Keep the two ends of a long text, on one line. A path reads as the attributes that the program wrote."""
    text = " ".join(_TABLE_OF_A_MODULE.sub("", text).split())
    return text if len(text) <= 2 * _HALF else f"{text[:_HALF]}...{text[-_HALF:]}"
