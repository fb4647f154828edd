"""Python's operators and protocols, dispatched by the tracer so that it sees each method they call."""

from __future__ import annotations

import collections
import operator
import types
from typing import TYPE_CHECKING, Any

import torch

from thunder_core import NumberProxy
from thunder_core.ir.proxies import BoolProxy
from thunder_python_frontend import containers, polyfills, tensors
from thunder_python_frontend.attributes import class_attribute, special_method
from thunder_python_frontend.values import (
    ABSENT,
    ATOMS,
    RUN_TIME_NUMBERS,
    Identity,
    Text,
    has_type,
    is_array,
    is_atom,
    is_constant,
    type_of,
)

if TYPE_CHECKING:
    from thunder_python_frontend.tracer import Tracing

_NUMBERS = (int, float, complex, *RUN_TIME_NUMBERS)
_SYMBOLIC_OPERATORS = frozenset({"add", "sub", "mul", "truediv", "floordiv", "mod", "pow"})
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_PLAIN_CONTAINERS = frozenset({list, dict, set, frozenset, collections.OrderedDict, collections.deque})


def _are_run_time_numbers(left: Any, right: Any) -> bool:
    is_symbolic = has_type(left, RUN_TIME_NUMBERS) or has_type(right, RUN_TIME_NUMBERS)
    return is_symbolic and has_type(left, _NUMBERS) and has_type(right, _NUMBERS)


def _as_python_number(tracing: Tracing, number: Any) -> Any:
    """Symbolic arithmetic knows `int` and `float`, and none of their subclasses."""
    if has_type(number, RUN_TIME_NUMBERS):
        return number
    number = tracing.concrete(number)
    return float(number) if has_type(number, float) else int(number) if has_type(number, int) else number


def _attempt(tracing: Tracing, owner: Any, name: str, other: Any) -> Any:
    method = special_method(tracing, owner, name)
    if method is ABSENT or method is None:
        return NotImplemented
    if (
        issubclass(type_of(owner), (int, float, complex))
        and not issubclass(type_of(other), (int, float, complex))
        and type(getattr(method, "__func__", None)) is types.WrapperDescriptorType
        and type_of(owner).__module__ != "numpy"
    ):
        return NotImplemented  # asking would pin a symbolic number
    if has_type(owner, torch.Tensor) and not tensors.is_operand(tracing, other):
        return NotImplemented
    if type(owner).__module__ == "numpy" and has_type(other, torch.Tensor):
        return NotImplemented
    return tracing.call(method, (other,), {})


def _dispatch(tracing: Tracing, left: Any, right: Any, name: str, reflected: str, is_comparison: bool) -> Any:
    attempts = [(left, name, right), (right, reflected, left)]
    left_type = type_of(left)
    right_type = type_of(right)
    if left_type is right_type:
        attempts = attempts[: 1 + is_comparison]
    elif left_type in right_type.__mro__ and not issubclass(left_type, torch.Tensor):
        overrides = class_attribute(tracing, right_type, reflected) is not class_attribute(
            tracing, left_type, reflected
        )
        if overrides or is_comparison:
            attempts.reverse()
    for attempt in attempts:
        result = _attempt(tracing, *attempt)
        if result is not NotImplemented:
            return result
    return NotImplemented


def binary(tracing: Tracing, left: Any, right: Any, name: str) -> Any:
    function = getattr(operator, f"__{name}__")
    if type(left) in ATOMS and type(right) in ATOMS:
        return function(left, right)
    if _are_run_time_numbers(left, right):
        if name in _SYMBOLIC_OPERATORS:
            return function(_as_python_number(tracing, left), _as_python_number(tracing, right))
        return function(tracing.concrete(left), tracing.concrete(right))
    if type_of(left) is str and (name == "mod" or (name == "add" and type_of(right) is str)):
        return tracing.text(function, left, right)
    result = _dispatch(tracing, left, right, f"__{name}__", f"__r{name}__", False)
    if result is NotImplemented:
        raise TypeError(
            f"unsupported operand types for {name}: {type_of(left).__name__!r}, {type_of(right).__name__!r}"
        )
    return result


