"""Makes the last stage of a prologue, which gives the same answers in less time."""

from __future__ import annotations

from typing import Any

import attrs

from thunder_core import Trace
from thunder_python_frontend.codegen.operands import Operand
from thunder_python_frontend.codegen.script import UNPACK, Line, Script
from thunder_python_frontend.codegen.sources import Item
from thunder_python_frontend.guards.cache import with_cached_guards
from thunder_python_frontend.guards.conditions import ArgumentsAre
from thunder_python_frontend.guards.prologue import Output, Prologue
from thunder_python_frontend.guards.tensors import TensorsMatch


def optimize(prologue: Prologue, output: Output, written: set[int]) -> Trace | None:
    """Make the faster trace, or give `None` if there is nothing to gain.

    `written` are the ids of the objects that the epilogue changes.
    """
    names = prologue.names
    lines = with_cached_guards(prologue.lines, output, names, written)
    result: Operand = output
    if _are_all_arguments(prologue, output[0]):
        lines = [_on_args(line, prologue, output[0]) for line in lines]
        result = prologue.args, output[1]
    if lines is prologue.lines:
        return None
    trace = Script("prologue", lines).finish((prologue.args, prologue.kwargs), result, names)
    return attrs.evolve(trace, provenance="the optimization of guards")


def _are_all_arguments(prologue: Prologue, inputs: tuple[Operand, ...]) -> bool:
    """Whether the computation takes just the call's positional arguments, in order, so that `args` will do."""
    arguments = [
        line.output
        for line in prologue.lines
        if line.symbol is UNPACK and type(line.operation) is Item and line.operation.container is prologue.args
    ]
    is_counted = any(type(line.operation) is ArgumentsAre for line in prologue.lines)  # not with "same input"
    return bool(inputs) and is_counted and _are_same(arguments, inputs)


def _on_args(line: Line, prologue: Prologue, inputs: tuple[Operand, ...]) -> Line:
    """Have the guard of the tensors take `*args`, which saves unpacking them."""
    if type(line.operation) is not TensorsMatch or not _are_same(line.operation.sources, inputs):
        return line
    return attrs.evolve(line, operation=line.operation._replace(sources=prologue.args))


def _are_same(first: Any, second: tuple[Operand, ...]) -> bool:
    return list(map(id, first)) == list(map(id, second))
