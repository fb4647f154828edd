"""Lets a long prologue skip the guards on what has not changed.

Most of a model's guards read its modules' dicts, classes and library globals, and nothing of the call. Those lines
are cached: they run once, and again only when a watch sees a write to something that they read.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from thunder_core.ir.names import Names
from thunder_python_frontend.codegen.operands import Constant, Operand, Variable
from thunder_python_frontend.codegen.script import CHECK, UNPACK, Line, Script, variables_in
from thunder_python_frontend.codegen.sources import Call, Item
from thunder_python_frontend.guards import watch
from thunder_python_frontend.guards.conditions import IsNot
from thunder_python_frontend.guards.outlining import Gathered

_WORTHWHILE_LINES = 100
_LONGEST_PAUSE = 64


class CachedGuards:
    """Runs a function of guards, and skips it while nothing that it has read changes.

    The function takes modules. It returns `None` for a miss, or else tuples of the objects that it has read, and the
    dicts that the rest of the prologue needs. A call returns `None` or those dicts.
    """

    def __init__(self, guards: Callable[..., Any]) -> None:
        self._guards = guards
        self._memo: tuple[watch.Watch, tuple[int, ...], tuple[Any, ...]] | None = None
        self._pause = self._next_pause = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedGuards, (self._guards,)

    def __call__(self, *modules: Any) -> tuple[Any, ...] | None:
        memo = self._memo
        if memo is not None:
            if memo[1] == tuple(map(id, modules)) and memo[0].is_unchanged():
                self._next_pause = 0
                return memo[2]
            # Something is written between calls. If that goes on, setting up watches is a waste.
            self._memo = None
            self._pause = self._next_pause
            self._next_pause = min(2 * self._next_pause + 1, _LONGEST_PAUSE)
        found = self._guards(*modules)
        if found is None:
            return None
        self._pause -= 1
        if self._pause < 0 and watch.is_available():
            self._remember(modules, _flat(found[0]), found[1])
        return found[1]

    def _remember(self, modules: tuple[Any, ...], read: list[Any], wanted: tuple[Any, ...]) -> None:
        owner = weakref.ref(self)

        def forget(_: Any) -> None:
            if (guards := owner()) is not None:
                guards._memo = None

        watching = watch.Watch((*modules, *read), forget)
        again = self._guards(*modules)  # another thread may have written before the watch began
        if again is not None and list(map(id, _flat(again[0]))) == list(map(id, read)):
            self._memo = watching, tuple(map(id, modules)), wanted


def _flat(tuples: tuple[tuple[Any, ...], ...]) -> list[Any]:
    return list(itertools.chain.from_iterable(tuples))


def with_cached_guards(plain: list[Line], output: Operand, names: Names, written: set[int]) -> list[Line]:
    """Move the lines that a watch can stand in for into one cached call. Gives `plain` if they are few."""
    if len(plain) < _WORTHWHILE_LINES or not watch.is_available():
        return plain
    cached, modules = _cacheable_lines(plain, written)
    if len(cached) < _WORTHWHILE_LINES:
        return plain
    makers = {line.output: line for line in plain if line.output is not None}
    first = _lines_that_make(modules, makers, lambda variable: True)
    others = [line for line in plain if line not in cached and line not in first]

    # Only dicts are remembered. What else is needed is fetched from them again, so that no tensor is kept alive.
    from_cached = {line.output for line in cached}
    needed = [v for v in variables_in([output, *(line.operation for line in others)]) if v in from_cached]
    repeated = _lines_that_make(needed, makers, lambda v: v in from_cached and not _is_dict(v))
    operands = variables_in([needed, *(line.operation for line in repeated)])
    wanted = tuple(variable for variable in operands if variable in from_cached and _is_dict(variable))

    read = {id(external.value): external.source for line in cached for external in line.reads or ()}
    gathered = [line.output for line in cached if type(line.output) is Gathered]
    guards = Script("cached_guards", cached).finish(modules, ((tuple(read.values()), *gathered), wanted), names)
    call = Call(Constant(CachedGuards(guards.python_callable()), "cached_guards"), tuple(modules))
    dicts = Variable("dicts")
    lines = [line for line in plain if line in first]
    lines.append(Line(UNPACK, call, dicts, inner=tuple(guards.body)))
    lines.append(Line(CHECK, IsNot(dicts, None)))
    lines += (Line(UNPACK, Item(dicts, index), variable) for index, variable in enumerate(wanted))
    lines += (line for line in plain if line in repeated or (line not in cached and line not in first))
    return lines


def is_watched(line: Line, written: set[int]) -> bool:
    """Whether a line reads only what the epilogue leaves alone, and what any watch would see change."""
    if line.reads is None:
        return False
    values = (external.value for external in line.reads)
    return all(id(value) not in written and (not watch.is_available() or _can_watch(value)) for value in values)


def _can_watch(target: Any) -> bool:
    # A weak reference to a tensor would stop `torch.utils.swap_tensors`, which converting a module may use.
    return not issubclass(type(target), torch.Tensor) and watch.can_watch(target)


def _is_dict(variable: Variable) -> bool:
    return variable.kind is not None and issubclass(variable.kind, dict)


def _cacheable_lines(lines: list[Line], written: set[int]) -> tuple[dict[Line, None], list[Variable]]:
    """Find the lines that a watch can stand in for, in order, and the modules that they start from."""
    cached: dict[Line, None] = {}
    modules: list[Variable] = []
    stable: set[Variable | None] = set()
    after_cached: set[Variable | None] = set()
    for line in lines:
        operands = variables_in(line.operation)
        if is_watched(line, written) and stable.issuperset(operands):
            cached[line] = None
            stable.add(line.output)
            after_cached.add(line.output)
        elif not after_cached.isdisjoint(operands):
            after_cached.add(line.output)
        elif line.output is not None and issubclass(line.output.kind or object, torch.nn.Module):
            modules.append(line.output)
            stable.add(line.output)
    return cached, modules


def _lines_that_make(
    variables: list[Variable], makers: dict[Variable, Line], include: Callable[[Variable], bool]
) -> set[Line]:
    lines: set[Line] = set()
    pending = list(variables)
    while pending:
        variable = pending.pop()
        if variable in makers and makers[variable] not in lines and include(variable):
            lines.add(makers[variable])
            pending += variables_in(makers[variable].operation)
    return lines
