"""Enters a Python function through its rewritten twin, and guards its code, closure and defaults."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from thunder_python_frontend.bytecode.rewriter import make_twin
from thunder_python_frontend.bytecode.twins import twin_code
from thunder_python_frontend.codegen import finders
from thunder_python_frontend.codegen.operands import ExternalObject, Pinned
from thunder_python_frontend.codegen.sources import Attribute, Item
from thunder_python_frontend.guards.conditions import IsSame
from thunder_python_frontend.semantics import attributes, variables
from thunder_python_frontend.semantics.plain_values import items_of
from thunder_python_frontend.state.tracing import TracingState
from thunder_python_frontend.values import is_constant, is_own_function, name_of

_SUSPENDING = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def call_python(
    state: TracingState, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Trace into a Python function even though it has a handler."""
    return prepare_twin(state, function, args, kwargs)()


def prepare_twin(
    state: TracingState, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Callable[[], Any]:
    """Give a callable of no arguments that runs the function's twin on these arguments."""
    code = function.__code__
    if code.co_flags & _SUSPENDING:
        state.fall_back(f"{name_of(function)} is a coroutine")
    twin = make_twin(function, twin_code(code))
    external = state.externals.find(function)
    if external is not None and not is_own_function(function):
        _guard_function(state, external, twin, len(args))
    if code.co_flags & inspect.CO_GENERATOR:
        generator = twin(*args, **kwargs)
        state.cursor.generators.add(generator)
        return lambda: generator
    return functools.partial(twin, *args, **kwargs)


def _guard_function(state: TracingState, external: ExternalObject, twin: types.FunctionType, positional: int) -> None:
    """Guard the code, register the cells, and give the twin the defaults that this call may use."""
    function = external.value
    code = function.__code__
    if state.first_time("code", id(function)):
        _guard_code(state, external)
        _register_cells(state, external)
    if positional < code.co_argcount:
        twin.__defaults__ = _defaults(state, external)
    if code.co_kwonlyargcount and (defaults := attributes.get_attribute(state, function, "__kwdefaults__")) is not None:
        twin.__kwdefaults__ = dict(items_of(state, defaults))


def _guard_code(state: TracingState, external: ExternalObject) -> None:
    code = external.value.__code__
    state.prologue.note(f"{external.path}.__code__", f"{code.co_qualname}, line {code.co_firstlineno}")
    expected = state.externals.pin(code, f"code_of_{code.co_name.strip('<>')}").source
    state.prologue.check(IsSame(Attribute(external.source, "__code__"), expected), (external,))
    if not external.is_pinned:
        namespace = state.externals.operand(state.externals.pin_globals(external.value.__globals__))
        state.prologue.check(IsSame(Attribute(external.source, "__globals__"), namespace), (external,))


def _register_cells(state: TracingState, external: ExternalObject) -> None:
    code = external.value.__code__
    for index, (name, cell) in enumerate(zip(code.co_freevars, external.value.__closure__ or ())):
        path = f"{name} of {external.path}" if external.path.startswith("argument") else f"{code.co_qualname}:{name}"
        if external.is_pinned:
            state.externals.pin(cell, path, (finders.cell, external.source, index))
        else:
            source = Item(Attribute(external.source, "__closure__"), index)
            state.externals.register(cell, state.prologue.unpack("cell", source, (external,)), path)
        if name == "__class__":  # super() reads it with no instruction to hook
            variables.load_cell(state, cell, name)


def _defaults(state: TracingState, external: ExternalObject) -> Any:
    function = external.value
    defaults = function.__defaults__
    if not (external.is_pinned and defaults and is_constant(defaults)):
        return attributes.get_attribute(state, function, "__defaults__")
    if state.first_time("defaults", id(function)):
        state.prologue.note(f"{external.path}.__defaults__", repr(defaults))
        expected = Pinned(defaults, "defaults", (finders.defaults, external.source, defaults))
        state.prologue.check(IsSame(Attribute(external.source, "__defaults__"), expected), (external,))
    return defaults
