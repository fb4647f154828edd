"""Globals, closure cells and imports."""

from __future__ import annotations

import builtins
import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from thunder_python_frontend import polyfills
from thunder_python_frontend.values import ABSENT, is_atom

if TYPE_CHECKING:
    from thunder_python_frontend.tracer import Tracing


def namespace(tracing: Tracing, variables: dict[str, Any]) -> dict[str, Any]:
    """Register the globals of a function."""
    tracing.outside.pin(variables, f"{variables.get('__name__', 'globals')}.__dict__")
    return variables


def load_global(tracing: Tracing, variables: dict[str, Any], name: str) -> Any:
    if variables is vars(polyfills):  # ours, so it does not change
        value = variables[name] if name in variables else getattr(builtins, name)
        return value if is_atom(value) or tracing.is_own_function(value) else tracing.outside.pin(value).value
    value = tracing.shadows.of(namespace(tracing, variables)).get(name)
    if value is not ABSENT:
        tracing.note_global_read(name, value)
        return value
    fallback = variables.get("__builtins__", builtins)
    value = tracing.shadows.of(namespace(tracing, fallback if type(fallback) is dict else vars(fallback))).get(name)
    if value is ABSENT:
        raise NameError(f"name {name!r} is not defined", name=name)
    return value


def store_global(tracing: Tracing, variables: dict[str, Any], value: Any, name: str) -> None:
    tracing.shadows.of(namespace(tracing, variables)).set(name, value)


def delete_global(tracing: Tracing, variables: dict[str, Any], name: str) -> None:
    shadow = tracing.shadows.of(namespace(tracing, variables))
    if not shadow.has(name):
        raise NameError(f"name {name!r} is not defined", name=name)
    shadow.delete(name)


def load_cell(tracing: Tracing, cell: Any, name: str) -> Any:
    known = tracing.outside.known(cell)
    try:
        value = cell.cell_contents
    except ValueError:
        value = ABSENT
    if known is not None:
        value = tracing.shadows.read_slot(known, "cell_contents", value, known.path, "{0}.cell_contents")
    if value is ABSENT:
        raise NameError(f"cannot access free variable {name!r} where it is not associated with a value", name=name)
    return value


def store_cell(tracing: Tracing, value: Any, cell: Any) -> None:
    known = tracing.outside.known(cell)
    if known is not None:
        template = "del {0}.cell_contents" if value is ABSENT else "{0}.cell_contents = {1}"
        tracing.shadows.write_slot(known, "cell_contents", value, template)
    elif value is ABSENT:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def import_module(tracing: Tracing, variables: dict[str, Any], level: int, names: Any, name: str) -> Any:
    """A first import really runs. It happens once in any case, and later calls only find the module."""
    absolute = importlib.util.resolve_name("." * level + name, variables.get("__package__"))
    modules = tracing.shadows.of(tracing.outside.pin(sys.modules, "sys.modules").value)
    try:
        with tracing.paused():
            __import__(name, variables, None, names, level)
    finally:
        module = modules.get(absolute)
    return module if names else modules.get(absolute.partition(".")[0])


def import_from(tracing: Tracing, module: Any, name: str) -> Any:
    value = tracing.optional_attribute(module, name)
    if value is ABSENT:
        value = tracing.shadows.of(sys.modules).get(f"{module.__name__}.{name}")
    if value is ABSENT:
        raise ImportError(f"cannot import name {name!r} from {module.__name__!r}")
    return value
