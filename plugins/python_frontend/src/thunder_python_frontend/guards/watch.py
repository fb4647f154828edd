"""Tells in a few microseconds that none of a thousand dicts and objects has changed.

Up to Python 3.12 a dict carries a version, which every write renews. A watch gathers those versions, and the few
pointers that say what an object's class and `__dict__` are, straight from memory in one vectorised read. The layout
is CPython's own business, so it is tested before use; where the test fails, prologues simply run in full.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import gc
import operator
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

_WORD = 8
_TYPE = 1  # in words from the start of an object
_DICT_VERSION = 3
_MANAGED_DICT = -3
_HAS_MANAGED_DICT = 1 << 4
_CELL_CONTENTS = 2
_FUNCTION_FIELDS = range(2, 10)

FUNCTION_ATTRIBUTES = ("__name__", "__code__", "__defaults__", "__kwdefaults__", "__globals__", "__closure__")
"""What a watch on a function covers."""

_LIGHT = (types.FunctionType, type(None), bool, str)
_DICTS = (dict, collections.OrderedDict)
_DICT_VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()))


@functools.cache
def _memory() -> Any:
    """The address space as an array of words, starting from the second."""
    import numpy

    everything: Any = (ctypes.c_char * (1 << 56)).from_address(_WORD)
    return numpy.frombuffer(everything, dtype=numpy.uint64)


def _index(target: Any, word: int) -> int:
    return id(target) // _WORD + word - 1


def can_watch(target: Any) -> bool:
    """Whether a `Watch` would see every change of this object that a guard can depend on."""
    kind = type(target)
    if kind in _DICT_VIEWS:
        return type(_viewed(target)) is dict
    if kind is types.CellType:  # a watch holds the contents, so only those that are no burden
        return all(type(held) in _LIGHT or issubclass(type(held), type) for held in gc.get_referents(target))
    if issubclass(kind, threading.local):  # each thread sees another dict
        return False
    if kind in _DICTS or kind is types.FunctionType or issubclass(kind, type):
        return True
    return bool(kind.__weakrefoffset__) and _dict_word(target) is not None


def _viewed(view: Any) -> Any:
    return gc.get_referents(view)[0]


def _dict_word(instance: object) -> int | None:
    offset = type(instance).__dictoffset__
    if offset <= 0 and not type(instance).__flags__ & _HAS_MANAGED_DICT:
        return None
    try:
        namespace = object.__getattribute__(instance, "__dict__")
    except (AttributeError, TypeError):
        return None
    word = offset // _WORD if offset > 0 else _MANAGED_DICT
    return word if _memory()[_index(instance, word)] == id(namespace) else None


class Watch:
    """A snapshot of the versions and pointers of some objects.

    Instances are held weakly. `on_death` is called when one is freed, since its dicts may then hold the last weights.
    """

    def __init__(self, targets: Iterable[Any], on_death: Callable[[Any], None]) -> None:
        import numpy

        indices: list[int] = []
        self._held: list[Any] = []  # so that no other object can take their addresses
        self._instances: list[weakref.ref[Any]] = []
        for target in targets:
            indices += self._add(_viewed(target) if type(target) in _DICT_VIEWS else target, on_death)
        self._indices = numpy.array(sorted(set(indices)), dtype=numpy.intp)
        self._read = _memory().take
        self._expected = self._read(self._indices).tobytes()

    def _add(self, target: Any, on_death: Callable[[Any], None]) -> Sequence[int]:
        if type(target) in _DICTS:
            self._held.append(target)
            return [_index(target, _DICT_VERSION)]
        if type(target) is types.FunctionType:
            self._held += (target, *(getattr(target, name) for name in FUNCTION_ATTRIBUTES))
            return [_index(target, word) for word in _FUNCTION_FIELDS]
        if type(target) is types.CellType:
            self._held += (target, *gc.get_referents(target))
            return [_index(target, _CELL_CONTENTS)]
        if issubclass(type(target), type):
            mro = type.__dict__["__mro__"].__get__(target)
            self._held += (target, mro)
            return [_index(target, _mro_word())]
        self._instances.append(weakref.ref(target, on_death))
        self._held += (type(target), object.__getattribute__(target, "__dict__"))
        return [_index(target, _TYPE), _index(target, _dict_word(target) or _TYPE)]

    def is_unchanged(self) -> bool:
        """Whether every object is alive and as it was when the watch was made."""
        alive = tuple(map(operator.call, self._instances))  # until their memory has been read
        return type(None) not in map(type, alive) and self._read(self._indices).tobytes() == self._expected


@functools.cache
def _mro_word() -> int:
    return next(
        word for word in range(type.__basicsize__ // _WORD) if _memory()[_index(Watch, word)] == id(Watch.__mro__)
    )


@functools.cache
def is_available() -> bool:
    """Whether watches work in this interpreter."""
    is_known = sys.implementation.name == "cpython" and sys.version_info < (3, 13) and sys.maxsize > 1 << 32
    return is_known and "numpy" in sys.modules and _sees_every_change()


def _sees_every_change() -> bool:
    class Base:
        pass

    class Other:
        pass

    class Sample(Base):
        pass

    def function(argument: int = 0) -> None:
        pass

    sample = Sample()
    hooks = collections.OrderedDict[int, int]()
    cell = types.CellType()
    changes: list[Callable[[], Any]] = [
        lambda: setattr(sample, "flag", True),
        lambda: setattr(sample, "flag", False),
        lambda: delattr(sample, "flag"),
        lambda: setattr(sample, "__dict__", {}),
        lambda: hooks.setdefault(0, 0),
        lambda: setattr(Sample, "flag", True),
        lambda: setattr(Sample, "__bases__", (Base, Other)),
        lambda: setattr(sample, "__class__", Other),
        lambda: setattr(cell, "cell_contents", None),
        lambda: setattr(function, "__name__", "renamed"),
        lambda: setattr(function, "__defaults__", (1,)),
        lambda: setattr(function, "__kwdefaults__", {}),
        lambda: setattr(function, "__code__", _sees_every_change.__code__),
    ]
    for change in changes:
        watch = Watch([sample, vars(sample), hooks, Sample, vars(Sample), function, cell], lambda _: None)
        was_quiet = watch.is_unchanged()
        change()
        if not was_quiet or watch.is_unchanged():
            return False
    return True
