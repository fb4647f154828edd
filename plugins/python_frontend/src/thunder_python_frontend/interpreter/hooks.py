"""The table of the hooks that rewritten code calls, by the names that the rewriter gives them."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from thunder_python_frontend import polyfills
from thunder_python_frontend.files import is_library_file
from thunder_python_frontend.interpreter import calls
from thunder_python_frontend.semantics import attributes, mappings, operators, text, variables
from thunder_python_frontend.state.tracing import TracingState
from thunder_python_frontend.values import ABSENT, has_type, type_of


def _make_super(state: TracingState, function: Any, cls: Any, instance: Any) -> Any:
    return state.call(function, (cls, instance), {})


def _name_value(state: TracingState, value: Any, name: Any) -> Any:
    site = state.cursor.site
    is_users = site is not None and not is_library_file(site.code.co_filename)
    if is_users and has_type(value, torch.Tensor) and type(name) is str:
        state.recorder.suggest_name(value, name)
    return value


def _build_dict(state: TracingState, *flat: Any) -> dict[Any, Any]:
    return {mappings.as_key(state, key): value for key, value in zip(flat[::2], flat[1::2])}


def _build_set(state: TracingState, *items: Any) -> set[Any]:
    return {mappings.as_key(state, item) for item in items}


def _load_special(state: TracingState, manager: object, name: str) -> calls.ContextMethod:
    method = attributes.special_method(state, manager, name)
    if method is ABSENT:
        raise TypeError(f"{type_of(manager).__name__!r} object does not support the context manager protocol")
    return calls.ContextMethod(state, method)


def _enter_context(state: TracingState, manager: object) -> tuple[Any, calls.ContextMethod]:
    enter = _load_special(state, manager, "__enter__")
    leave = _load_special(state, manager, "__exit__")
    return enter(), leave


def _as_exception(state: TracingState, raised: object) -> Any:
    if state.externals.find(raised) is not None and not has_type(raised, type):
        state.fall_back("it raises an exception object from outside")
    return state.call(raised, (), {}) if has_type(raised, type) else raised


def _match_keys(state: TracingState, subject: object, keys: tuple[Any, ...]) -> Any:
    return state.call(polyfills.match_keys, (subject, keys), {})


def _match_class(state: TracingState, subject: Any, cls: Any, keywords: tuple[str, ...], positional: int) -> Any:
    return state.call(polyfills.match_class, (subject, cls, keywords, positional), {})


def _unsupported(state: TracingState, what: str) -> NoReturn:
    state.fall_back(f"{what} cannot be traced")


_HOOKS: dict[str, Callable[..., Any]] = {
    "prepare_call": calls.prepare_call,
    "prepare_starred_call": calls.prepare_starred_call,
    "make_super": _make_super,
    # Variables
    "load_global": variables.load_global,
    "store_global": variables.store_global,
    "delete_global": variables.delete_global,
    "load_cell": variables.load_cell,
    "store_cell": variables.store_cell,
    "delete_cell": variables.delete_cell,
    "import_module": variables.import_module,
    "import_from": variables.import_from,
    "name_value": _name_value,
    # Attributes and items
    "get_attribute": attributes.get_attribute,
    "store_attribute": attributes.store_attribute,
    "delete_attribute": attributes.delete_attribute,
    "get_item": operators.get_item,
    "store_item": operators.store_item,
    "delete_item": operators.delete_item,
    # Operators
    "binary": operators.binary,
    "in_place": operators.in_place,
    "compare": operators.compare,
    "unary": operators.unary,
    "truth": operators.truth,
    "length": operators.length,
    "is_same": operators.is_same,
    "is_in": operators.is_in,
    "iterate": operators.iterate,
    # Displays and formatting
    "as_key": mappings.as_key,
    "as_keys": operators.as_keys,
    "as_dict": operators.as_dict,
    "build_dict": _build_dict,
    "build_set": _build_set,
    "build_string": text.build_string,
    "convert_value": text.convert,
    "format_value": text.format_value,
    # Statements
    "load_special": _load_special,
    "enter_context": _enter_context,
    "as_exception": _as_exception,
    "match_keys": _match_keys,
    "match_class": _match_class,
    "unsupported": _unsupported,
}


def hooks_for(state: TracingState) -> types.SimpleNamespace:
    """Give the hooks as attributes, each with `state` as its first argument."""
    return types.SimpleNamespace(**{name: functools.partial(hook, state) for name, hook in _HOOKS.items()})
