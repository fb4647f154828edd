"""Handlers for the methods of the built-in containers, which go through the shadow of an external one."""

from __future__ import annotations

import collections
import types
from collections.abc import Callable
from typing import Any

import torch

from thunder_python_frontend import polyfills
from thunder_python_frontend.semantics import attributes, mappings, operators, text
from thunder_python_frontend.semantics.plain_values import VIEWS, concrete, items_of, plain
from thunder_python_frontend.state.tracing import TracingState
from thunder_python_frontend.values import ABSENT, MAPPINGS, Address, SymbolicShape, has_type, make_shape, type_of

OWNERS = frozenset(
    {*MAPPINGS, collections.defaultdict, list, tuple, torch.Size, set, frozenset, collections.deque, *VIEWS}
)


def call_method(state: TracingState, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a method that one of `OWNERS` implements in C."""
    owner = method.__objclass__
    name = method.__name__
    if type(method) is types.ClassMethodDescriptorType:
        if name == "fromkeys":
            return state.call(polyfills.dict_from_keys, args, kwargs)
        return method(*args, **kwargs)
    if not args or not issubclass(type_of(args[0]), owner):
        raise TypeError(f"descriptor {name!r} requires a {owner.__name__!r} object")
    container, *rest = args
    if owner in (set, frozenset) and name in _IN_HASH_ORDER:
        items = items_of(state, container)
        if len(items) > 1 and any(type(item) is not int for item in items):
            state.cursor.keep_off_disk("it goes through a set, whose order differs between processes")
    if name == "__repr__":
        return text.represent_container(state, container)
    if issubclass(owner, MAPPINGS):
        return _mapping_method(state, method, container, rest, kwargs)
    if owner in VIEWS:
        return _view_method(state, method, container, rest)
    if owner in (set, frozenset):
        return _set_method(state, method, container, rest)
    return _sequence_method(state, method, container, rest, kwargs)


def _read(state: TracingState, method: Any, container: object, *args: Any, **kwargs: Any) -> Any:
    """Run a method that looks at no item, only at where the items are."""
    shadow = state.shadows.of(container)
    if shadow is None:
        return method(container, *args, **kwargs)
    if method.__name__ == "__len__":
        return shadow.length()
    return getattr(shadow.contents(), method.__name__)(*args, **kwargs)


def _write(state: TracingState, method: Any, container: object, *args: Any, blind: bool = False, **kwargs: Any) -> Any:
    """Run a method that changes a container. A `blind` one cannot fail and returns nothing, so it needs no guard."""
    shadow = state.shadows.of(container)
    if shadow is None:
        result = method(container, *args, **kwargs)
    else:
        if not blind:
            shadow.contents()
        result = shadow.write(method.__name__, *args, *kwargs.values())
    return container if method.__name__ in _IN_PLACE else result


_IN_HASH_ORDER = frozenset({"__iter__", "__reduce__", "__repr__", "pop"})
_IN_PLACE = frozenset({"__iadd__", "__imul__", "__ior__", "__iand__", "__isub__", "__ixor__"})


def _dict_item(state: TracingState, mapping: Any, key: object) -> Any:
    value = mappings.lookup(state, mapping, key)
    if value is not ABSENT:
        return value
    missing = attributes.special_method(state, mapping, "__missing__")
    if missing is ABSENT:
        raise KeyError(key)
    return state.call(missing, (key,), {})


def _dict_get(state: TracingState, mapping: Any, key: object, default: object = None) -> Any:
    value = mappings.lookup(state, mapping, key)
    return default if value is ABSENT else value


def _dict_pop(state: TracingState, mapping: Any, key: object, default: object = ABSENT) -> Any:
    value = mappings.lookup(state, mapping, key)
    if value is ABSENT and default is not ABSENT:
        return default
    mappings.delete_key(state, mapping, key)
    return value


def _dict_set_default(state: TracingState, mapping: Any, key: object, default: object = None) -> Any:
    if not mappings.has_key(state, mapping, key):
        mappings.store(state, mapping, key, default)
    return mappings.lookup(state, mapping, key)


def _dict_update(state: TracingState, mapping: Any, other: object = (), /, **more: Any) -> None:
    if has_type(other, MAPPINGS) or attributes.optional_attribute(state, other, "keys") is not ABSENT:
        pairs: Any = operators.as_dict(state, other).items()
    else:
        pairs = [operators.as_list(state, pair) for pair in operators.iterate(state, other)]
    for key, value in [*pairs, *more.items()]:
        if has_type(mapping, collections.OrderedDict):  # unlike a dict, it respects a subclass's __setitem__
            operators.store_item(state, value, mapping, key)
        else:
            mappings.store(state, mapping, key, value)


_MAPPING_METHODS: dict[str, Callable[..., Any]] = {
    "__getitem__": _dict_item,
    "__setitem__": mappings.store,
    "__delitem__": mappings.delete_key,
    "__contains__": mappings.has_key,
    "get": _dict_get,
    "pop": _dict_pop,
    "setdefault": _dict_set_default,
    "update": _dict_update,
    "__init__": _dict_update,
}
_MAPPING_POLYFILLS: dict[str, Callable[..., Any]] = {
    "__missing__": polyfills.default_dict_missing,
    "__or__": polyfills.dict_union,
    "__ior__": polyfills.dict_union_in_place,
}


def _mapping_method(state: TracingState, method: Any, mapping: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    name = method.__name__
    if method.__objclass__ is collections.defaultdict:
        if name == "__init__":
            method(mapping, *args[:1])
            args = args[1:]
        elif name in ("copy", "__copy__"):
            return state.call(polyfills.default_dict_copy, (mapping,), {})
    if name in _MAPPING_METHODS:
        return _MAPPING_METHODS[name](state, mapping, *args, **kwargs)
    if name in _MAPPING_POLYFILLS:
        return state.call(_MAPPING_POLYFILLS[name], (mapping, *args), kwargs)
    if name in ("__len__", "__iter__", "__reversed__", "keys", "values", "items"):
        return _read(state, method, mapping)
    if name == "copy":
        kind = type(mapping) if method.__objclass__ is collections.OrderedDict else dict
        return state.call(kind, (items_of(state, mapping),), {})
    if name in ("clear", "popitem", "move_to_end"):
        return _write(state, method, mapping, *[mappings.as_key(state, each) for each in args], **kwargs)
    if name in ("__eq__", "__ne__"):
        (other,) = args
        if not has_type(other, MAPPINGS):
            return NotImplemented
        ordered = has_type(mapping, collections.OrderedDict) and has_type(other, collections.OrderedDict)
        left = dict(items_of(state, mapping))
        right = dict(items_of(state, other))
        return state.call(polyfills.dicts_equal, (left, right, ordered), {}) == (name == "__eq__")
    if name == "__reduce__":
        return state.call(polyfills.reduce_mapping, (mapping,), {})
    if name in _ORDERINGS or name == "__ror__":
        return NotImplemented
    return state.cursor.fall_back_on_call(method)


def _view_method(state: TracingState, method: Any, view: Any, args: list[Any]) -> Any:
    name = method.__name__
    if name in ("__len__", "__iter__", "__reversed__"):
        return method(view)
    if name == "__contains__":
        if "keys" in type(view).__name__:
            return mappings.as_key(state, args[0]) in view
        return state.call(polyfills.contains, (view, *args), {})
    if name in _COMPARISONS and not has_type(args[0], (set, frozenset, *VIEWS)):
        return NotImplemented
    return getattr(set(operators.as_keys(state, view)), name)(*(set(operators.as_keys(state, arg)) for arg in args))


_ORDERINGS = frozenset({"__lt__", "__le__", "__gt__", "__ge__"})
_COMPARISONS = _ORDERINGS | {"__eq__", "__ne__"}
_SET_WRITES = frozenset(
    {"__init__", "update", "difference_update", "intersection_update", "symmetric_difference_update", "clear", "pop"}
)


def _set_method(state: TracingState, method: Any, container: object, args: list[Any]) -> Any:
    name = method.__name__
    if name in ("add", "discard", "remove"):
        return _write(
            state, method, container, *[mappings.as_key(state, each) for each in args], blind=name != "remove"
        )
    if name == "__contains__":
        key = mappings.as_key(state, args[0])
        shadow = state.shadows.of(container)
        if shadow is not None and type(key) is Address:
            key = concrete(state, key)
        if shadow is not None and not shadow.is_written and state.externals.operand(key) is not ABSENT:
            return state.externals.guarded_call(method, (container, key), {})
        return _read(state, method, container, key)
    if name == "__reduce__":
        return type(container), (items_of(state, container),), None
    if name.startswith("__") and name != "__init__" and not all(has_type(arg, (set, frozenset)) for arg in args):
        return NotImplemented
    others = [set(operators.as_keys(state, arg)) for arg in args]
    access = _write if name in _SET_WRITES or name in _IN_PLACE else _read
    return access(state, method, container, *others)


_SEQUENCE_POLYFILLS: dict[str, Callable[..., Any]] = {
    "__contains__": polyfills.contains,
    "index": polyfills.index_of,
    "count": polyfills.count_of,
}


def _sequence_method(state: TracingState, method: Any, sequence: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    name = method.__name__
    if method.__objclass__ is torch.Size:
        return _shape_method(state, method, sequence, args)
    if name == "__getitem__":
        index = operators.as_index(state, args[0])
        shadow = state.shadows.of(sequence)
        return shadow.item(index) if shadow and type(index) is int else _read(state, method, sequence, index)
    if name in ("__len__", "__iter__", "__reversed__", "copy", "__copy__", "__getnewargs__"):
        return _read(state, method, sequence)
    if name in ("__mul__", "__rmul__", "__imul__"):
        if state.classes.attribute(type_of(args[0]), "__index__") is ABSENT:
            return NotImplemented
        access = _write if name == "__imul__" else _read
        return access(state, method, sequence, operators.as_index(state, args[0]))
    if name in _COMPARISONS or name == "__add__":
        if not has_type(args[0], method.__objclass__):
            return NotImplemented
        left = items_of(state, sequence)
        right = items_of(state, args[0])
        if name == "__add__":
            return method.__objclass__(left + right)
        return state.call(polyfills.compare_sequences, (left, right, name), {})
    if name in _SEQUENCE_POLYFILLS:
        return state.call(_SEQUENCE_POLYFILLS[name], (items_of(state, sequence), *args), kwargs)
    if name == "__hash__":
        return hash(plain(state, sequence))
    return _sequence_write(state, method, sequence, args, kwargs)


def _sequence_write(state: TracingState, method: Any, sequence: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    name = method.__name__
    owner = method.__objclass__
    if name in ("append", "appendleft", "clear"):
        return _write(state, method, sequence, *args, blind=owner is list or name == "append")
    if name in ("extend", "extendleft", "__iadd__"):
        return _write(state, method, sequence, operators.as_list(state, args[0]), blind=True)
    if name == "__init__":
        options = {key: plain(state, value) for key, value in kwargs.items()}
        return _write(
            state,
            method,
            sequence,
            *[operators.as_list(state, each) for each in args[:1]],
            *plain(state, args[1:]),
            **options,
        )
    if name == "sort":
        ordered = state.call(polyfills.sort, (items_of(state, sequence),), kwargs)
        return _write(state, list.__setitem__, sequence, slice(None), ordered)
    if name == "remove":
        index = state.call(polyfills.index_of, (items_of(state, sequence), *args), {})
        return _write(state, owner.__delitem__, sequence, index)
    if name in ("__setitem__", "__delitem__", "insert", "pop", "popleft", "reverse", "rotate"):
        args[:1] = [operators.as_index(state, each) for each in args[:1]]
        if name == "__setitem__" and type(args[0]) is slice:
            args[1] = operators.as_list(state, args[1])
        return _write(state, method, sequence, *args)
    return state.cursor.fall_back_on_call(method)


def _shape_method(state: TracingState, method: Any, shape: Any, args: list[Any]) -> Any:
    name = method.__name__
    if name == "numel":
        return SymbolicShape(shape).numel()
    if name == "__reduce__":
        return torch.Size, (tuple(shape),)
    if name == "__radd__":
        return make_shape((*args[0], *shape)) if has_type(args[0], tuple) else NotImplemented
    result = _sequence_method(state, getattr(tuple, name), shape, args, {})
    return make_shape(result) if type(result) is tuple else result
