"""Python versions of the C functions that call back into the program or look inside its objects.

These are traced like the user's own code, so they are right for tensors, symbolic numbers and external objects alike.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_NOTHING: Any = object()


# Iteration


def drive_iterator(iterator: Any) -> Iterator[Any]:
    """Yield the items of an iterator whose `__next__` is written in Python."""
    while True:
        try:
            item = next(iterator)
        except StopIteration:
            return
        yield item


def iterate_by_index(sequence: Any) -> Iterator[Any]:
    """Iterate over an object that has `__getitem__` and no `__iter__`."""
    index = 0
    while True:
        try:
            item = sequence[index]
        except IndexError:
            return
        yield item
        index += 1


def iterate_backwards(sequence: Any) -> Iterator[Any]:
    """Do what `reversed` does for a sequence without `__reversed__`."""
    return (sequence[index] for index in range(len(sequence) - 1, -1, -1))


def iterate_until(function: Callable[[], Any], sentinel: Any) -> Iterator[Any]:
    """Do what `iter(function, sentinel)` does."""
    while (item := function()) != sentinel:
        yield item


def map_(function: Callable[..., Any], *iterables: Any, strict: bool = False) -> Iterator[Any]:
    """Do what `map` does."""
    return (function(*items) for items in zip(*iterables, strict=strict))


def filter_(predicate: Callable[[Any], Any] | None, iterable: Any) -> Iterator[Any]:
    """Do what `filter` does."""
    return (item for item in iterable if (item if predicate is None else predicate(item)))


def filter_false(predicate: Callable[[Any], Any] | None, iterable: Any) -> Iterator[Any]:
    """Do what `itertools.filterfalse` does."""
    return (item for item in iterable if not (item if predicate is None else predicate(item)))


def star_map(function: Callable[..., Any], iterable: Any) -> Iterator[Any]:
    """Do what `itertools.starmap` does."""
    return (function(*items) for items in iterable)


def chain_from_iterable(iterables: Any) -> Iterator[Any]:
    """Do what `itertools.chain.from_iterable` does."""
    return (item for iterable in iterables for item in iterable)


def compress(data: Any, selectors: Any) -> Iterator[Any]:
    """Do what `itertools.compress` does."""
    return (item for item, selected in zip(data, selectors) if selected)


def take_while(predicate: Callable[[Any], Any], iterable: Any) -> Iterator[Any]:
    """Do what `itertools.takewhile` does."""
    for item in iterable:
        if not predicate(item):
            return
        yield item


def drop_while(predicate: Callable[[Any], Any], iterable: Any) -> Iterator[Any]:
    """Do what `itertools.dropwhile` does."""
    dropping = True
    for item in iterable:
        dropping = dropping and bool(predicate(item))
        if not dropping:
            yield item


def accumulate(iterable: Any, func: Any = None, *, initial: Any = None) -> Iterator[Any]:
    """Do what `itertools.accumulate` does."""
    total = _NOTHING if initial is None else initial
    if initial is not None:
        yield total
    for item in iterable:
        if total is _NOTHING:
            total = item
        elif func is None:
            total = total + item
        else:
            total = func(total, item)
        yield total


def group_by(iterable: Any, key: Any = None) -> Iterator[Any]:
    """Do what `itertools.groupby` does."""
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
    """Do what `all` does."""
    for item in iterable:  # noqa: SIM110
        if not item:
            return False
    return True


def any_(iterable: Any) -> bool:
    """Do what `any` does."""
    for item in iterable:  # noqa: SIM110
        if item:
            return True
    return False


def reduce(function: Callable[[Any, Any], Any], iterable: Any, initial: Any = _NOTHING) -> Any:
    """Do what `functools.reduce` does."""
    total = initial
    for item in iterable:
        total = item if total is _NOTHING else function(total, item)
    if total is _NOTHING:
        raise TypeError("reduce() of empty iterable with no initial value")
    return total


def product(iterable: Any, *, start: Any = 1) -> Any:
    """Do what `math.prod` does."""
    return reduce(operator.mul, iterable, start)


def extreme(is_better: Callable[[Any, Any], Any], items: list[Any], key: Any = None, default: Any = _NOTHING) -> Any:
    """Do what `min` or `max` does, depending on the comparison `is_better`."""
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
    """Do what `sorted` does."""
    items = list(iterable)
    scores = items if key is None else [key(item) for item in items]
    return [items[index] for index in sorted_indices(scores, bool(reverse))]


def sorted_indices(scores: list[Any], reverse: bool) -> list[int]:
    """Give the positions of the scores in sorted order. While tracing, a handler compares them instead."""
    return sorted(range(len(scores)), key=scores.__getitem__, reverse=reverse)


# Sequences


def contains(iterable: Any, wanted: Any) -> bool:
    """Do what `in` does for an iterable."""
    return any(item is wanted or item == wanted for item in iterable)


def index_of(items: list[Any], wanted: Any, start: int = 0, stop: int | None = None) -> int:
    """Do what `list.index` does."""
    for index in range(len(items))[start:stop]:
        if items[index] is wanted or items[index] == wanted:
            return index
    raise ValueError("the value is not in the sequence")


def count_of(items: list[Any], wanted: Any) -> int:
    """Do what `list.count` does."""
    return len([item for item in items if item is wanted or item == wanted])


def compare_sequences(left: list[Any], right: list[Any], name: str) -> Any:
    """Compare two sequences item by item. `name` is that of the special method."""
    is_equality = name == "__eq__" or name == "__ne__"
    if is_equality and len(left) != len(right):
        return name == "__ne__"
    for a, b in zip(left, right):
        if not (a is b or a == b):
            return name == "__ne__" if is_equality else getattr(operator, name)(a, b)
    return getattr(operator, name)(len(left), len(right))


def bisect_right(items: Any, x: Any, lo: int = 0, hi: int | None = None, *, key: Any = None) -> int:
    """Do what `bisect.bisect_right` does."""
    return _bisect(items, lambda item: x < (item if key is None else key(item)), lo, hi)


def bisect_left(items: Any, x: Any, lo: int = 0, hi: int | None = None, *, key: Any = None) -> int:
    """Do what `bisect.bisect_left` does."""
    return _bisect(items, lambda item: not (item if key is None else key(item)) < x, lo, hi)


def _bisect(items: Any, is_past: Callable[[Any], Any], low: int, high: int | None) -> int:
    high = len(items) if high is None else high
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if is_past(items[middle]) else (middle + 1, high)
    return low


# Mappings


def unpack_mapping(mapping: Any) -> dict[Any, Any]:
    """Do what `**mapping` does."""
    if not hasattr(mapping, "keys"):
        raise TypeError(f"{type(mapping).__name__!r} object is not a mapping")
    return {key: mapping[key] for key in mapping.keys()}  # noqa: SIM118


def dict_from_keys(cls: Any, keys: Iterable[Any], value: Any = None) -> Any:
    """Do what `dict.fromkeys` does."""
    mapping = cls()
    for key in keys:
        mapping[key] = value
    return mapping


def dict_union(left: Any, right: Any) -> Any:
    """Do what `|` does for dicts."""
    return dict_union_in_place(left.copy(), right) if isinstance(right, dict) else NotImplemented


def dict_union_in_place(left: Any, right: Any) -> Any:
    """Do what `|=` does for dicts."""
    left.update(right)
    return left


def dicts_equal(left: dict[Any, Any], right: dict[Any, Any], ordered: bool) -> bool:
    """Do what `==` does for dicts. With `ordered`, the order of the keys counts too."""
    if len(left) != len(right) or (ordered and list(left) != list(right)):
        return False
    return all(key in right and (value is right[key] or value == right[key]) for key, value in left.items())


def default_dict_missing(mapping: Any, key: Any) -> Any:
    """Do what `defaultdict.__missing__` does."""
    if mapping.default_factory is None:
        raise KeyError(key)
    value = mapping[key] = mapping.default_factory()
    return value


def default_dict_copy(mapping: Any) -> Any:
    """Do what `defaultdict.copy` does."""
    return type(mapping)(mapping.default_factory, mapping)


def count_elements(counts: Any, iterable: Any) -> None:
    """Do the counting of `collections.Counter`."""
    for item in iterable:
        counts[item] = counts.get(item, 0) + 1


# Objects


def call_partial(partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Do what calling a `functools.partial` does."""
    return partial.func(*partial.args, *args, **{**partial.keywords, **kwargs})


