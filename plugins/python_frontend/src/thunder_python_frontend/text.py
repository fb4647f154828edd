"""Values on their way to C code, and strings made from values that are known only at run time."""

from __future__ import annotations

import collections
import decimal
import re
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from thunder_core import NumberProxy, Size
from thunder_python_frontend import containers
from thunder_python_frontend.values import (
    ABSENT,
    MAPPINGS,
    NAMED,
    RUN_TIME_NUMBERS,
    Identity,
    Shape,
    Text,
    container_base,
    has_type,
    is_array,
    is_atom,
    rebuild_tuple,
    type_of,
)

if TYPE_CHECKING:
    from thunder_python_frontend.tracer import Tracing

_SELF_CONTAINED = (
    *NAMED, types.FunctionType, types.BuiltinFunctionType, types.GenericAlias, types.UnionType,
    re.Pattern, re.Match, decimal.Decimal, str, bytes, int, float,
)  # fmt: skip


def concrete(tracing: Tracing, value: Any) -> Any:
    """A real value in place of a stand-in, at the price of a guard that it is the same on every call."""
    kind = type(value)
    if kind is Size:
        return value.__index__()
    if issubclass(kind, NumberProxy):
        return value.specialize()
    if kind is Shape:
        return torch.Size([concrete(tracing, size) for size in value])
    if kind is Text:
        return value.function(*plain(tracing, value.args), **plain(tracing, value.kwargs))
    if kind is Identity:
        known = tracing.outside.known(value.owner)
        if known is None:
            tracing.refuse("it uses the address of an object that was made during the call")
        tracing.outside.prologue.check("id({0}) != {1}", known.source, int(value))
        return int(value)
    return value


def plain(tracing: Tracing, value: Any) -> Any:
    """A value that C code may read all of: real, wholly guarded, and with no method of the user's to call."""

    def leaf(item: Any) -> Any:
        if is_array(item):
            return tracing.arrays.readable(item)
        if not has_type(item := concrete(tracing, item), (*_SELF_CONTAINED, torch.Size)) and not is_atom(item):
            what = "the contents of a tensor" if has_type(item, torch.Tensor) else f"a {type(item).__name__}"
            tracing.refuse(f"it hands {what} to a function that is not written in Python")
        return item

    return copy_containers(tracing, value, leaf)


def copy_containers(tracing: Tracing, value: Any, leaf: Callable[[Any], Any]) -> Any:
    """A copy of nested built-in containers as they are now, with `leaf` applied to everything else."""
    if is_atom(value):
        return value
    kind = type(value)
    if kind is slice:
        return slice(*copy_containers(tracing, (value.start, value.stop, value.step), leaf))
    if issubclass(kind, tuple):
        return rebuild_tuple(value, [copy_containers(tracing, item, leaf) for item in tuple.__iter__(value)])
    if kind in containers.VIEWS:
        return [copy_containers(tracing, item, leaf) for item in value]
    if kind is not container_base(kind):
        return leaf(value)
    items = [copy_containers(tracing, item, leaf) for item in containers.items_of(tracing, value)]
    return kind(dict(items)) if kind in MAPPINGS else kind(items)


class Verbatim:
    """Takes the place of an object whose `repr` and `str` the tracer has worked out."""

    def __init__(self, representation: str, string: str) -> None:
        self.representation = representation
        self.string = string

    def __repr__(self) -> str:
        return self.representation

    def __str__(self) -> str:
        return self.string


def verbatim(tracing: Tracing, value: Any) -> Text:
    return Text(Verbatim, (convert(tracing, value, "r"), convert(tracing, value, "s")), {})  # type: ignore[arg-type]


def text(tracing: Tracing, function: Callable[..., str], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that formats its arguments: now, or in the epilogue if they are known only at run time."""
    is_deferred = False

    def leaf(item: Any) -> Any:
        nonlocal is_deferred
        if has_type(item, (torch.Tensor, Text, Identity, *RUN_TIME_NUMBERS)):
            is_deferred = True
            return tracing.snapshot(item) if has_type(item, torch.Tensor) else item
        if is_array(item):
            return tracing.arrays.snapshot(item)
        if has_type(item, _SELF_CONTAINED):
            return plain(tracing, item)
        is_deferred = True
        return verbatim(tracing, item)

    args, kwargs = copy_containers(tracing, (args, kwargs), leaf)
    return Text(function, args, kwargs) if is_deferred else function(*args, **kwargs)


def _is_formatted_natively(value: Any) -> bool:
    kind = type(value)
    if kind is container_base(kind) or has_type(value, (torch.Tensor, Text, Shape, Identity, *RUN_TIME_NUMBERS)):
        return True
    return is_atom(value) or is_array(value) or kind in (tuple, torch.Size, slice, type, types.FunctionType)


def convert(tracing: Tracing, value: Any, conversion: str) -> Any:
    """`str`, `repr` or `ascii`, by the letter that stands for it in an f-string."""
    function: Any = {"s": str, "r": repr, "a": ascii}[conversion]
    if conversion == "s" and type_of(value) is str:
        return value
    if _is_formatted_natively(value):
        return text(tracing, function, value)
    result = tracing.call(tracing.special_method(value, "__str__" if conversion == "s" else "__repr__"), (), {})
    return text(tracing, _escaped, result) if conversion == "a" else result


def _escaped(string: str) -> str:
    return string.encode("ascii", "backslashreplace").decode()


def format_value(tracing: Tracing, value: Any, spec: Any = "") -> Any:
    if _is_formatted_natively(value):
        return text(tracing, format, value, spec)
    return tracing.call(tracing.special_method(value, "__format__"), (spec,), {})


def build_string(tracing: Tracing, *parts: Any) -> Any:
    return text(tracing, _joined, "", parts)


def _joined(separator: str, parts: Any) -> str:
    return separator.join(parts)


def join(tracing: Tracing, separator: Any, parts: Any) -> Any:
    return text(tracing, _joined, separator, tracing.as_list(parts))


def format_string(tracing: Tracing, template: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`str.format`. A field such as `{0.size}` reads from its argument, which then has to be plain data."""
    template = concrete(tracing, template)
    if re.search(r"\{[^{}:!]*[.\[]", template):
        return template.format(*plain(tracing, args), **plain(tracing, kwargs))
    return text(tracing, str.format, template, *args, **kwargs)


def represent_container(tracing: Tracing, container: Any) -> Any:
    """The `repr` that a subclass of a built-in container inherits."""
    base = container_base(type(container)) or (tuple if has_type(container, tuple) else None)
    if base in (list, dict, tuple) and not isinstance(container, collections.defaultdict):
        return text(tracing, repr, base(containers.items_of(tracing, container)))
    return tracing.refuse(f"it formats a {type(container).__name__}")


def represent_object(tracing: Tracing, instance: Any) -> Any:
    """The default `repr` shows the address, which only the epilogue knows."""
    return Text(object.__repr__, (instance,), {})


def describe_exception(tracing: Tracing, function: Callable[[Any], str], error: Any) -> Any:
    arguments = tracing.optional_attribute(error, "args")
    assert arguments is not ABSENT
    return text(tracing, _exception_text, function, type(error), arguments)


def _exception_text(function: Callable[[Any], str], kind: Any, args: tuple[Any, ...]) -> str:
    error = kind.__new__(kind)
    error.args = args
    return function(error)