def in_place(tracing: Tracing, left: Any, right: Any, name: str) -> Any:
    if type_of(left) not in ATOMS:
        result = _attempt(tracing, left, f"__i{name}__", right)
        if result is not NotImplemented:
            return result
    return binary(tracing, left, right, name)


def compare(tracing: Tracing, left: Any, right: Any, name: str) -> Any:
    function = getattr(operator, name)
    if is_constant(left) and is_constant(right):
        return function(left, right)
    if type(left) is Identity and type(right) is Identity and name in ("eq", "ne"):
        return is_same(tracing, left.owner, right.owner) == (name == "eq")
    if _are_run_time_numbers(left, right):
        return bool(function(_as_python_number(tracing, left), _as_python_number(tracing, right)))
    result = _dispatch(tracing, left, right, f"__{name}__", f"__{_MIRRORED[name]}__", True)
    if result is not NotImplemented:
        return result
    if name in ("eq", "ne"):
        return is_same(tracing, left, right) == (name == "eq")
    raise TypeError(f"{name} is not supported between {type_of(left).__name__!r} and {type_of(right).__name__!r}")


def unary(tracing: Tracing, value: Any, name: str) -> Any:
    if type(value) in ATOMS or (has_type(value, RUN_TIME_NUMBERS) and name != "invert"):
        return getattr(operator, name)(value)
    method = special_method(tracing, value, f"__{name}__")
    if method is ABSENT:
        raise TypeError(f"bad operand type for {name}: {type_of(value).__name__!r}")
    return tracing.call(method, (), {})


def is_same(tracing: Tracing, left: Any, right: Any) -> bool:
    if left is right:
        return True
    if type(left) is type(right) and not has_type(left, tuple):
        first = tracing.outside.known(left)
        second = tracing.outside.known(right)
        if first is not None and second is not None:
            tracing.outside.keep_distinct(first)
            tracing.outside.keep_distinct(second)
    return False


def truth(tracing: Tracing, value: Any) -> bool:
    kind = type(value)
    if kind in ATOMS or kind is tuple or has_type(value, RUN_TIME_NUMBERS):
        return bool(value)
    if kind in _PLAIN_CONTAINERS:
        shadow = tracing.shadows.of(value)
        return not shadow.is_empty() if shadow else bool(value)
    method = special_method(tracing, value, "__bool__")
    if method is not ABSENT:
        result = tracing.call(method, (), {})
        if type_of(result) is not bool:
            raise TypeError(f"__bool__ should return bool, returned {type_of(result).__name__}")
        return bool(result)
    return class_attribute(tracing, type_of(value), "__len__") is ABSENT or bool(length(tracing, value))


def resolved(number: Any) -> Any:
    """Programs compare booleans by identity, so none stays symbolic."""
    if has_type(number, BoolProxy):
        return bool(number)
    return number.as_size() if has_type(number, NumberProxy) and type_of(number) is int else number


def call_special(tracing: Tracing, owner: Any, name: str, lack: str, *args: Any) -> Any:
    method = special_method(tracing, owner, name)
    if method is ABSENT or method is None:
        raise TypeError(f"{type_of(owner).__name__!r} object {lack}")
    return tracing.call(method, args, {})


def length(tracing: Tracing, value: Any) -> Any:
    if type(value) is tuple or type(value) is str:
        return len(value)
    return call_special(tracing, value, "__len__", "has no len()")


def get_item(tracing: Tracing, owner: Any, key: Any) -> Any:
    if type(owner) is tuple and type(key) is int:
        return owner[key]
    if has_type(owner, type) and class_attribute(tracing, type(owner), "__getitem__") is ABSENT:
        return tracing.call(tracing.get_attribute(owner, "__class_getitem__"), (key,), {})
    return call_special(tracing, owner, "__getitem__", "is not subscriptable", key)


def store_item(tracing: Tracing, value: Any, owner: Any, key: Any) -> None:
    call_special(tracing, owner, "__setitem__", "does not support item assignment", key, value)


