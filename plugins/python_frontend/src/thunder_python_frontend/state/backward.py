"""Watches the code that eager runs during the backward pass: tensors' hooks, and the backward of a custom function.

That code has to see the state of that later moment, and not the state while it is traced.
"""

from __future__ import annotations

import gc
import types
from typing import Any

import torch

from thunder_core import AnyProxy
from thunder_python_frontend.codegen.operands import ExternalObject, Operand, Variable
from thunder_python_frontend.codegen.sources import Call
from thunder_python_frontend.files import is_script_namespace
from thunder_python_frontend.state.cursor import Cursor
from thunder_python_frontend.state.externals import Externals
from thunder_python_frontend.state.inputs import Inputs
from thunder_python_frontend.values import ABSENT, NAMED, RUN_TIME_NUMBERS, has_type, is_atom, type_of

_SETTINGS = (int, float, str, tuple, type(None), torch.Tensor)

_CANNOT_CHANGE = (tuple, frozenset, slice, types.MethodType, types.FunctionType)


class Backward:
    """The hooks that one tracing has registered, and the objects that its custom backwards can see."""

    def __init__(self, cursor: Cursor, externals: Externals, inputs: Inputs) -> None:
        self._cursor = cursor
        self._externals = externals
        self._inputs = inputs
        self.is_running = False  # whether a custom backward is being traced
        self._hooks: list[tuple[Any, int]] = []  # with their positions among the computation's arguments
        self._states: list[tuple[Any, list[Any], str]] = []  # an object, what it held, and whose backward may read it

    def note_read(self, value: object, container: ExternalObject) -> Any:
        """Pass on a value read from `container`, or fall back if a backward reads a setting that may change."""
        if self.is_running and issubclass(type_of(value), _SETTINGS) and self._cursor.is_in_users_code:
            is_globals = has_type(container.value, dict) and container.is_pinned
            is_library_constant = is_globals and not is_script_namespace(container.value)
            is_default = type(container.value) is types.FunctionType or container.path.endswith("__kwdefaults__")
            if not (is_library_constant or is_default):
                self._cursor.fall_back(
                    f"a custom backward reads a value from {container.path}, which may change before it runs"
                )
        return value

    def add_hook(self, hook: Any) -> AnyProxy:
        """Make a hook an argument of the computation. The prologue rebuilds one that the program has made."""
        self._hooks.append((hook, len(self._inputs.sources)))
        return self._inputs.add_object(ExternalObject(hook, Variable("hook"), "hook"))

    def watch(self, context: Any, name: str) -> None:
        """Remember the state of the new objects that `ctx` leads to, just before the backward of `name` is traced."""
        seen = {id(context)}
        pending = list(vars(context).values())
        while pending:
            value = pending.pop()
            is_leaf = is_atom(value) or has_type(value, (torch.Tensor, *NAMED, *RUN_TIME_NUMBERS))
            if id(value) not in seen and not is_leaf and self._externals.find(value) is None:
                seen.add(id(value))
                pending += _held_by(value)
                if not has_type(value, _CANNOT_CHANGE):
                    self._states.append((value, _held_by(value), name))

    def watch_context(self, context: Any, name: str) -> None:
        """Remember the state of `ctx` itself. This comes after its backward, which may drop what it has used."""
        self._states.append((context, _held_by(context), name))

    def require_unchanged(self) -> None:
        """Fall back if a watched object has changed, which eager's backward would see."""
        for value, held, name in self._states:
            if list(map(id, _held_by(value))) != list(map(id, held)):
                self._cursor.fall_back(
                    f"a {type(value).__name__} that the backward of {name} can see changes after apply()"
                )

    def require_private(self, outliving: set[int]) -> None:
        """Fall back if a watched object is among the ids in `outliving`, since the caller could change it."""
        for value, _, name in self._states:
            if id(value) in outliving:
                self._cursor.fall_back(
                    f"a {type(value).__name__} that the backward of {name} can see outlives the call"
                )

    @property
    def is_watching(self) -> bool:
        """Whether any object is watched."""
        return bool(self._states)

    def finish(self) -> None:
        """Check the watched objects, and have the prologue make each hook as the call leaves it."""
        self.require_unchanged()
        for hook, position in self._hooks:
            self._inputs.sources[position] = self._made_by_prologue(hook, ())

    def _made_by_prologue(self, value: object, within: tuple[int, ...]) -> Operand:
        if (operand := self._externals.operand(value)) is not ABSENT:
            return operand
        if id(value) in within:
            self._cursor.fall_back("a tensor's hook refers to itself")

        def made(part: object) -> Operand:
            return self._made_by_prologue(part, (*within, id(value)))

        if type(value) is tuple:
            return tuple(map(made, value))
        if type(value) is types.MethodType:
            source = Call(types.MethodType, made((value.__func__, value.__self__)))
        elif type(value) is types.CellType:
            source = Call(types.CellType, made(tuple(gc.get_referents(value))))
        elif type(value) is types.FunctionType and not value.__kwdefaults__ and not vars(value):
            namespace = self._externals.pin_globals(value.__globals__)
            fields = namespace, value.__name__, value.__defaults__, value.__closure__, None
            source = Call(make_function, (value.__code__, *map(made, fields)))
        else:
            self._cursor.fall_back(f"a tensor's hook refers to a {type(value).__name__} that is made during the call")
        variable = self._externals.prologue.unpack("cell" if type(value) is types.CellType else "hook", source)
        self._externals.register(value, variable, "a hook")  # so that other hooks and the epilogue share it
        return variable


def _held_by(value: object) -> list[Any]:
    if type(value) is types.FunctionType:
        return [value.__closure__, value.__defaults__, value.__kwdefaults__]
    try:
        attributes = object.__getattribute__(value, "__dict__")  # first, since this changes what the collector sees
    except AttributeError:
        attributes = {}
    return [*attributes.values(), *(held for held in gc.get_referents(value) if held is not attributes)]


def make_function(code: Any, namespace: Any, name: str, defaults: Any, cells: Any, keyword_defaults: Any) -> Any:
    """Make a function from its parts. Prologues and epilogues call this."""
    function = types.FunctionType(code, namespace, name, defaults, cells)
    function.__kwdefaults__ = keyword_defaults
    return function
