"""Builds a prologue or an epilogue line by line, and turns it into a trace.

Each line of the trace has one argument: a source, a guard or a statement, which prints itself.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import attrs

from thunder_core import BoundSymbol, SourceLocation, Symbol, Tag, Trace
from thunder_core.ir.names import Names
from thunder_core.ir.printing import Printer, comment
from thunder_core.pytree import tree_leaves
from thunder_python_frontend.codegen.operands import Constant, ExternalObject, Operand, Pinned, Show, Variable

# The builtins that lines print by name, which no variable may hide.
_BUILTINS = (
    "type", "len", "tuple", "id", "getattr", "hasattr", "setattr", "int", "float", "str", "dict", "list", "repr",
    "slice",
)  # fmt: skip


class Guard(Protocol):
    """A condition that a call must meet. `guards.conditions` has the kinds."""

    def failure(self, show: Show) -> str:
        """Give a Python expression that is true if the condition does not hold."""


def _shower(printer: Printer) -> Show:
    def show(operand: Any) -> str:
        kind = type(operand)
        if issubclass(kind, Variable):
            return operand.name
        if kind is Pinned or kind is Constant:
            target = operand.target
            if _is_builtin_type(target):
                return target.__name__
            return printer.reference(target, operand.name, saved_as=operand.saved_as)
        if kind is tuple:
            return f"({show(operand[0])},)" if len(operand) == 1 else f"({', '.join(map(show, operand))})"
        if kind is list:
            return f"[{', '.join(map(show, operand))}]"
        if kind is dict:
            return "{" + ", ".join(f"{show(key)}: {show(item)}" for key, item in operand.items()) + "}"
        if _is_source(operand):
            return operand.python(show)
        return operand.__name__ if _is_builtin_type(operand) else printer.value(operand)

    return show


def _is_builtin_type(value: object) -> bool:
    return type(value) is type and value.__module__ == "builtins" and value.__name__ in _BUILTINS


def _is_source(operand: Operand) -> bool:
    return isinstance(operand, tuple) and hasattr(operand, "python")


def _print_check(line: BoundSymbol, printer: Printer) -> str:
    (guard,) = line.args
    statement = f"if {guard.failure(_shower(printer))}: return None"
    if printer.comments and hasattr(guard, "notes"):
        return "\n".join([*map(comment, guard.notes()), statement])
    return statement


def _print_assignment(line: BoundSymbol, printer: Printer) -> str:
    return printer.assignment(line, _shower(printer)(line.args[0]))


def _no_result(operation: Operand) -> None:
    """Stand as the meta of the symbols below, whose lines are made whole and never by a call."""


def _symbol(name: str, printer: Callable[[BoundSymbol, Printer], str], *tags: Tag) -> Symbol:
    return Symbol(name, _no_result, f"python.{name}", is_prim=True, tags=tags, python_printer=printer)


UNPACK = _symbol("unpack", _print_assignment)
CHECK = _symbol("check", _print_check, Tag.CHECK)
EFFECT = _symbol("effect", _print_assignment, Tag.EFFECT)

Reads = tuple[ExternalObject, ...] | None
"""The external objects whose state a line reads, or `None` if it may read anything."""


@attrs.define(eq=False)
class Line:
    """A line of a script that is still being built."""

    symbol: Symbol
    operation: Any  # a source, a guard or a statement
    output: Variable | None = None
    location: SourceLocation | None = None
    reads: Reads = None
    inner: tuple[BoundSymbol, ...] = ()  # the lines that it stands for, which print beneath it


class Script:
    """The lines of a prologue or an epilogue. New lines are attributed to `location`."""

    def __init__(self, name: str, lines: Iterable[Line] = ()) -> None:
        self.name = name
        self.lines = list(lines)
        self.location: SourceLocation | None = None

    def unpack(self, hint: str, source: Operand, reads: Reads = None) -> Variable:
        """Give a variable for the value of `source`, which is computed only if a later line uses it."""
        variable = Variable(hint)
        self.lines.append(Line(UNPACK, source, variable, self.location, reads))
        return variable

    def check(self, guard: Guard, reads: Reads = None) -> Line:
        """Add a line that returns `None` unless the guard holds."""
        line = Line(CHECK, guard, None, self.location, reads)
        self.lines.append(line)
        return line

    def run(self, statement: Operand) -> None:
        """Add a statement that runs exactly once, in order."""
        self.lines.append(Line(EFFECT, statement, None, self.location))

    def make(self, hint: str, source: Operand) -> Variable:
        """Give a variable for a new object, which `source` makes exactly once, in order."""
        variable = Variable(hint)
        self.lines.append(Line(EFFECT, source, variable, self.location))
        return variable

    def drop(self, lines: Iterable[Line | None]) -> None:
        """Remove some lines."""
        unwanted = set(lines)
        self.lines = [line for line in self.lines if line not in unwanted]

    def finish(self, args: Sequence[Variable], output: Operand, names: Names | None = None) -> Trace:
        """Make the trace. Scripts that share variables must share `names`, which is that of the first one's trace."""
        lines = self.lines
        if any(isinstance(leaf, Pinned) for leaf in tree_leaves(output)):  # the core's `return` cannot print one
            variable = Variable("output")
            lines = [*lines, Line(UNPACK, output, variable)]
            output = variable
        names = names or new_names()
        lines = _inlined(lines, output)
        for defined in (*args, *(line.output for line in lines)):
            if defined is not None and not defined.name:
                defined.name = names.claim(defined.hint)
        body = [
            BoundSymbol(line.symbol, (line.operation,), {}, line.output, line.inner, line.location) for line in lines
        ]
        return Trace(self.name, provenance="the Python frontend", names=names).with_body(body, output, args=tuple(args))