def call_on_none(function: Any, *args: Any) -> Any:
    """Call a method of `None`, to which no method can be bound."""
    return function(None, *args)


def attribute_getter(*paths: str) -> Callable[[Any], Any]:
    """Do what `operator.attrgetter` does."""

    def get(owner: Any) -> Any:
        found = tuple(reduce(getattr, path.split("."), owner) for path in paths)
        return found if len(paths) > 1 else found[0]

    return get


def item_getter(*keys: Any) -> Callable[[Any], Any]:
    """Do what `operator.itemgetter` does."""
    return lambda owner: tuple(owner[key] for key in keys) if len(keys) > 1 else owner[keys[0]]


def method_caller(name: str, /, *args: Any, **kwargs: Any) -> Callable[[Any], Any]:
    """Do what `operator.methodcaller` does."""
    return lambda owner: getattr(owner, name)(*args, **kwargs)


def init_namespace(namespace: Any, mapping: Any = (), /, **attributes: Any) -> None:
    """Do what `SimpleNamespace.__init__` does."""
    namespace.__dict__.update(mapping, **attributes)


def namespaces_equal(left: Any, right: Any) -> Any:
    """Do what `SimpleNamespace.__eq__` does."""
    return vars(left) == vars(right) if isinstance(right, type(left)) else NotImplemented


