"""C functions that call back into the program or look inside its objects, written again in Python.

These are traced like the user's own code, so they are right for tensors, symbolic numbers and outside objects alike.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_NOTHING: Any = object()


# Iteration


def drive_iterator(iterator: Any) -> Iterator[Any]:
    while True:
        try:
            item = next(iterator)
        except StopIteration:
            return
        yield item


def iterate_by_index(sequence: Any) -> Iterator[Any]:
    index = 0
    while True:
        try:
            item = sequence[index]
        except IndexError:
            return
        yield item
        index += 1


def iterate_backwards(sequence: Any) -> Iterator[Any]:
    return (sequence[index] for index in range(len(sequence) - 1, -1, -1))


def iterate_until(function: Callable[[], Any], sentinel: Any) -> Iterator[Any]:
    while (item := function()) != sentinel:
        yield item


def map_(function: Callable[..., Any], *iterables: Any, strict: bool = False) -> Iterator[Any]:
    return (function(*items) for items in zip(*iterables, strict=strict))


def filter_(predicate: Callable[[Any], Any] | None, iterable: Any) -> Iterator[Any]:
    return (item for item in iterable if (item if predicate is None else predicate(item)))


def filter_false(predicate: Callable[[Any], Any] | None, iterable: Any) -> Iterator[Any]:
    return (item for item in iterable if not (item if predicate is None else predicate(item)))


def star_map(function: Callable[..., Any], iterable: Any) -> Iterator[Any]:
    return (function(*items) for items in iterable)


def chain_from_iterable(iterables: Any) -> Iterator[Any]:
    return (item for iterable in iterables for item in iterable)


def compress(data: Any, selectors: Any) -> Iterator[Any]:
    return (item for item, selected in zip(data, selectors) if selected)


def take_while(predicate: Callable[[Any], Any], iterable: Any) -> Iterator[Any]:
    for item in iterable:
        if not predicate(item):
            return
        yield item


def drop_while(predicate: Callable[[Any], Any], iterable: Any) -> Iterator[Any]:
    dropping = True
    for item in iterable:
        dropping = dropping and bool(predicate(item))
        if not dropping:
            yield item


def accumulate(iterable: Any, func: Any = None, *, initial: Any = None) -> Iterator[Any]:
    total = _NOTHING if initial is None else initial
    if initial is not None:
        yield total
    for item in iterable:
        total = item if total is _NOTHING else total + item if func is None else func(total, item)
        yield total


def group_by(iterable: Any, key: Any = None) -> Iterator[Any]:
    label = _NOTHING
    group: list[Any] = []
    for item in iterable:
        found = item if key is None else key(item)
        if group and found != label:
            yield label, iter(group)
            group = []
        label = label if group else found
        group.append(item)
    if group:
        yield label, iter(group)


# Reductions


def all_(iterable: Any) -> bool:
    for item in iterable:  # noqa: SIM110
        if not item:
            return False
    return True


def any_(iterable: Any) -> bool:
    for item in iterable:  # noqa: SIM110
        if item:
            return True
    return False


def reduce(function: Callable[[Any, Any], Any], iterable: Any, initial: Any = _NOTHING) -> Any:
    total = initial
    for item in iterable:
        total = item if total is _NOTHING else function(total, item)
    if total is _NOTHING:
        raise TypeError("reduce() of empty iterable with no initial value")
    return total


def product(iterable: Any, *, start: Any = 1) -> Any:
    return reduce(operator.mul, iterable, start)


def extreme(is_better: Callable[[Any, Any], Any], items: list[Any], key: Any = None, default: Any = _NOTHING) -> Any:
    if not items:
        if default is _NOTHING:
            raise ValueError("arg is an empty sequence")
        return default
    scores = items if key is None else [key(item) for item in items]
    best = 0
    for index in range(1, len(items)):
        if is_better(scores[index], scores[best]):
            best = index
    return items[best]


def sort(iterable: Any, *, key: Any = None, reverse: bool = False) -> list[Any]:
    items = list(iterable)
    scores = items if key is None else [key(item) for item in items]
    return [items[index] for index in sorted_indices(scores, bool(reverse))]


def sorted_indices(scores: list[Any], reverse: bool) -> list[int]:
    """Never traced: its model compares the scores through the tracer."""
    return sorted(range(len(scores)), key=scores.__getitem__, reverse=reverse)


# Sequences


def contains(iterable: Any, wanted: Any) -> bool:
    return any(item is wanted or item == wanted for item in iterable)


def index_of(items: list[Any], wanted: Any, start: int = 0, stop: int | None = None) -> int:
    for index in range(len(items))[start:stop]:
        if items[index] is wanted or items[index] == wanted:
            return index
    raise ValueError("the value is not in the sequence")


def count_of(items: list[Any], wanted: Any) -> int:
    return len([item for item in items if item is wanted or item == wanted])


def compare_sequences(left: list[Any], right: list[Any], name: str) -> Any:
    is_equality = name == "__eq__" or name == "__ne__"
    if is_equality and len(left) != len(right):
        return name == "__ne__"
    for a, b in zip(left, right):
        if not (a is b or a == b):
            return name == "__ne__" if is_equality else getattr(operator, name)(a, b)
    return getattr(operator, name)(len(left), len(right))


def bisect_right(items: Any, x: Any, lo: int = 0, hi: int | None = None, *, key: Any = None) -> int:
    return _bisect(items, lambda item: x < (item if key is None else key(item)), lo, hi)


def bisect_left(items: Any, x: Any, lo: int = 0, hi: int | None = None, *, key: Any = None) -> int:
    return _bisect(items, lambda item: not (item if key is None else key(item)) < x, lo, hi)


def _bisect(items: Any, is_past: Callable[[Any], Any], low: int, high: int | None) -> int:
    high = len(items) if high is None else high
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if is_past(items[middle]) else (middle + 1, high)
    return low


# Mappings


def unpack_mapping(mapping: Any) -> dict[Any, Any]:
    if not hasattr(mapping, "keys"):
        raise TypeError(f"{type(mapping).__name__!r} object is not a mapping")
    return {key: mapping[key] for key in mapping.keys()}  # noqa: SIM118


def dict_from_keys(cls: Any, keys: Iterable[Any], value: Any = None) -> Any:
    mapping = cls()
    for key in keys:
        mapping[key] = value
    return mapping


def dict_union(left: Any, right: Any) -> Any:
    return dict_union_in_place(left.copy(), right) if isinstance(right, dict) else NotImplemented


def dict_union_in_place(left: Any, right: Any) -> Any:
    left.update(right)
    return left


def dicts_equal(left: dict[Any, Any], right: dict[Any, Any], ordered: bool) -> bool:
    if len(left) != len(right) or (ordered and list(left) != list(right)):
        return False
    return all(key in right and (value is right[key] or value == right[key]) for key, value in left.items())


def default_dict_missing(mapping: Any, key: Any) -> Any:
    if mapping.default_factory is None:
        raise KeyError(key)
    value = mapping[key] = mapping.default_factory()
    return value


def default_dict_copy(mapping: Any) -> Any:
    return type(mapping)(mapping.default_factory, mapping)


def count_elements(counts: Any, iterable: Any) -> None:
    for item in iterable:
        counts[item] = counts.get(item, 0) + 1


# Objects


def call_partial(partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    return partial.func(*partial.args, *args, **{**partial.keywords, **kwargs})


def call_on_none(function: Any, *args: Any) -> Any:
    return function(None, *args)


def attribute_getter(*paths: str) -> Callable[[Any], Any]:
    def get(owner: Any) -> Any:
        found = tuple(reduce(getattr, path.split("."), owner) for path in paths)
        return found if len(paths) > 1 else found[0]

    return get


def item_getter(*keys: Any) -> Callable[[Any], Any]:
    return lambda owner: tuple(owner[key] for key in keys) if len(keys) > 1 else owner[keys[0]]


def method_caller(name: str, /, *args: Any, **kwargs: Any) -> Callable[[Any], Any]:
    return lambda owner: getattr(owner, name)(*args, **kwargs)


def init_namespace(namespace: Any, mapping: Any = (), /, **attributes: Any) -> None:
    namespace.__dict__.update(mapping, **attributes)


def namespaces_equal(left: Any, right: Any) -> Any:
    return vars(left) == vars(right) if isinstance(right, type(left)) else NotImplemented


def not_equal(left: Any, right: Any) -> Any:
    cls: Any = type(left)
    equal = cls.__eq__(left, right)
    return equal if equal is NotImplemented else not equal


def new_object(cls: Any, *args: Any) -> Any:
    return cls.__new__(cls, *args)


def default_state(instance: Any) -> Any:
    names = [name for cls in type(instance).__mro__ for name in _slot_names(cls) if hasattr(instance, name)]
    attributes = dict(getattr(instance, "__dict__", {})) or None
    return (attributes, {name: getattr(instance, name) for name in names}) if names else attributes


def _slot_names(cls: type) -> list[str]:
    slots = cls.__dict__.get("__slots__", ())
    return [name for name in ([slots] if isinstance(slots, str) else slots) if name not in ("__dict__", "__weakref__")]


def reduce_object(instance: Any, protocol: int) -> Any:
    cls = type(instance)
    if cls.__reduce__ is not object.__reduce__:
        return instance.__reduce__()
    args = instance.__getnewargs__() if hasattr(cls, "__getnewargs__") else ()
    items = iter(instance) if isinstance(instance, list) else None
    pairs = iter(instance.items()) if isinstance(instance, dict) else None
    return new_object, (cls, *args), instance.__getstate__(), items, pairs


def reduce_mapping(mapping: Any) -> Any:
    args = (mapping.default_factory,) if hasattr(mapping, "default_factory") else ()
    return type(mapping), args, mapping.__getstate__(), None, iter(mapping.items())


def reduce_namespace(namespace: Any) -> Any:
    return type(namespace), (), dict(namespace.__dict__)


def get_cached_property(descriptor: Any, instance: Any, owner: Any = None) -> Any:
    """Without the lock that Python 3.11 takes. Later versions have dropped it."""
    if instance is None:
        return descriptor
    cache = instance.__dict__
    if descriptor.attrname not in cache:
        cache[descriptor.attrname] = descriptor.func(instance)
    return cache[descriptor.attrname]


def group_tensors(lists: list[list[Any]], with_indices: bool = False) -> dict[Any, Any]:
    """Sorts parallel lists of tensors by device and dtype, for the `foreach` operators."""
    groups: dict[Any, Any] = {}
    for index, first in enumerate(lists[0]):
        grouped, indices = groups.setdefault((first.device, first.dtype), ([[] for _ in lists], []))
        for target, tensors in zip(grouped, lists):
            if tensors:
                target.append(tensors[index])
        if with_indices:
            indices.append(index)
    return groups


# Pattern matching


def match_keys(subject: Any, keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    values = []
    for key in keys:
        values.append(subject.get(key, _NOTHING))
        if values[-1] is _NOTHING:
            return None
    return tuple(values)


_SELF_MATCHING = (bool, bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple)


def match_class(subject: Any, cls: Any, keywords: tuple[str, ...], positional: int) -> tuple[Any, ...] | None:
    if not isinstance(subject, cls):
        return None
    values = []
    names = getattr(cls, "__match_args__", None) if positional else ()
    if names is None and positional == 1 and issubclass(cls, _SELF_MATCHING):
        values = [subject]
        names = ()
    elif names is None or len(names) < positional:
        raise TypeError(f"{cls.__name__}() accepts fewer positional sub-patterns than the {positional} given")
    for name in (*names[:positional], *keywords):
        values.append(getattr(subject, name, _NOTHING))
        if values[-1] is _NOTHING:
            return None
    return tuple(values)
