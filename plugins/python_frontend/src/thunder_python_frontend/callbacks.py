"""The program's own code, where C calls it back.

A function that is handed to C is traced when C calls it. Code that has to run for real, such as a cached function's,
runs before the epilogue's writes, so the trace is refused if it could read one of them.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import re
import types
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from thunder_core import Storage
from thunder_python_frontend import private, text
from thunder_python_frontend.files import is_installed_file
from thunder_python_frontend.values import has_type, is_atom, is_immutable_class, name_of

if TYPE_CHECKING:
    from thunder_python_frontend.tracer import Tracing

MAX_REACHED = 50_000


class Callback(functools.partial[Any]):
    """A function as C gets it."""


def _call_back(tracing: Tracing, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = tracing.call(function, args, kwargs)
    return tracing.plain(result)


def call_with_callbacks(function: Callable[..., Any], tracing: Tracing, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that depends only on its arguments, and on what those among them that it calls return."""

    def leaf(item: Any) -> Any:
        if has_type(item, type) and not is_immutable_class(item) and not _is_numpys(item):
            tracing.refuse(f"it hands the class {item.__name__} to {name_of(function)}, which would run its methods")
        is_function = has_type(item, (types.FunctionType, types.BuiltinFunctionType, types.MethodType))
        if is_function and not _is_numpys(item):
            return Callback(_call_back, tracing, item)
        return tracing.plain(item)

    args, kwargs = text.copy_containers(tracing, (args, kwargs), leaf)
    return function(*args, **kwargs)


def _is_numpys(value: Any) -> bool:
    module = getattr(value, "__module__", None) or ""
    return module.partition(".")[0] == "numpy" and not module.startswith("numpy.random")


def models() -> dict[Any, Callable[..., Any]]:
    return {method: functools.partial(call_with_callbacks, method) for method in (re.Pattern.sub, re.Pattern.subn)}


def check_cached_call(tracing: Tracing, function: Any, arguments: tuple[Any, ...]) -> None:
    lines = tracing.recorder.trace.bound_symbols
    storages = {tensor.storage for line in lines if line.has_effect for tensor in line.written}
    _require_no_pending_write(tracing, f"the cached function {name_of(function)}", [function], arguments, storages)


def check_custom_operator(tracing: Tracing, operator: Any) -> None:
    """PyTorch requires it to be given every tensor that it uses, so only other state counts."""
    if kernels := private.python_kernels(operator):
        _require_no_pending_write(tracing, f"the operator {name_of(kernels[0])}", kernels, (), set())


def _require_no_pending_write(
    tracing: Tracing, name: str, functions: Iterable[Any], arguments: tuple[Any, ...], storages: set[Storage]
) -> None:
    """`functions` run for real, and would not see what the program has written so far to objects or to `storages`."""
    written = tracing.shadows.written()
    if not written and not storages:
        return
    reach = _Reach(functions, arguments)
    seen = [value for value in reach.objects.values() if id(value) in written]
    for tensor in filter(tracing.recorder.knows, reach.objects.values()) if storages else ():
        seen += [tensor] if tracing.recorder.proxy_of(tensor).storage in storages else []
    for owner in reach.namespaces.values():
        shadow = tracing.shadows.of_class(owner) if has_type(owner, type) else None
        shadow = tracing.shadows.of(owner) if id(owner) in written else shadow
        seen += [owner] if shadow is not None and not reach.names.isdisjoint(shadow.writes) else []
    if seen or not reach.is_complete:
        known = tracing.outside.known(seen[0]) if seen else None
        tracing.refuse(f"{name} may read {known.path if known else 'something'}, which the call has changed")


class _Reach:
    """The objects that some functions could get to. Of a namespace they get only the `names` that their code has."""

    def __init__(self, functions: Iterable[Any], arguments: tuple[Any, ...]) -> None:
        roots = list(functions)
        self._packages = {_package(root) for root in roots}
        self._arguments = set(map(id, arguments))
        self.names = {"__call__", "__getattr__", "__getitem__", *private.TABLES_OF_A_MODULE}
        self.namespaces: dict[int, Any] = {}  # dicts and classes
        self.objects: dict[int, Any] = {}
        pending = collections.deque([*roots, *arguments])
        while pending and len(self.objects) < MAX_REACHED:
            value = pending.popleft()
            if self._is_new(value):
                self.objects[id(value)] = value
                pending += self._parts(value)
            if not pending:  # code that was found later may name more of a namespace
                tables = [vars(each) if has_type(each, type) else each for each in self.namespaces.values()]
                pending += filter(self._is_new, [table[name] for table in tables for name in self.names & table.keys()])
        self.is_complete = not pending

    def _is_new(self, value: Any) -> bool:
        return not is_atom(value) and id(value) not in self.objects

    def _parts(self, value: Any) -> Iterator[Any]:
        if has_type(value, types.FunctionType):
            if _package(value) in self._packages or not is_installed_file(value.__code__.co_filename):
                self.names.update(_names_in(value.__code__))
                self.namespaces[id(value.__globals__)] = value.__globals__
            yield from (value.__closure__, value.__defaults__, value.__kwdefaults__)
        for kind, fields in _FIELDS.items():
            if has_type(value, kind):
                yield from (getattr(value, field, None) for field in fields)
        for base in (list, tuple, set, frozenset, collections.deque):
            if has_type(value, base):
                yield from base.__iter__(value)
        if has_type(value, dict):
            yield from dict.values(value)
        if has_type(value, types.CellType):
            yield from _contents(value)
        cls = value if has_type(value, type) else type(value)
        self.namespaces.update((id(base), base) for base in cls.__mro__ if not is_immutable_class(base))
        if cls is value:
            yield inspect.getattr_static(cls, "__init__")
            return
        if has_type(value, torch.nn.Module) and id(value) not in self._arguments:  # `self` is not taken to be called
            yield inspect.getattr_static(cls, "forward")
        with contextlib.suppress(AttributeError):
            attributes = object.__getattribute__(value, "__dict__")
            self.namespaces[id(attributes)] = attributes


_FIELDS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    type(functools.cache(len)): ("__wrapped__",),
}


def _contents(cell: Any) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def _package(function: Any) -> str:
    return str(getattr(function, "__module__", "")).partition(".")[0]


def _names_in(code: types.CodeType) -> Iterator[str]:
    """A string may be a name too, for `getattr`."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, types.CodeType):
            yield from _names_in(constant)