def delete_item(tracing: Tracing, owner: Any, key: Any) -> None:
    call_special(tracing, owner, "__delitem__", "does not support item deletion", key)


def is_in(tracing: Tracing, item: Any, container: Any) -> bool:
    if type(container) is dict:
        return containers.has_key(tracing, container, item)
    if type(container) in (tuple, str) and is_atom(item) and is_constant(container):
        return item in container
    method = special_method(tracing, container, "__contains__")
    if method is ABSENT:
        return tracing.call(polyfills.contains, (container, item), {})
    return truth(tracing, tracing.call(method, (item,), {}))


def get_iterator(tracing: Tracing, iterable: Any) -> Any:
    """The builtin `iter`."""
    kind = type_of(iterable)
    has_iter = class_attribute(tracing, kind, "__iter__") is not ABSENT
    if not has_iter and class_attribute(tracing, kind, "__getitem__") is not ABSENT:
        return tracing.call(polyfills.iterate_by_index, (iterable,), {})
    return call_special(tracing, iterable, "__iter__", "is not iterable")


def iterate(tracing: Tracing, iterable: Any) -> Any:
    """Something that C code can iterate over without reading state behind the tracer's back."""
    kind = type(iterable)
    if kind is tuple or kind is range or kind is str:
        return iterable
    iterator = iterable if kind is types.GeneratorType else get_iterator(tracing, iterable)
    if type(class_attribute(tracing, type(iterator), "__next__")) is not types.WrapperDescriptorType:
        return tracing.call(polyfills.drive_iterator, (iterator,), {})
    require_inside_iterator(tracing, iterator)
    return iterator


def require_inside_iterator(tracing: Tracing, iterator: Any) -> None:
    known = tracing.outside.known(iterator)
    if known is not None:
        tracing.refuse(f"it advances {known.path}, an iterator from outside")


def as_list(tracing: Tracing, iterable: Any) -> list[Any]:
    return list(iterate(tracing, iterable))


def as_index(tracing: Tracing, index: Any) -> Any:
    """An index for a Python sequence, as a plain `int` or a slice of them."""
    if type(index) is int or index is None:
        return index
    if type(index) is slice:
        return slice(*(as_index(tracing, bound) for bound in (index.start, index.stop, index.step)))
    if not issubclass(type_of(index), int):
        index = call_special(tracing, index, "__index__", "cannot be interpreted as an integer")
    return int.__index__(tracing.concrete(index))


def as_key(tracing: Tracing, key: Any) -> Any:
    """Something that C code can hash and compare. The trace comes to rely on which keys are equal."""
    kind = type(key)
    if kind in ATOMS:
        return key
    if kind is Identity:
        _rely_on_identity(tracing, key.owner)
        tracing.outside.addresses.append(key)
        return key
    if kind is Text or has_type(key, RUN_TIME_NUMBERS):
        return tracing.concrete(key)
    hash_method = class_attribute(tracing, type_of(key), "__hash__")
    if hash_method is None or is_array(key):
        raise TypeError(f"unhashable type: {kind.__name__!r}")
    if issubclass(kind, tuple) and type(hash_method) is types.WrapperDescriptorType:
        items = [as_key(tracing, item) for item in tuple.__iter__(key)]
        return key if all(map(operator.is_, items, tuple.__iter__(key))) else tuple(items)
    if type(hash_method) is types.FunctionType and not issubclass(kind, torch.Tensor):
        # C code is about to run these two untraced. Tracing them first guards whatever they read.
        tracing.concrete(tracing.call(hash_method, (key,), {}))
        compare(tracing, key, key, "eq")
    elif kind is frozenset:
        tracing.shadows.contents(key)
    _rely_on_identity(tracing, key)
    return key


def _rely_on_identity(tracing: Tracing, value: Any) -> None:
    known = tracing.outside.known(value)
    if known is not None:
        tracing.outside.keep_distinct(known)


def as_keys(tracing: Tracing, iterable: Any) -> list[Any]:
    return [as_key(tracing, key) for key in iterate(tracing, iterable)]
