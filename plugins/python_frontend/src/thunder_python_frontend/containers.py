"""The methods of the built-in containers, for those made inside and for the shadows of those from outside."""

from __future__ import annotations

import collections
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from thunder_python_frontend import polyfills
from thunder_python_frontend.values import (
    ABSENT,
    MAPPINGS,
    Identity,
    Shape,
    container_base,
    has_type,
    type_of,
)
from thunder_torch_ops import make_shape

if TYPE_CHECKING:
    from thunder_python_frontend.tracer import Tracing

_SAMPLES: tuple[Any, ...] = ({}, collections.OrderedDict())
VIEWS = tuple(type(view) for sample in _SAMPLES for view in (sample.keys(), sample.values(), sample.items()))
OWNERS = frozenset(
    {*MAPPINGS, collections.defaultdict, list, tuple, torch.Size, set, frozenset, collections.deque, *VIEWS}
)


def lookup(tracing: Tracing, mapping: Any, key: Any) -> Any:
    """The value for a key, or `ABSENT`."""
    key = tracing.as_key(key)
    shadow = tracing.shadows.of(mapping)
    return shadow.get(key) if shadow else container_base(type(mapping)).get(mapping, key, ABSENT)


def has_key(tracing: Tracing, mapping: Any, key: Any) -> bool:
    key = tracing.as_key(key)
    shadow = tracing.shadows.of(mapping)
    return shadow.has(key) if shadow else container_base(type(mapping)).__contains__(mapping, key)


def store(tracing: Tracing, mapping: Any, key: Any, value: Any) -> None:
    key = tracing.as_key(key)
    shadow = tracing.shadows.of(mapping)
    shadow.set(key, value) if shadow else container_base(type(mapping)).__setitem__(mapping, key, value)


def delete_key(tracing: Tracing, mapping: Any, key: Any) -> None:
    if not has_key(tracing, mapping, key):
        raise KeyError(key)
    key = tracing.as_key(key)
    shadow = tracing.shadows.of(mapping)
    shadow.delete(key) if shadow else container_base(type(mapping)).__delitem__(mapping, key)


def items_of(tracing: Tracing, container: Any) -> list[Any]:
    """The items, or the key and value pairs, whatever a subclass overrides."""
    if has_type(container, tuple):
        return list(tuple.__iter__(container))
    contents = tracing.shadows.contents(container)
    base = container_base(type(contents))
    return list(base.items(contents) if base in MAPPINGS else base.__iter__(contents))


def as_dict(tracing: Tracing, mapping: Any) -> dict[Any, Any]:
    """What `**mapping` unpacks."""
    if (
        has_type(mapping, MAPPINGS)
        and type(tracing.class_attribute(type(mapping), "__iter__")) is not types.FunctionType
    ):
        return dict(items_of(tracing, mapping))
    return tracing.call(polyfills.unpack_mapping, (mapping,), {})


