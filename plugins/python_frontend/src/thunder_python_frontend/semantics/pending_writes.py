"""Falls back where code that runs for real could miss a write of the program's.

A cached function runs in the prologue, and a custom operator in the computation. Both come before the epilogue, which
makes the writes.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from thunder_core import Storage
from thunder_python_frontend import private
from thunder_python_frontend.files import is_installed_file
from thunder_python_frontend.state.tracing import TracingState
from thunder_python_frontend.values import has_type, is_atom, is_immutable_class, name_of

MAX_REACHED = 50_000


def check_cached_call(state: TracingState, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    """Fall back if the function behind a cache could read an object or a tensor that the call has changed."""
    lines = state.recorder.trace.bound_symbols
    storages = {tensor.storage for line in lines if line.has_effect for tensor in line.written}
    _require_no_pending_write(state, f"the cached function {name_of(function)}", [function], arguments, storages)


def check_custom_operator(state: TracingState, operator: Any) -> None:
    """Fall back if a custom operator could read an object that the call has changed.

    Tensors do not count, because PyTorch requires an operator to be given every tensor that it uses.
    """
    if kernels := private.python_kernels(operator):
        _require_no_pending_write(state, f"the operator {name_of(kernels[0])}", kernels, (), set())


def check_subclasses(state: TracingState) -> None:
    """Fall back if the code of the user's tensor subclasses could read an object that the call has changed."""
    if state.subclasses.functions and state.first_time(
        "subclasses after", state.effects.count, len(state.subclasses.functions)
    ):
        _require_no_pending_write(state, "the code of a tensor subclass", state.subclasses.functions, (), set())


def _require_no_pending_write(
    state: TracingState, name: str, functions: Iterable[Any], arguments: tuple[Any, ...], storages: set[Storage]
) -> None:
    """Fall back if `functions` could reach a written object, or a tensor in one of `storages`."""
    written = state.shadows.written()
    if not written and not storages:
        return
    reach = _Reach(functions, arguments)
    seen = [value for value in reach.objects.values() if id(value) in written]
    if storages:
        reached = filter(state.recorder.knows, reach.objects.values())
        seen += (tensor for tensor in reached if state.recorder.proxy_of(tensor).storage in storages)
    for owner in reach.namespaces.values():
        if id(owner) in written:
            shadow = state.shadows.of(owner)
        else:
            shadow = state.shadows.of_class(owner) if has_type(owner, type) else None
        if shadow is not None and not reach.names.isdisjoint(shadow.writes):
            seen.append(owner)
    if seen or not reach.is_complete:
        external = state.externals.find(seen[0]) if seen else None
        state.fall_back(f"{name} may read {external.path if external else 'something'}, which the call has changed")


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

    def _is_new(self, value: object) -> bool:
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


def _package(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__module__", "")).partition(".")[0]


def _names_in(code: types.CodeType) -> Iterator[str]:
    """Yield the names in some code, and its strings too, which `getattr` may take for names."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, types.CodeType):
            yield from _names_in(constant)
