"""Builds a prologue or an epilogue: lines of plain Python, which become a trace.

A line is a template of ours, filled with operands. Whatever comes from the user is an operand, and so is escaped.
"""

from __future__ import annotations

import collections
import keyword
from collections.abc import Callable, Iterable
from typing import Any

from thunder_core import AnyProxy, BoundSymbol, SourceLocation, Symbol, Tag, Trace
from thunder_core.ir.printing import Printer, comment
from thunder_core.pytree import tree_leaves


class Variable(AnyProxy):
    """A variable of a script. It has no name until the script is finished, since most are inlined."""

    __slots__ = ("hint", "kind")

    def __init__(self, hint: str) -> None:
        self.hint = hint
        self.kind: type | None = None  # of the object that it holds, once that is guarded
        self.name = ""
        self.value = None


class Pinned:
    """An operand that stands for one object, where printing it as a literal would make a copy."""

    __slots__ = ("name", "target")

    def __init__(self, target: Any, name: str) -> None:
        self.target = target
        self.name = name


def _text(operand: Any, printer: Printer) -> str:
    target = operand.target if type(operand) is Pinned else operand
    if type(target) is type and target.__module__ == "builtins" and target.__name__ in _BUILTINS:
        return target.__name__
    if type(operand) is Pinned:
        return printer.reference(operand.target, operand.name)
    if type(operand) is tuple and operand:
        return f"({', '.join(_text(item, printer) for item in operand)}{',' * (len(operand) == 1)})"
    if type(operand) is list:
        return f"[{', '.join(_text(item, printer) for item in operand)}]"
    if type(operand) is dict:
        return "{" + ", ".join(f"{_text(k, printer)}: {_text(v, printer)}" for k, v in operand.items()) + "}"
    return printer.value(operand)


def _expression(line: BoundSymbol, printer: Printer) -> str:
    template, *operands = line.args
    return template.format(*(_text(operand, printer) for operand in operands))


def _print_check(line: BoundSymbol, printer: Printer) -> str:
    notes = [comment(note) for note in line.kwargs.get("notes", ())] if printer.comments else []
    return "\n".join([*notes, f"if {_expression(line, printer)}: return None"])


def _print_assignment(line: BoundSymbol, printer: Printer) -> str:
    return printer.assignment(line, _expression(line, printer))


def _symbol(name: str, printer: Any, *tags: Tag) -> Symbol:
    return Symbol(name, lambda *args: None, f"python.{name}", is_prim=True, tags=tags, python_printer=printer)


UNPACK = _symbol("unpack", _print_assignment)
CHECK = _symbol("check", _print_check, Tag.CHECK)
EFFECT = _symbol("effect", _print_assignment, Tag.EFFECT)


Reads = tuple[Any, ...] | None
"""The records of the outside objects whose state a line reads, or `None` if it may read anything."""


class Line:
    __slots__ = ("location", "notes", "operands", "output", "reads", "symbol", "template")

    def __init__(
        self, symbol: Symbol, template: str, operands: tuple[Any, ...], output: Any, location: SourceLocation | None
    ) -> None:
        self.symbol = symbol
        self.template = template
        self.operands = operands
        self.output = output
        self.location = location
        self.notes: tuple[str, ...] = ()
        self.reads: Reads = None


def attribute_template(name: str) -> str:
    """How to read the attribute `name` of operand 0, where operand 1 is the name."""
    is_plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return "{0}." + name if is_plain else "getattr({0}, {1})"


# The builtins that templates use, which no variable may hide.
_BUILTINS = ("type", "len", "tuple", "id", "getattr", "hasattr", "setattr", "int", "float", "str", "dict", "list")


class Script:
    def __init__(self, name: str, lines: Iterable[Line] = ()) -> None:
        self.name = name
        self.lines = list(lines)
        self.location: SourceLocation | None = None

    def unpack(self, hint: str, template: str, *operands: Any, reads: Reads = None) -> Variable:
        """A value that is computed only if a later line uses it."""
        return self._add(UNPACK, template, operands, Variable(hint), reads).output

    def check(self, failure: str, *operands: Any, reads: Reads = None) -> Line:
        """Miss if the expression `failure` is true."""
        return self._add(CHECK, failure, operands, None, reads)

    def effect(self, template: str, *operands: Any, hint: str | None = None) -> Any:
        """A statement that runs exactly once, in order. With a `hint`, an expression whose value is kept."""
        return self._add(EFFECT, template, operands, Variable(hint) if hint else None).output

    def drop(self, lines: Iterable[Line | None]) -> None:
        unwanted = set(lines)
        self.lines = [line for line in self.lines if line not in unwanted]

    def _add(self, symbol: Symbol, template: str, operands: tuple[Any, ...], output: Any, reads: Reads = None) -> Line:
        line = Line(symbol, template, operands, output, self.location)
        line.reads = reads
        self.lines.append(line)
        return line

    def function(self, args: tuple[Variable, ...], output: Any) -> Callable[..., Any]:
        return self.finish(args, output).python_callable()

    def finish(self, args: tuple[Variable, ...], output: Any) -> Trace:
        if any(type(leaf) is Pinned for leaf in tree_leaves(output)):  # which only our own lines can print
            output = self.unpack("output", "{0}", output)
        trace = Trace(self.name, provenance="the Python frontend")
        for name in _BUILTINS:
            trace.names.claim(name)
        for variable in args:
            variable.name = trace.names.claim(variable.hint)
        body = []
        for line in _inlined(self.lines, output):
            if line.output is not None:
                line.output.name = trace.names.claim(line.output.hint)
            kwargs = {"notes": line.notes} if line.notes else {}
            body.append(
                BoundSymbol(line.symbol, (line.template, *line.operands), kwargs, line.output, (), line.location)
            )
        return trace.with_body(body, output, args=args)


def _occurrences(operands: Any, found: list[Variable]) -> list[Variable]:
    for operand in operands:
        kind = type(operand)
        if kind is Variable:
            found.append(operand)
        elif kind is tuple or kind is list:
            _occurrences(operand, found)
        elif kind is dict:
            _occurrences(operand.items(), found)
    return found


def variables_in(operands: Any) -> list[Variable]:
    return list(dict.fromkeys(_occurrences(operands, [])))


def _inlined(lines: list[Line], output: Any) -> list[Line]:
    """Drop the values that nothing uses, and move one that only the next check uses into that check."""
    uses = collections.Counter(_occurrences([output], []))
    kept: list[Line] = []
    for line in reversed(lines):
        if line.symbol is UNPACK and not uses[line.output]:
            continue
        for variable in _occurrences(line.operands, []):
            uses[variable] += 1
        user = kept[-1] if kept else None
        if line.symbol is UNPACK and uses[line.output] == 1 and user is not None and _can_absorb(user, line):
            kept[-1] = _absorb(user, line)
        else:
            kept.append(line)
    return kept[::-1]


def _can_absorb(user: Line, line: Line) -> bool:
    is_first = bool(user.operands) and user.operands[0] is line.output
    is_primary = " " not in line.template.replace(", ", "")  # so that it needs no parentheses
    return user.symbol is not EFFECT and is_first and is_primary and user.template.count("{0}") == 1


def _absorb(user: Line, line: Line) -> Line:
    count = len(line.operands)
    shifted = [f"{{{count + index}}}" for index in range(len(user.operands) - 1)]
    template = user.template.format(line.template, *shifted)
    return Line(user.symbol, template, (*line.operands, *user.operands[1:]), user.output, user.location)
