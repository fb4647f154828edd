"""Python's operators and protocols, dispatched by the tracer so that it sees each method they call."""

from __future__ import annotations

import collections
import operator
import types
from typing import Any

import torch

from thunder_core import Size
from thunder_python_frontend import polyfills
from thunder_python_frontend.semantics import attributes, mappings, tensors, text
from thunder_python_frontend.semantics.plain_values import concrete, items_of
from thunder_python_frontend.state.tracing import TracingState
from thunder_python_frontend.values import (
    ABSENT,
    ATOMS,
    MAPPINGS,
    RUN_TIME_NUMBERS,
    Address,
    has_type,
    is_atom,
    is_constant,
    type_of,
)

_NUMBERS = (int, float, complex, *RUN_TIME_NUMBERS)
_SYMBOLIC_OPERATORS = frozenset({"add", "sub", "mul", "truediv", "floordiv", "mod", "pow"})
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_PLAIN_CONTAINERS = frozenset({list, dict, set, frozenset, collections.OrderedDict, collections.deque})


def _are_run_time_numbers(left: object, right: object) -> bool:
    is_symbolic = has_type(left, RUN_TIME_NUMBERS) or has_type(right, RUN_TIME_NUMBERS)
    return is_symbolic and has_type(left, _NUMBERS) and has_type(right, _NUMBERS)


def _as_python_number(state: TracingState, number: object) -> Any:
    """Convert a subclass of `int` or `float` to its base, which is all that symbolic arithmetic knows."""
    if has_type(number, RUN_TIME_NUMBERS):
        return number
    number = concrete(state, number)
    if has_type(number, float):
        return float(number)
    return int(number) if has_type(number, int) else number


def _attempt(state: TracingState, owner: object, name: str, other: object) -> Any:
    method = attributes.special_method(state, owner, name)
    if method is ABSENT or method is None:
        return NotImplemented
    if (
        issubclass(type_of(owner), (int, float, complex))
        and not issubclass(type_of(other), (int, float, complex))
        and type(getattr(method, "__func__", None)) is types.WrapperDescriptorType
        and type_of(owner).__module__ != "numpy"
    ):
        return NotImplemented  # asking would make a symbolic number constant
    if has_type(owner, torch.Tensor) and not tensors.is_operand(state, other):
        return NotImplemented
    if type(owner).__module__ == "numpy" and has_type(other, torch.Tensor):
        return NotImplemented
    return state.call(method, (other,), {})


def _dispatch(state: TracingState, left: object, right: object, name: str, reflected: str, is_comparison: bool) -> Any:
    attempts = [(left, name, right), (right, reflected, left)]
    left_type = type_of(left)
    right_type = type_of(right)
    if left_type is right_type:
        if not is_comparison:
            del attempts[1]
    elif left_type in right_type.__mro__ and not issubclass(left_type, torch.Tensor):
        overrides = state.classes.attribute(right_type, reflected) is not state.classes.attribute(left_type, reflected)
        if overrides or is_comparison:
            attempts.reverse()
    for attempt in attempts:
        result = _attempt(state, *attempt)
        if result is not NotImplemented:
            return result
    return NotImplemented


def binary(state: TracingState, left: object, right: object, name: str) -> Any:
    """Apply a binary operator, such as `add`."""
    function = getattr(operator, f"__{name}__")
    if type(left) in ATOMS and type(right) in ATOMS:
        return function(left, right)
    if _are_run_time_numbers(left, right):
        if name in _SYMBOLIC_OPERATORS:
            return function(_as_python_number(state, left), _as_python_number(state, right))
        return function(concrete(state, left), concrete(state, right))
    if type_of(left) is str and (name == "mod" or (name == "add" and type_of(right) is str)):
        return text.formatted(state, function, left, right)
    result = _dispatch(state, left, right, f"__{name}__", f"__r{name}__", False)
    if result is NotImplemented:
        raise TypeError(
            f"unsupported operand types for {name}: {type_of(left).__name__!r}, {type_of(right).__name__!r}"
        )
    return result


def in_place(state: TracingState, left: object, right: object, name: str) -> Any:
    """Apply the in-place form of a binary operator."""
    if type_of(left) not in ATOMS:
        result = _attempt(state, left, f"__i{name}__", right)
        if result is not NotImplemented:
            return result
    return binary(state, left, right, name)


def compare(state: TracingState, left: object, right: object, name: str) -> Any:
    """Apply a comparison, such as `lt`."""
    function = getattr(operator, name)
    if is_constant(left) and is_constant(right):
        return function(left, right)
    if type(left) is Address and type(right) is Address and name in ("eq", "ne"):
        return is_same(state, left.owner, right.owner) == (name == "eq")
    if _are_run_time_numbers(left, right):
        if (outcome := state.routing.comparison(left, name, right)) is not None:
            return outcome
        return bool(function(_as_python_number(state, left), _as_python_number(state, right)))
    result = _dispatch(state, left, right, f"__{name}__", f"__{_MIRRORED[name]}__", True)
    if result is not NotImplemented:
        return result
    if name in ("eq", "ne"):
        return is_same(state, left, right) == (name == "eq")
    raise TypeError(f"{name} is not supported between {type_of(left).__name__!r} and {type_of(right).__name__!r}")


def unary(state: TracingState, value: object, name: str) -> Any:
    """Apply a unary operator, such as `neg`."""
    if type(value) in ATOMS or (has_type(value, RUN_TIME_NUMBERS) and name != "invert"):
        return getattr(operator, name)(value)
    method = attributes.special_method(state, value, f"__{name}__")
    if method is ABSENT:
        raise TypeError(f"bad operand type for {name}: {type_of(value).__name__!r}")
    return state.call(method, (), {})


