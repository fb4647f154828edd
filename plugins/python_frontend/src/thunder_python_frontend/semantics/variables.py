"""Reads and writes globals and closure cells, and runs imports."""

from __future__ import annotations

import builtins
import importlib
import sys
import types
from typing import Any

from thunder_python_frontend import polyfills
from thunder_python_frontend.semantics import attributes
from thunder_python_frontend.state.cursor import not_tracing
from thunder_python_frontend.state.tracing import TracingState
from thunder_python_frontend.values import ABSENT, is_atom, is_own_function


def load_global(state: TracingState, variables: dict[str, Any], name: str) -> Any:
    """Read a global, or else a builtin."""
    if variables is vars(polyfills):  # ours, so it does not change
        value = variables[name] if name in variables else getattr(builtins, name)
        return value if is_atom(value) or is_own_function(value) else state.externals.pin(value).value
    value = state.shadows.of(state.externals.pin_globals(variables)).get(name)
    if value is not ABSENT:
        state.effects.note_global_read(name, value)
        return value
    fallback = variables.get("__builtins__", builtins)
    value = state.shadows.of(state.externals.pin_globals(fallback if type(fallback) is dict else vars(fallback))).get(
        name
    )
    if value is ABSENT:
        raise NameError(f"name {name!r} is not defined", name=name)
    return value


def store_global(state: TracingState, variables: dict[str, Any], value: object, name: str) -> None:
    """Set a global."""
    state.shadows.of(state.externals.pin_globals(variables)).set(name, value)


def delete_global(state: TracingState, variables: dict[str, Any], name: str) -> None:
    """Delete a global."""
    shadow = state.shadows.of(state.externals.pin_globals(variables))
    if not shadow.has(name):
        raise NameError(f"name {name!r} is not defined", name=name)
    shadow.delete(name)


def load_cell(state: TracingState, cell: types.CellType, name: str) -> Any:
    """Read a free variable."""
    external = state.externals.find(cell)
    try:
        value = cell.cell_contents
    except ValueError:
        value = ABSENT
    if external is not None:
        value = state.shadows.read_slot(external, "cell_contents", value, external.path)
    if value is ABSENT:
        raise NameError(f"cannot access free variable {name!r} where it is not associated with a value", name=name)
    return value


def store_cell(state: TracingState, value: object, cell: types.CellType) -> None:
    """Set a free variable, or delete it if `value` is `ABSENT`."""
    external = state.externals.find(cell)
    if external is not None:
        state.shadows.write_slot(external, "cell_contents", value)
    elif value is ABSENT:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def delete_cell(state: TracingState, cell: types.CellType) -> None:
    """Delete a free variable."""
    store_cell(state, ABSENT, cell)


def import_module(state: TracingState, variables: dict[str, Any], level: int, names: Any, name: str) -> Any:
    """Run an `import` statement. A first import runs for real, once; later calls only find the module."""
    absolute = importlib.util.resolve_name("." * level + name, variables.get("__package__"))
    modules = state.shadows.of(state.externals.pin(sys.modules, "sys.modules", (getattr, sys, "modules")).value)
    try:
        with not_tracing():
            __import__(name, variables, None, names, level)
    finally:
        module = modules.get(absolute)
    return module if names else modules.get(absolute.partition(".")[0])


def import_from(state: TracingState, module: Any, name: str) -> Any:
    """Give the name that `from module import name` binds."""
    value = attributes.optional_attribute(state, module, name)
    if value is ABSENT:
        value = state.shadows.of(sys.modules).get(f"{module.__name__}.{name}")
    if value is ABSENT:
        raise ImportError(f"cannot import name {name!r} from {module.__name__!r}")
    return value
