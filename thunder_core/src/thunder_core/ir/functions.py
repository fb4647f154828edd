"""Turns a trace's source into a Python function, and such a function into data and back."""

from __future__ import annotations

import itertools
import linecache
import marshal
import traceback
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from thunder_core.errors import TOO_DEEP, CannotCompile
from thunder_core.ir.saved_forms import Recipe

__all__ = ["index_of_failed_line"]

TWIN = "twin"
"""The attribute in which a generated function keeps the version of it that profilers see."""

_serial_numbers = itertools.count()
_STAND_IN = "Stands for a module in generated code, and holds only what that code uses."


@attrs.frozen(eq=False)
class Definition:
    """What a generated function was made from. The function has it as `definition`."""

    source: str
    line_indexes: dict[int, int]  # for a line number of the source, the index of its bound symbol
    saved_forms: dict[int, Any] = attrs.Factory(dict)  # by the id of one of its globals


def bind(scope: dict[str, Any], path: str, target: Any) -> bool:
    """Make a dotted name mean `target` among a function's globals. It says whether the name was free for that."""
    *parents, last = path.split(".")
    for parent in parents:
        # Not of a subclass, whose attributes the interpreter would look up the slow way.
        module = scope.setdefault(parent, types.ModuleType(parent, _STAND_IN))
        if not _is_stand_in(module):
            return False
        scope = vars(module)
    return scope.setdefault(last, target) is target


def _is_stand_in(value: Any) -> bool:
    return type(value) is types.ModuleType and value.__doc__ is _STAND_IN


def define(name: str, definition: Definition, scope: dict[str, Any]) -> Callable[..., Any]:
    """Run the source, which defines the function `name`."""
    try:
        exec(compile(definition.source, _new_filename(name), "exec"), scope)
    except SyntaxError as error:
        if error.msg == "too many nested parentheses":
            raise CannotCompile(TOO_DEEP) from None
        raise
    return _registered(scope.pop(name), definition)  # left there, it would keep itself alive


def _new_filename(name: str) -> str:
    return f"<thunder {name} {next(_serial_numbers)}>"


def _registered(function: Any, definition: Definition) -> Callable[..., Any]:
    """Let tracebacks show the function's source for as long as it lives."""
    function.definition = definition
    filename = function.__code__.co_filename
    linecache.cache[filename] = (len(definition.source), None, definition.source.splitlines(keepends=True), filename)
    weakref.finalize(function, linecache.cache.pop, filename, None)
    return function


def is_generated(function: Any) -> bool:
    """Whether a function was printed from a trace."""
    return type(function) is types.FunctionType and type(vars(function).get("definition")) is Definition


def recipe_for(function: Any) -> Recipe:
    """A generated function as its bytecode and its globals, from which it loads without being compiled."""
    definition: Definition = function.definition
    saved = {path: definition.saved_forms.get(id(value), value) for path, value in bindings(function.__globals__)}
    code = marshal.dumps(function.__code__)
    return Recipe(load_function, (code, function.__kwdefaults__, definition.source, definition.line_indexes, saved))


def bindings(scope: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """What a generated function's globals hold, by dotted name."""
    own = vars(types.ModuleType("")) if prefix else ("__builtins__",)
    for name, value in scope.items():
        if _is_stand_in(value):
            yield from bindings(vars(value), f"{prefix}{name}.")
        elif name not in own:
            yield prefix + name, value


def load_function(
    bytecode: bytes, defaults: dict[str, Any] | None, source: str, indexes: dict[int, int], targets: dict[str, Any]
) -> Callable[..., Any]:
    """Make a generated function from what `recipe_for` saved."""
    scope: dict[str, Any] = {}
    for path, target in targets.items():
        bind(scope, path, target)
    code = marshal.loads(bytecode)
    function = types.FunctionType(code.replace(co_filename=_new_filename(code.co_name)), scope)
    function.__kwdefaults__ = defaults
    return _registered(function, Definition(source, indexes))


def index_of_failed_line(error: BaseException, function: Any) -> int | None:
    """Which of its trace's `bound_symbols` a generated function was running when `error` was raised."""
    for frame, number in traceback.walk_tb(error.__traceback__):
        for version in (function, vars(function).get(TWIN, function)):
            if frame.f_code is version.__code__:
                return version.definition.line_indexes.get(number)
    return None
