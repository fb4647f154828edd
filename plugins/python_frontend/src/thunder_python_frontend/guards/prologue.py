"""The prologue while it is being built, with a record in words of what its guards say."""

from __future__ import annotations

from thunder_core import SourceLocation, Trace
from thunder_python_frontend.codegen.operands import Operand, Variable
from thunder_python_frontend.codegen.script import Script, new_names

Facts = dict[str, tuple[str, SourceLocation | None]]
"""What the guards say about each path, in words, with the line that first relied on it."""

Output = tuple[tuple[Operand, ...], tuple[Operand, ...]]
"""What a prologue returns: the arguments of the computation, and those of the epilogue."""

STANDS_FOR = ", which stands for "  # in a fact, between the example of a symbolic number and what is relied on


class Prologue(Script):
    """The script that checks a call's guards and fetches the arguments of its computation and epilogue."""

    def __init__(self) -> None:
        super().__init__("prologue")
        self.args = Variable("args")
        self.kwargs = Variable("kwargs")
        self.facts: Facts = {}
        self.names = new_names()

    def note(self, path: str, fact: str) -> None:
        """Record in words what a guard says about the value at `path`."""
        self.facts[path] = fact, self.location

    def trace(self, output: Output = ((), ())) -> Trace:
        """Make the trace."""
        return self.finish((self.args, self.kwargs), output, self.names)
