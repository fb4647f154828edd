"""Moves the guards on a module into a function that all equal modules share.

A model's prologue says the same thirty things about each of its linear layers. This has them printed, compiled and
saved once.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable
from typing import Any

import torch

from thunder_core.ir.names import Names
from thunder_python_frontend.codegen.operands import Constant, Operand, Pinned, Variable
from thunder_python_frontend.codegen.script import CHECK, UNPACK, Line, Script, variables_in
from thunder_python_frontend.codegen.sources import Call
from thunder_python_frontend.guards.conditions import IsNot, ValueIs

_WORTHWHILE_LINES = 500
_FEWEST_SHARED_LINES = 4


class Gathered(Variable):
    """Holds the objects that a shared function of guards has read, as a tuple."""

    __slots__ = ()


def outlined(lines: list[Line], output: Operand, names: Names, can_move: Callable[[Line], bool]) -> list[Line]:
    """Replace the guards on each repeated kind of module by a call. What other lines need is still fetched."""
    if len(lines) < _WORTHWHILE_LINES:
        return lines
    operands = {line: variables_in(line.operation) for line in lines}
    alike = collections.defaultdict(list)
    for module, group in _lines_by_module(lines, operands, can_move).items():
        if len(group) >= _FEWEST_SHARED_LINES:
            alike[_structure(module, group)].append((module, group))
    calls: dict[Line, list[Line]] = {}
    moved: set[Line] = set()
    for groups in alike.values():
        if len(groups) > 1:
            calls |= _calls(groups, names)
            moved.update(line for _, group in groups for line in group)
    needed = set(variables_in(output))
    result: list[Line] = []
    for line in reversed(lines):
        if line not in moved or line.output in needed:
            needed.update(operands[line])
            result.append(line)
        for call in reversed(calls.get(line, ())):
            needed.update(variables_in(call.operation))
            result.append(call)
    return result[::-1]


def _lines_by_module(
    lines: list[Line], operands: dict[Line, list[Variable]], can_move: Callable[[Line], bool]
) -> dict[Variable, list[Line]]:
    """The lines that start from one module, and reach no other."""
    owners: dict[object, Variable] = {}
    groups = collections.defaultdict(list)
    for line in lines:
        if line.output is not None and issubclass(line.output.kind or object, torch.nn.Module):
            owners[line.output] = line.output
            continue
        owner, *others = {owners.get(variable) for variable in operands[line]} or {None}
        # An integer may be the layer's index, which would make every layer one of a kind.
        is_integer = type(line.operation) is ValueIs and type(line.operation.expected) is int
        if owner is None or others or is_integer or not can_move(line):
            continue
        if all(owners.get(external.source) is owner for external in line.reads or ()):
            groups[owner].append(line)
            owners[line.output] = owner
    return groups


def _structure(module: Variable, group: list[Line]) -> Hashable:
    """A key that is equal for lines which differ only in the names of their variables."""
    numbers: dict[Variable | None, int] = {module: 0}

    def describe(operand: Any) -> Any:
        kind = type(operand)
        if kind is Variable:
            return numbers[operand]
        if kind is str:
            return operand
        if isinstance(operand, (tuple, list)):
            return kind, *map(describe, operand)
        if isinstance(operand, Pinned):
            return Pinned, id(operand.target)
        return kind, repr(operand) if kind in (int, float) else id(operand)

    structure = []
    for line in group:
        structure.append(describe(line.operation))
        numbers[line.output] = len(structure)
    return tuple(structure)


def _calls(groups: list[tuple[Variable, list[Line]]], names: Names) -> dict[Line, list[Line]]:
    """The lines that stand for each of these equal groups, by the group's first line."""
    module, group = groups[0]
    name = f"guards_of_{(module.kind or object).__name__}"
    read = tuple(dict.fromkeys(external.source for line in group for external in line.reads or ()))
    trace = Script(name, group).finish((module,), read, names)
    function = Constant(trace.python_callable(), name)
    calls: dict[Line, list[Line]] = {}
    for module, group in groups:
        gathered = Gathered("read")
        location = group[0].location
        shown = () if calls else tuple(trace.body)
        call = Line(UNPACK, Call(function, (module,)), gathered, location, (), shown)
        calls[group[0]] = [call, Line(CHECK, IsNot(gathered, None), None, location, ())]
    return calls