def not_equal(left: Any, right: Any) -> Any:
    """Do what `object.__ne__` does."""
    cls: Any = type(left)
    equal = cls.__eq__(left, right)
    return equal if equal is NotImplemented else not equal


def new_object(cls: Any, *args: Any) -> Any:
    """Do what `copyreg.__newobj__` does."""
    return cls.__new__(cls, *args)


def default_state(instance: Any) -> Any:
    """Do what `object.__getstate__` does."""
    names = [name for cls in type(instance).__mro__ for name in _slot_names(cls) if hasattr(instance, name)]
    attributes = dict(getattr(instance, "__dict__", {})) or None
    return (attributes, {name: getattr(instance, name) for name in names}) if names else attributes


def _slot_names(cls: type) -> list[str]:
    slots = cls.__dict__.get("__slots__", ())
    names = [slots] if isinstance(slots, str) else slots
    return [name for name in names if name not in ("__dict__", "__weakref__")]


def reduce_object(instance: Any, protocol: int) -> Any:
    """Do what `object.__reduce_ex__` does."""
    cls = type(instance)
    if cls.__reduce__ is not object.__reduce__:
        return instance.__reduce__()
    args = instance.__getnewargs__() if hasattr(cls, "__getnewargs__") else ()
    items = iter(instance) if isinstance(instance, list) else None
    pairs = iter(instance.items()) if isinstance(instance, dict) else None
    return new_object, (cls, *args), instance.__getstate__(), items, pairs


def reduce_mapping(mapping: Any) -> Any:
    """Do what `__reduce__` does for an `OrderedDict` or a `defaultdict`."""
    args = (mapping.default_factory,) if hasattr(mapping, "default_factory") else ()
    return type(mapping), args, mapping.__getstate__(), None, iter(mapping.items())


def reduce_namespace(namespace: Any) -> Any:
    """Do what `SimpleNamespace.__reduce__` does."""
    return type(namespace), (), dict(namespace.__dict__)


def get_cached_property(descriptor: Any, instance: Any, owner: Any = None) -> Any:
    """Do what `cached_property.__get__` does, without the lock that only Python 3.11 takes."""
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
    """Look up the keys of a mapping pattern, and give their values or `None`."""
    values = []
    for key in keys:
        values.append(subject.get(key, _NOTHING))
        if values[-1] is _NOTHING:
            return None
    return tuple(values)


_SELF_MATCHING = (bool, bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple)


def match_class(subject: Any, cls: Any, keywords: tuple[str, ...], positional: int) -> tuple[Any, ...] | None:
    """Test a class pattern, and give the attributes that it names or `None`."""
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
