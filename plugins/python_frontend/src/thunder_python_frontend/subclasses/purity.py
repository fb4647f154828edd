"""Keeps a subclass's code from going stale, since that code runs while tracing and not on later calls.

An installed library's is taken to depend on its arguments alone, as PyTorch requires of a traceable subclass. Of the
user's own, the state that it names is guarded, and code that changes that state runs as Python.
"""

from __future__ import annotations

import contextlib
import dis
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from thunder_core import CannotCompile
from thunder_python_frontend.files import is_installed_file
from thunder_python_frontend.state.tracing import TracingState
from thunder_python_frontend.values import ABSENT, RUN_TIME_NUMBERS, container_base, has_type, is_immutable_class

_PROTOCOL = (
    "__torch_dispatch__",
    "__torch_function__",
    "__tensor_flatten__",
    "__tensor_unflatten__",
    "__new__",
    "__init__",
)
_STORES = ("STORE_GLOBAL", "DELETE_GLOBAL")
_EFFECTS = frozenset({"print", "open", "warnings", "logging", "time", "random"})
_DEEPEST = 6


def guard_code(state: TracingState, kind: type) -> None:
    """Guard the methods of a subclass, and what those that the user wrote can reach by name."""
    if not state.first_time("subclass", id(kind)):
        return
    state.cursor.keep_off_disk(f"it has run the code of {kind.__name__}")
    for name in _PROTOCOL:
        _Walk(state, kind).visit(state.classes.attribute(kind, name), 0)


@contextlib.contextmanager
def without_effects(state: TracingState) -> Iterator[None]:
    """Undo what the block does to the state that the user's subclasses name, and fall back if it does anything."""
    watched = state.subclasses.watched
    before = [(owner, _items(owner)) for owner, _ in watched.values()]
    try:
        yield
    finally:
        changed = [(owner, items) for owner, items in before if not _is_unchanged(owner, items)]
        for owner, items in changed:
            _restore(owner, items)
    if changed:
        raise CannotCompile(f"the code of {watched[id(changed[0][0])][1]} has a side effect in Python")


def _items(owner: Any) -> list[Any]:
    if has_type(owner, types.CellType):
        return [owner.cell_contents]
    if has_type(owner, (type, dict)):
        return [each for item in (_attributes(owner) if has_type(owner, type) else owner).items() for each in item]
    return list(owner)


def _attributes(kind: type) -> dict[str, Any]:
    """List those of a class, without the special ones that Python and PyTorch add on first use."""
    return {name: value for name, value in vars(kind).items() if not name.startswith("__")}


def _is_unchanged(owner: Any, items: list[Any]) -> bool:
    return list(map(id, _items(owner))) == list(map(id, items))


def _restore(owner: Any, items: list[Any]) -> None:
    if has_type(owner, types.CellType):
        owner.cell_contents = items[0]
    elif has_type(owner, type):
        previous = dict(zip(items[::2], items[1::2]))
        for name in _attributes(owner).keys() - previous.keys():
            delattr(owner, name)
        for name in (name for name, value in previous.items() if vars(owner).get(name, ABSENT) is not value):
            setattr(owner, name, previous[name])
    else:
        owner.clear()
        if has_type(owner, dict):
            dict.update(owner, zip(items[::2], items[1::2]))
        else:
            (owner.update if has_type(owner, set) else owner.extend)(items)


class _Walk:
    """Reads what a function names through the shadows, which guard it."""

    def __init__(self, state: TracingState, kind: type) -> None:
        self._state = state
        self._kind = kind

    def visit(self, value: Any, depth: int, names: frozenset[str] = frozenset()) -> None:
        state = self._state
        if has_type(value, (classmethod, staticmethod, types.MethodType)):
            value = state.externals.pin(value.__func__).value
        if has_type(value, property):
            value = value.fget and state.externals.pin(value.fget).value
        if has_type(value, RUN_TIME_NUMBERS):
            raise CannotCompile(f"the code of {self._kind.__name__} reads a number that changes")
        if has_type(value, tuple):
            for item in value:
                self.visit(item, depth, names)
        elif state.externals.find(value) is None or has_type(value, torch.Tensor) or depth > _DEEPEST:
            return
        elif type(value) is types.FunctionType:
            if not is_installed_file(value.__code__.co_filename) and state.first_time("subclass's", id(value)):
                self._visit_function(value)
        elif has_type(value, type):
            if not is_immutable_class(value) and _is_users(value):
                self._watch(value)
                for name in names:
                    self.visit(state.classes.attribute(value, name), depth + 1)
        elif container_base(type(value)) is not None:
            self._watch(value)
            contents = state.shadows.contents(value)
            self.visit(tuple(contents.values() if has_type(contents, dict) else contents), depth + 1, names)
        elif type(value).__dictoffset__ and (type(value) is types.SimpleNamespace or _is_users(value)):
            self._watch(vars(value))
            for name in names & vars(value).keys():
                self.visit(state.call(getattr, (value, name), {}), depth + 1, names)

    def _watch(self, owner: Any) -> None:
        if not has_type(owner, (frozenset, types.MappingProxyType)):
            self._state.subclasses.watched[id(owner)] = owner, self._kind.__name__

    def _visit_function(self, function: types.FunctionType) -> None:
        state = self._state
        state.subclasses.functions.append(function)
        instructions = list(_instructions(function.__code__))
        names = frozenset(each.argval for each in instructions if each.opcode in dis.hasname)
        read = {each.argval for each in instructions if each.opname == "LOAD_GLOBAL"}
        if read & _EFFECTS or any(each.opname in _STORES for each in instructions):
            raise CannotCompile(f"{function.__qualname__} has a side effect in Python")
        namespace = state.shadows.of(state.externals.pin_globals(function.__globals__))
        for name in sorted(read):
            self.visit(namespace.get(name), 1, names)
        for cell in state.call(getattr, (function, "__closure__"), {}) or ():
            self._watch(cell)
            self.visit(state.call(getattr, (cell, "cell_contents"), {}), 1, names)
        self.visit(self._kind, 1, names)


def _is_users(value: Any) -> bool:
    module = value if has_type(value, types.ModuleType) else sys.modules.get(value.__module__)
    if module is None or module.__name__ == "__main__":
        return True
    return "__file__" in vars(module) and not is_installed_file(str(module.__file__))


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)
