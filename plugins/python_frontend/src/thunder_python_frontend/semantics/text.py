"""Formats values as strings: now, or in the epilogue if they are known only at run time."""

from __future__ import annotations

import collections
import re
import types
from collections.abc import Callable
from typing import Any

import torch

from thunder_python_frontend.semantics import attributes, tensors
from thunder_python_frontend.semantics.plain_values import SELF_CONTAINED, concrete, copy_containers, items_of, plain
from thunder_python_frontend.state.tracing import TracingState
from thunder_python_frontend.values import (
    ABSENT,
    RUN_TIME_NUMBERS,
    Address,
    DeferredText,
    SymbolicShape,
    container_base,
    has_type,
    is_array,
    is_atom,
    type_of,
)


class Verbatim:
    """Takes the place of an object whose `repr` and `str` the tracer has worked out."""

    def __init__(self, representation: str, string: str) -> None:
        self.representation = representation
        self.string = string

    def __repr__(self) -> str:
        return self.representation

    def __str__(self) -> str:
        return self.string


def verbatim(state: TracingState, value: object) -> DeferredText:
    """Trace an object's `repr` and `str` now, and give what the epilogue formats in its place."""
    return DeferredText(Verbatim, (convert(state, value, "r"), convert(state, value, "s")), {})


def formatted(state: TracingState, function: Callable[..., str], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that formats its arguments: now, or in the epilogue if they are known only at run time."""
    is_deferred = False

    def leaf(item: Any) -> Any:
        nonlocal is_deferred
        if has_type(item, (torch.Tensor, DeferredText, Address, *RUN_TIME_NUMBERS)):
            is_deferred = True
            return tensors.snapshot(state, item) if has_type(item, torch.Tensor) else item
        if is_array(item):
            return state.arrays.snapshot(item)
        if has_type(item, SELF_CONTAINED):
            return plain(state, item)
        is_deferred = True
        return verbatim(state, item)

    args, kwargs = copy_containers(state, (args, kwargs), leaf)
    return DeferredText(function, args, kwargs) if is_deferred else function(*args, **kwargs)


def _is_formatted_natively(value: object) -> bool:
    kind = type(value)
    if kind is container_base(kind) or has_type(
        value, (torch.Tensor, DeferredText, SymbolicShape, Address, *RUN_TIME_NUMBERS)
    ):
        return True
    return is_atom(value) or is_array(value) or kind in (tuple, torch.Size, slice, type, types.FunctionType)


def convert(state: TracingState, value: object, conversion: str) -> Any:
    """Do what `str`, `repr` or `ascii` does, chosen by the letter that stands for it in an f-string."""
    function: Any = {"s": str, "r": repr, "a": ascii}[conversion]
    if conversion == "s" and type_of(value) is str:
        return value
    if _is_formatted_natively(value):
        return formatted(state, function, value)
    result = state.call(attributes.special_method(state, value, "__str__" if conversion == "s" else "__repr__"), (), {})
    return formatted(state, _escaped, result) if conversion == "a" else result


def _escaped(string: str) -> str:
    return string.encode("ascii", "backslashreplace").decode()


def format_value(state: TracingState, value: object, spec: Any = "") -> Any:
    """Do what `format` does."""
    if _is_formatted_natively(value):
        return formatted(state, format, value, spec)
    return state.call(attributes.special_method(state, value, "__format__"), (spec,), {})


def build_string(state: TracingState, *parts: Any) -> Any:
    """Join the parts of an f-string."""
    return formatted(state, _joined, "", parts)


def _joined(separator: str, parts: Any) -> str:
    return separator.join(parts)


def join(state: TracingState, separator: Any, parts: list[Any]) -> Any:
    """Do what `str.join` does."""
    return formatted(state, _joined, separator, parts)


def format_string(state: TracingState, template: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Do what `str.format` does. A field such as `{0.size}` reads from its argument, which must then be plain."""
    template = concrete(state, template)
    if re.search(r"\{[^{}:!]*[.\[]", template):
        return template.format(*plain(state, args), **plain(state, kwargs))
    return formatted(state, str.format, template, *args, **kwargs)


def represent_container(state: TracingState, container: object) -> Any:
    """Do what the `repr` does that a subclass of a built-in container inherits."""
    base = container_base(type(container)) or (tuple if has_type(container, tuple) else None)
    if base in (list, dict, tuple) and not isinstance(container, collections.defaultdict):
        return formatted(state, repr, base(items_of(state, container)))
    return state.fall_back(f"it formats a {type(container).__name__}")


def represent_object(state: TracingState, instance: object) -> Any:
    """Do what `object.__repr__` does. That shows the address, which only the epilogue knows."""
    return DeferredText(object.__repr__, (instance,), {})


def describe_exception(state: TracingState, function: Callable[[Any], str], error: Any) -> Any:
    """Apply the built-in `__str__` or `__repr__` of an exception."""
    arguments = attributes.optional_attribute(state, error, "args")
    assert arguments is not ABSENT
    return formatted(state, _exception_text, function, type(error), arguments)


def _exception_text(function: Callable[[Any], str], kind: Any, args: tuple[Any, ...]) -> str:
    error = kind.__new__(kind)
    error.args = args
    return function(error)
