"""A faster form of a long prologue, which does not repeat the guards on what has not changed.

Most of a model's guards read its modules' dicts, classes and library globals, and nothing of the call. Those lines
are *settled*: they run once, and again only when a watch sees a write to something that they read.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from thunder_python_frontend import watch
from thunder_python_frontend.script import CHECK, UNPACK, Line, Pinned, Script, Variable, variables_in

_WORTHWHILE_LINES = 100
_LONGEST_PAUSE = 64


class SettledGuards:
    """`guards(*modules)` gives `None` for a miss, or else the objects that it read and the dicts that are wanted."""

    def __init__(self, guards: Callable[..., Any]) -> None:
        self._guards = guards
        self._memo: tuple[watch.Watch, tuple[int, ...], tuple[Any, ...]] | None = None
        self._pause = self._next_pause = 0

    def __call__(self, *modules: Any) -> tuple[Any, ...] | None:
        memo = self._memo
        if memo is not None:
            if memo[1] == tuple(map(id, modules)) and memo[0].is_unchanged():
                self._next_pause = 0
                return memo[2]
            # Something is written between calls. If that goes on, setting up watches is a waste.
            self._memo, self._pause = None, self._next_pause
            self._next_pause = min(2 * self._next_pause + 1, _LONGEST_PAUSE)
        found = self._guards(*modules)
        if found is None:
            return None
        self._pause -= 1
        if self._pause < 0:
            self._remember(modules, *found)
        return found[1]

    def _remember(self, modules: tuple[Any, ...], read: tuple[Any, ...], wanted: tuple[Any, ...]) -> None:
        owner = weakref.ref(self)

        def forget(_: Any) -> None:
            if (guards := owner()) is not None:
                guards._memo = None

        watching = watch.Watch((*modules, *read), forget)
        again = self._guards(*modules)  # another thread may have written before the watch began
        if again is not None and list(map(id, again[0])) == list(map(id, read)):
            self._memo = watching, tuple(map(id, modules)), wanted


def shortcut(script: Script, parameters: tuple[Variable, ...], output: Any, written: set[int]) -> Any:
    """A function that does what `script` does, or `None` if it would gain little. `written` are ids of objects."""
    if len(script.lines) < _WORTHWHILE_LINES or not watch.is_available():
        return None
    settled, modules = _settled_lines(script.lines, written)
    if len(settled) < _WORTHWHILE_LINES:
        return None
    makers = {line.output: line for line in script.lines if line.output is not None}
    first = _lines_that_make(modules, makers, lambda variable: True)
    others = [line for line in script.lines if line not in settled and line not in first]

    # Only dicts are remembered. What else is needed is fetched from them again, so that no tensor is kept alive.
    from_settled = {line.output for line in settled}
    needed = [v for v in variables_in([output, *(line.operands for line in others)]) if v in from_settled]
    repeated = _lines_that_make(needed, makers, lambda v: v in from_settled and not _is_dict(v))
    operands = variables_in([needed, *(line.operands for line in repeated)])
    wanted = tuple(variable for variable in operands if variable in from_settled and _is_dict(variable))

    read = {id(known.value): known.source for line in settled for known in line.reads or ()}
    guards = Script("settled_guards", list(settled)).function(tuple(modules), (tuple(read.values()), wanted))
    found = Variable("settled")
    holes = ", ".join(f"{{{index + 1}}}" for index in range(len(modules)))
    lines = [line for line in script.lines if line in first]
    lines.append(Line(UNPACK, f"{{0}}({holes})", (Pinned(SettledGuards(guards), "guards"), *modules), found, None))
    lines.append(Line(CHECK, "{0} is None", (found,), None, None))
    lines += (Line(UNPACK, "{0}[{1}]", (found, index), variable, None) for index, variable in enumerate(wanted))
    lines += (line for line in script.lines if line in repeated or (line not in settled and line not in first))
    return Script("prologue", lines).function(parameters, output)


def _can_watch(target: Any) -> bool:
    # A weak reference to a tensor would stop `torch.utils.swap_tensors`, which converting a module may use.
    return not issubclass(type(target), torch.Tensor) and watch.can_watch(target)


def _is_dict(variable: Variable) -> bool:
    return variable.kind is not None and issubclass(variable.kind, dict)


def _settled_lines(lines: list[Line], written: set[int]) -> tuple[dict[Line, None], list[Variable]]:
    """The settled lines in order, and the modules that they start from but that the call has to find."""
    settled: dict[Line, None] = {}
    modules: list[Variable] = []
    stable: set[Variable] = set()
    after_settled: set[Variable] = set()
    for line in lines:
        operands = variables_in(line.operands)
        is_watched = line.reads is not None and all(
            id(known.value) not in written and _can_watch(known.value) for known in line.reads
        )
        if is_watched and stable.issuperset(operands):
            settled[line] = None
            stable.add(line.output)
            after_settled.add(line.output)
        elif not after_settled.isdisjoint(operands):
            after_settled.add(line.output)
        elif line.output is not None and issubclass(line.output.kind or object, torch.nn.Module):
            modules.append(line.output)
            stable.add(line.output)
    return settled, modules


def _lines_that_make(
    variables: list[Variable], makers: dict[Variable, Line], include: Callable[[Variable], bool]
) -> set[Line]:
    lines: set[Line] = set()
    pending = list(variables)
    while pending:
        variable = pending.pop()
        if variable in makers and makers[variable] not in lines and include(variable):
            lines.add(makers[variable])
            pending += variables_in(makers[variable].operands)
    return lines
