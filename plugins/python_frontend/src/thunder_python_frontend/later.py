"""Code that eager runs during the backward pass: it has to see the state of that moment, not that of tracing."""

from __future__ import annotations

import gc
import types
from typing import TYPE_CHECKING, Any

import torch

from thunder_core import AnyProxy
from thunder_python_frontend.epilogue import make_function
from thunder_python_frontend.outside import Known
from thunder_python_frontend.script import Variable
from thunder_python_frontend.values import ABSENT, NAMED, RUN_TIME_NUMBERS, has_type, is_atom

if TYPE_CHECKING:
    from thunder_python_frontend.tracer import Tracing

_CANNOT_CHANGE = (tuple, frozenset, slice, types.MethodType, types.FunctionType)


class Later:
    def __init__(self, tracing: Tracing) -> None:
        self.tracing = tracing
        self._hooks: list[tuple[Any, int]] = []  # with their positions among the computation's arguments
        self._states: list[tuple[Any, list[Any], str]] = []  # an object, what it held, and whose backward may read it

    def add_hook(self, hook: Any) -> AnyProxy:
        """A hook is an argument of the computation. One that the program makes is rebuilt as the call leaves it."""
        inputs = self.tracing.inputs
        self._hooks.append((hook, len(inputs.sources)))
        return inputs.add_object(Known(hook, Variable("hook"), "hook"))

    def watch(self, context: Any, name: str) -> None:
        """A backward is about to be traced, with what its `ctx` leads to now."""
        seen = {id(context)}
        pending = list(vars(context).values())
        while pending:
            value = pending.pop()
            is_leaf = is_atom(value) or has_type(value, (torch.Tensor, *NAMED, *RUN_TIME_NUMBERS))
            if id(value) not in seen and not is_leaf and self.tracing.outside.known(value) is None:
                seen.add(id(value))
                pending += _held_by(value)
                if not has_type(value, _CANNOT_CHANGE):
                    self._states.append((value, _held_by(value), name))

    def watch_context(self, context: Any, name: str) -> None:
        """From after its backward, which may well drop what it has used."""
        self._states.append((context, _held_by(context), name))

    def require_unchanged(self) -> None:
        for value, held, name in self._states:
            if list(map(id, _held_by(value))) != list(map(id, held)):
                self.tracing.refuse(
                    f"a {type(value).__name__} that the backward of {name} can see changes after apply()"
                )

    def require_private(self, outliving: set[int]) -> None:
        for value, _, name in self._states:
            if id(value) in outliving:
                self.tracing.refuse(f"a {type(value).__name__} that the backward of {name} can see outlives the call")

    @property
    def is_watching(self) -> bool:
        return bool(self._states)

    def finish(self) -> None:
        self.require_unchanged()
        for hook, position in self._hooks:
            self.tracing.inputs.sources[position] = self._made_by_prologue(hook, ())

    def _made_by_prologue(self, value: Any, within: tuple[int, ...]) -> Any:
        tracing = self.tracing
        outside = self.tracing.outside
        if (operand := outside.operand(value)) is not ABSENT:
            return operand
        if id(value) in within:
            tracing.refuse("a tensor's hook refers to itself")

        def made(part: Any) -> Any:
            return self._made_by_prologue(part, (*within, id(value)))

        if type(value) is tuple:
            return tuple(map(made, value))
        if type(value) is types.MethodType:
            call = types.MethodType, made(value.__func__), made(value.__self__)
            source = outside.prologue.unpack("hook", "{0}({1}, {2})", *call)
        elif type(value) is types.CellType:
            source = outside.prologue.unpack("cell", "{0}(*{1})", types.CellType, made(tuple(gc.get_referents(value))))
        elif type(value) is types.FunctionType and not value.__kwdefaults__ and not vars(value):
            fields = tracing.namespace(value.__globals__), value.__name__, value.__defaults__, value.__closure__, None
            source = outside.prologue.unpack("hook", "{0}({1}, *{2})", make_function, value.__code__, made(fields))
        else:
            tracing.refuse(f"a tensor's hook refers to a {type(value).__name__} that is made during the call")
        outside.register(value, source, "a hook")  # so that other hooks and the epilogue share it
        return source


def _held_by(value: Any) -> list[Any]:
    if type(value) is types.FunctionType:
        return [value.__closure__, value.__defaults__, value.__kwdefaults__]
    try:
        attributes = object.__getattribute__(value, "__dict__")  # first, since this changes what the collector sees
    except AttributeError:
        attributes = {}
    return [*attributes.values(), *(held for held in gc.get_referents(value) if held is not attributes)]
