"""What the frontend went through while it traced a call, for people to look at."""

from __future__ import annotations

import dis
import types

import attrs

from thunder_core import SourceLocation
from thunder_python_frontend.outside import Facts
from thunder_python_frontend.rewriter import instructions_on_line

STANDS_FOR = ", which stands for "  # between the example of a symbolic number and what is relied on


@attrs.frozen
class Step:
    """A line of source that ran, `depth` calls below the jitted function."""

    code: types.CodeType
    lineno: int
    depth: int

    @property
    def location(self) -> SourceLocation:
        return SourceLocation(self.code.co_filename, self.lineno, self.code.co_qualname)

    @property
    def instructions(self) -> list[dis.Instruction]:
        return instructions_on_line(self.code, self.lineno)


@attrs.frozen
class InterpreterLog:
    """`steps` has each line once, or with `record_history=True` as often as it ran."""

    facts: Facts
    steps: tuple[Step, ...] = ()

    @property
    def instructions(self) -> list[dis.Instruction]:
        return [instruction for step in self.steps for instruction in step.instructions]

    def first_difference(self, newer: InterpreterLog) -> str | None:
        """The first thing that this trace relied on and that has changed in the newer one."""
        for path, (old, location) in self.facts.items():
            new = newer.facts.get(path, (old,))[0]
            if new.rpartition(STANDS_FOR)[2] != old.rpartition(STANDS_FOR)[2]:
                return f"{path} was {old} and is now {new}" + (f"\n  {location}" if location else "")
        return None