def call_method(tracing: Tracing, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a method that one of `OWNERS` implements in C."""
    owner = method.__objclass__
    name = method.__name__
    if type(method) is types.ClassMethodDescriptorType:
        if name == "fromkeys":
            return tracing.call(polyfills.dict_from_keys, args, kwargs)
        return method(*args, **kwargs)
    if not args or not issubclass(type_of(args[0]), owner):
        raise TypeError(f"descriptor {name!r} requires a {owner.__name__!r} object")
    container, *rest = args
    if name == "__repr__":
        return tracing.represent_container(container)
    if issubclass(owner, MAPPINGS):
        return _mapping_method(tracing, method, container, rest, kwargs)
    if owner in VIEWS:
        return _view_method(tracing, method, container, rest)
    if owner in (set, frozenset):
        return _set_method(tracing, method, container, rest)
    return _sequence_method(tracing, method, container, rest, kwargs)


def _read(tracing: Tracing, method: Any, container: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a method that looks at no item, only at where the items are."""
    shadow = tracing.shadows.of(container)
    if shadow is None:
        return method(container, *args, **kwargs)
    if method.__name__ == "__len__":
        return shadow.length()
    return getattr(shadow.contents(), method.__name__)(*args, **kwargs)


def _write(tracing: Tracing, method: Any, container: Any, *args: Any, blind: bool = False, **kwargs: Any) -> Any:
    """A `blind` write cannot fail and returns nothing, so it needs no guard."""
    shadow = tracing.shadows.of(container)
    if shadow is None:
        result = method(container, *args, **kwargs)
    else:
        if not blind:
            shadow.contents()
        result = shadow.write(method.__name__, *args, *kwargs.values())
    return container if method.__name__ in _IN_PLACE else result


_IN_PLACE = frozenset({"__iadd__", "__imul__", "__ior__", "__iand__", "__isub__", "__ixor__"})


def _dict_item(tracing: Tracing, mapping: Any, key: Any) -> Any:
    value = lookup(tracing, mapping, key)
    if value is not ABSENT:
        return value
    missing = tracing.special_method(mapping, "__missing__")
    if missing is ABSENT:
        raise KeyError(key)
    return tracing.call(missing, (key,), {})


def _dict_get(tracing: Tracing, mapping: Any, key: Any, default: Any = None) -> Any:
    value = lookup(tracing, mapping, key)
    return default if value is ABSENT else value


def _dict_pop(tracing: Tracing, mapping: Any, key: Any, default: Any = ABSENT) -> Any:
    value = lookup(tracing, mapping, key)
    if value is ABSENT and default is not ABSENT:
        return default
    delete_key(tracing, mapping, key)
    return value


def _dict_set_default(tracing: Tracing, mapping: Any, key: Any, default: Any = None) -> Any:
    if not has_key(tracing, mapping, key):
        store(tracing, mapping, key, default)
    return lookup(tracing, mapping, key)


def _dict_update(tracing: Tracing, mapping: Any, other: Any = (), /, **more: Any) -> None:
    if has_type(other, MAPPINGS) or tracing.optional_attribute(other, "keys") is not ABSENT:
        pairs: Any = as_dict(tracing, other).items()
    else:
        pairs = [tracing.as_list(pair) for pair in tracing.iterate(other)]
    for key, value in [*pairs, *more.items()]:
        if has_type(mapping, collections.OrderedDict):  # unlike a dict, it respects a subclass's __setitem__
            tracing.store_item(value, mapping, key)
        else:
            store(tracing, mapping, key, value)


_MAPPING_METHODS: dict[str, Callable[..., Any]] = {
    "__getitem__": _dict_item,
    "__setitem__": store,
    "__delitem__": delete_key,
    "__contains__": has_key,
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


def _mapping_method(tracing: Tracing, method: Any, mapping: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    name = method.__name__
    if method.__objclass__ is collections.defaultdict:
        if name == "__init__":
            method(mapping, *args[:1])
            args = args[1:]
        elif name in ("copy", "__copy__"):
            return tracing.call(polyfills.default_dict_copy, (mapping,), {})
    if name in _MAPPING_METHODS:
        return _MAPPING_METHODS[name](tracing, mapping, *args, **kwargs)
    if name in _MAPPING_POLYFILLS:
        return tracing.call(_MAPPING_POLYFILLS[name], (mapping, *args), kwargs)
    if name in ("__len__", "__iter__", "__reversed__", "keys", "values", "items"):
        return _read(tracing, method, mapping)
    if name == "copy":
        kind = type(mapping) if method.__objclass__ is collections.OrderedDict else dict
        return tracing.call(kind, (items_of(tracing, mapping),), {})
    if name in ("clear", "popitem", "move_to_end"):
        return _write(tracing, method, mapping, *map(tracing.as_key, args), **kwargs)
    if name in ("__eq__", "__ne__"):
        (other,) = args
        if not has_type(other, MAPPINGS):
            return NotImplemented
        ordered = has_type(mapping, collections.OrderedDict) and has_type(other, collections.OrderedDict)
        left = dict(items_of(tracing, mapping))
        right = dict(items_of(tracing, other))
        return tracing.call(polyfills.dicts_equal, (left, right, ordered), {}) == (name == "__eq__")
    if name == "__reduce__":
        return tracing.call(polyfills.reduce_mapping, (mapping,), {})
    if name in _ORDERINGS or name == "__ror__":
        return NotImplemented
    return tracing.refuse_call(method)


def _view_method(tracing: Tracing, method: Any, view: Any, args: list[Any]) -> Any:
    name = method.__name__
    if name in ("__len__", "__iter__", "__reversed__"):
        return method(view)
    if name == "__contains__":
        if "keys" in type(view).__name__:
            return tracing.as_key(args[0]) in view
        return tracing.call(polyfills.contains, (view, *args), {})
    if name in _COMPARISONS and not has_type(args[0], (set, frozenset, *VIEWS)):
        return NotImplemented
    return getattr(set(tracing.as_keys(view)), name)(*(set(tracing.as_keys(arg)) for arg in args))


_ORDERINGS = frozenset({"__lt__", "__le__", "__gt__", "__ge__"})
_COMPARISONS = _ORDERINGS | {"__eq__", "__ne__"}
_SET_WRITES = frozenset(
    {"__init__", "update", "difference_update", "intersection_update", "symmetric_difference_update", "clear", "pop"}
)


def _set_method(tracing: Tracing, method: Any, container: Any, args: list[Any]) -> Any:
    name = method.__name__
    if name in ("add", "discard", "remove"):
        return _write(tracing, method, container, *map(tracing.as_key, args), blind=name != "remove")
    if name == "__contains__":
        key = tracing.as_key(args[0])
        shadow = tracing.shadows.of(container)
        if shadow is not None and type(key) is Identity:
            key = tracing.concrete(key)
        if shadow is not None and not shadow.is_written and tracing.outside.operand(key) is not ABSENT:
            return tracing.outside.ambient(method, (container, key), {})
        return _read(tracing, method, container, key)
    if name == "__reduce__":
        return type(container), (items_of(tracing, container),), None
    if name.startswith("__") and name != "__init__" and not all(has_type(arg, (set, frozenset)) for arg in args):
        return NotImplemented
    others = [set(tracing.as_keys(arg)) for arg in args]
    return (_write if name in _SET_WRITES or name in _IN_PLACE else _read)(tracing, method, container, *others)


_SEQUENCE_POLYFILLS: dict[str, Callable[..., Any]] = {
    "__contains__": polyfills.contains,
    "index": polyfills.index_of,
    "count": polyfills.count_of,
}


def _sequence_method(tracing: Tracing, method: Any, sequence: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    name = method.__name__
    if method.__objclass__ is torch.Size:
        return _shape_method(tracing, method, sequence, args)
    if name == "__getitem__":
        index = tracing.as_index(args[0])
        shadow = tracing.shadows.of(sequence)
        return shadow.item(index) if shadow and type(index) is int else _read(tracing, method, sequence, index)
    if name in ("__len__", "__iter__", "__reversed__", "copy", "__copy__", "__getnewargs__"):
        return _read(tracing, method, sequence)
    if name in ("__mul__", "__rmul__", "__imul__"):
        if tracing.class_attribute(type_of(args[0]), "__index__") is ABSENT:
            return NotImplemented
        return (_write if name == "__imul__" else _read)(tracing, method, sequence, tracing.as_index(args[0]))
    if name in _COMPARISONS or name == "__add__":
        if not has_type(args[0], method.__objclass__):
            return NotImplemented
        left = items_of(tracing, sequence)
        right = items_of(tracing, args[0])
        if name == "__add__":
            return method.__objclass__(left + right)
        return tracing.call(polyfills.compare_sequences, (left, right, name), {})
    if name in _SEQUENCE_POLYFILLS:
        return tracing.call(_SEQUENCE_POLYFILLS[name], (items_of(tracing, sequence), *args), kwargs)
    if name == "__hash__":
        return hash(tracing.plain(sequence))
    return _sequence_write(tracing, method, sequence, args, kwargs)


def _sequence_write(tracing: Tracing, method: Any, sequence: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    name = method.__name__
    owner = method.__objclass__
    if name in ("append", "appendleft", "clear"):
        return _write(tracing, method, sequence, *args, blind=owner is list or name == "append")
    if name in ("extend", "extendleft", "__iadd__"):
        return _write(tracing, method, sequence, tracing.as_list(args[0]), blind=True)
    if name == "__init__":
        options = {key: tracing.plain(value) for key, value in kwargs.items()}
        return _write(tracing, method, sequence, *map(tracing.as_list, args[:1]), *tracing.plain(args[1:]), **options)
    if name == "sort":
        ordered = tracing.call(polyfills.sort, (items_of(tracing, sequence),), kwargs)
        return _write(tracing, list.__setitem__, sequence, slice(None), ordered)
    if name == "remove":
        index = tracing.call(polyfills.index_of, (items_of(tracing, sequence), *args), {})
        return _write(tracing, owner.__delitem__, sequence, index)
    if name in ("__setitem__", "__delitem__", "insert", "pop", "popleft", "reverse", "rotate"):
        args[:1] = map(tracing.as_index, args[:1])
        if name == "__setitem__" and type(args[0]) is slice:
            args[1] = tracing.as_list(args[1])
        return _write(tracing, method, sequence, *args)
    return tracing.refuse_call(method)


def _shape_method(tracing: Tracing, method: Any, shape: Any, args: list[Any]) -> Any:
    name = method.__name__
    if name == "numel":
        return Shape(shape).numel()
    if name == "__reduce__":
        return torch.Size, (tuple(shape),)
    if name == "__radd__":
        return make_shape((*args[0], *shape)) if has_type(args[0], tuple) else NotImplemented
    result = _sequence_method(tracing, getattr(tuple, name), shape, args, {})
    return make_shape(result) if type(result) is tuple else result