def is_same(state: TracingState, left: object, right: object) -> bool:
    """Do what `is` does. Two external objects that differ are guarded to stay distinct."""
    if left is right:
        return True
    if type(left) is type(right) and not has_type(left, tuple):
        first = state.externals.find(left)
        second = state.externals.find(right)
        if first is not None and second is not None:
            state.externals.keep_distinct(first)
            state.externals.keep_distinct(second)
    return False


def truth(state: TracingState, value: object) -> bool:
    """Do what `bool` does."""
    kind = type(value)
    if (kind is Size or kind is torch.Tensor) and (outcome := state.routing.truth(value)) is not None:
        return outcome
    if kind in ATOMS or kind is tuple or has_type(value, RUN_TIME_NUMBERS):
        return bool(value)
    if kind in _PLAIN_CONTAINERS:
        shadow = state.shadows.of(value)
        return not shadow.is_empty() if shadow else bool(value)
    method = attributes.special_method(state, value, "__bool__")
    if method is not ABSENT:
        result = state.call(method, (), {})
        if type_of(result) is not bool:
            raise TypeError(f"__bool__ should return bool, returned {type_of(result).__name__}")
        return bool(result)
    return state.classes.attribute(type_of(value), "__len__") is ABSENT or bool(length(state, value))


def call_special(state: TracingState, owner: object, name: str, lack: str, *args: Any) -> Any:
    """Call a special method. `lack` ends the message of the `TypeError` for an object without it."""
    method = attributes.special_method(state, owner, name)
    if method is ABSENT or method is None:
        raise TypeError(f"{type_of(owner).__name__!r} object {lack}")
    return state.call(method, args, {})


def length(state: TracingState, value: object) -> Any:
    """Do what `len` does."""
    if type(value) is tuple or type(value) is str:
        return len(value)
    return call_special(state, value, "__len__", "has no len()")


def get_item(state: TracingState, owner: object, key: object) -> Any:
    """Do what `owner[key]` does."""
    if type(owner) is tuple and type(key) is int:
        return owner[key]
    if has_type(owner, type) and state.classes.attribute(type(owner), "__getitem__") is ABSENT:
        return state.call(attributes.get_attribute(state, owner, "__class_getitem__"), (key,), {})
    return call_special(state, owner, "__getitem__", "is not subscriptable", key)


def store_item(state: TracingState, value: object, owner: object, key: object) -> None:
    """Do what `owner[key] = value` does."""
    call_special(state, owner, "__setitem__", "does not support item assignment", key, value)


def delete_item(state: TracingState, owner: object, key: object) -> None:
    """Do what `del owner[key]` does."""
    call_special(state, owner, "__delitem__", "does not support item deletion", key)


def is_in(state: TracingState, item: Any, container: Any) -> bool:
    """Do what `item in container` does."""
    if type(container) is dict:
        return mappings.has_key(state, container, item)
    if type(container) in (tuple, str) and is_atom(item) and is_constant(container):
        return item in container
    method = attributes.special_method(state, container, "__contains__")
    if method is ABSENT:
        return state.call(polyfills.contains, (container, item), {})
    return truth(state, state.call(method, (item,), {}))


def get_iterator(state: TracingState, iterable: object) -> Any:
    """Do what `iter` does."""
    kind = type_of(iterable)
    has_iter = state.classes.attribute(kind, "__iter__") is not ABSENT
    if not has_iter and state.classes.attribute(kind, "__getitem__") is not ABSENT:
        return state.call(polyfills.iterate_by_index, (iterable,), {})
    return call_special(state, iterable, "__iter__", "is not iterable")


def iterate(state: TracingState, iterable: object) -> Any:
    """Give an iterable that C code can go through without reading state unseen."""
    kind = type(iterable)
    if kind is tuple or kind is range or kind is str:
        return iterable
    iterator = iterable if kind is types.GeneratorType else get_iterator(state, iterable)
    if type(state.classes.attribute(type(iterator), "__next__")) is not types.WrapperDescriptorType:
        return state.call(polyfills.drive_iterator, (iterator,), {})
    _require_own_iterator(state, iterator)
    return iterator


def _require_own_iterator(state: TracingState, iterator: Any) -> None:
    external = state.externals.find(iterator)
    if external is not None:
        state.fall_back(f"it advances {external.path}, an iterator from outside")


def as_list(state: TracingState, iterable: object) -> list[Any]:
    """List the items of any iterable."""
    return list(iterate(state, iterable))


def as_index(state: TracingState, index: object) -> Any:
    """Give an index for a Python sequence as a plain `int`, or a slice of them."""
    if type(index) is int or index is None:
        return index
    if type(index) is slice:
        return slice(*(as_index(state, bound) for bound in (index.start, index.stop, index.step)))
    if not issubclass(type_of(index), int):
        index = call_special(state, index, "__index__", "cannot be interpreted as an integer")
    return int.__index__(concrete(state, index))


def as_keys(state: TracingState, iterable: object) -> list[Any]:
    """List the items of an iterable as keys that C code can hash."""
    return [mappings.as_key(state, key) for key in iterate(state, iterable)]


def as_dict(state: TracingState, mapping: Any) -> dict[Any, Any]:
    """Give the dict that `**mapping` unpacks."""
    if (
        has_type(mapping, MAPPINGS)
        and type(state.classes.attribute(type(mapping), "__iter__")) is not types.FunctionType
    ):
        return dict(items_of(state, mapping))
    return state.call(polyfills.unpack_mapping, (mapping,), {})