def new_names() -> Names:
    """Make the names for a script, or for several that share variables."""
    names = Names()
    names.reserve(_BUILTINS)
    return names


def _occurrences(operands: Iterable[Any], found: list[Variable]) -> list[Variable]:
    for operand in operands:
        if isinstance(operand, Variable):
            found.append(operand)
        elif isinstance(operand, (tuple, list)):
            _occurrences(operand, found)
        elif type(operand) is dict:
            _occurrences(operand.items(), found)
    return found


def variables_in(operand: Operand) -> list[Variable]:
    """List the variables that an operand or a guard reads, each once."""
    return list(dict.fromkeys(_occurrences((operand,), [])))


def _inlined(lines: list[Line], output: Operand) -> list[Line]:
    """Drop the values that nothing uses, and move one that only the next line uses into that line."""
    uses: dict[Variable | None, int] = collections.Counter(_occurrences((output,), []))
    kept: list[Line] = []
    for line in reversed(lines):
        if line.symbol is UNPACK and not uses[line.output]:
            continue
        for variable in _occurrences((line.operation,), []):
            uses[variable] += 1
        merged = None
        if line.symbol is UNPACK and uses[line.output] == 1 and kept and not line.inner:
            merged = _merged(kept[-1], line)
        if merged is None:
            kept.append(line)
        else:
            kept[-1] = merged
    return kept[::-1]


def _merged(user: Line, line: Line) -> Line | None:
    """Give `user` with the source of `line` in place of its variable, if `user` starts from that and reads it once."""
    if user.symbol is EFFECT or getattr(user.operation, "repeats_source", False):
        return None
    operation = _with_first_operand(user.operation, line)
    return None if operation is None else Line(user.symbol, operation, user.output, user.location, None, user.inner)


def _with_first_operand(operation: Any, line: Line) -> Operand:
    if operation is line.output:
        return line.operation
    if not hasattr(type(operation), "_fields"):
        return None
    first = _with_first_operand(operation[0], line)
    return None if first is None else operation._make((first, *operation[1:]))
