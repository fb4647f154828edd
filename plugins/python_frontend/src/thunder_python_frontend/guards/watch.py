"""Tells in a few microseconds that none of a thousand dicts and objects has changed.

From Python 3.12 this rests on the C API's dict watchers. Python 3.11 has none, so there it reads versions from memory.
Either way is tested before use; where the test fails, prologues simply run in full.
"""

from __future__ import annotations

import collections
import functools
import gc
import sys
import sysconfig
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from thunder_python_frontend.guards.snapshots import Targets

if sys.version_info >= (3, 12):
    from thunder_python_frontend.guards.snapshots import Snapshot
else:
    from thunder_python_frontend.guards.memory_snapshots import Snapshot

FUNCTION_ATTRIBUTES = ("__name__", "__code__", "__defaults__", "__kwdefaults__", "__globals__", "__closure__")
"""What a watch on a function covers."""

_LIGHT = (types.FunctionType, type(None), bool, str)
_DICTS = (dict, collections.OrderedDict)
_DICT_VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()))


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
    return bool(kind.__weakrefoffset__) and Snapshot.sees_dict_of(target)


def _viewed(view: Any) -> Any:
    return gc.get_referents(view)[0]


class Watch:
    """Remembers the state of some objects.

    Instances are held weakly. `on_death` is called when one is freed, since its dicts may then hold the last weights.
    """

    def __init__(self, objects: Iterable[Any], on_death: Callable[[Any], None]) -> None:
        targets = Targets([], [], [], [], [])
        unwrapped = [_viewed(target) if type(target) in _DICT_VIEWS else target for target in objects]
        for target in {id(target): target for target in unwrapped}.values():
            if type(target) in _DICTS:
                targets.dicts.append(target)
            elif type(target) is types.FunctionType:
                targets.functions.append(target)
            elif type(target) is types.CellType:
                targets.cells.append(target)
            elif issubclass(type(target), type):
                targets.classes.append(target)
            else:
                targets.instances.append(weakref.ref(target, on_death))
        self._snapshot = Snapshot(targets)

    def is_unchanged(self) -> bool:
        """Whether every object is alive and as it was when the watch was made."""
        return self._snapshot.holds()


@functools.cache
def is_available() -> bool:
    """Whether watches work in this interpreter."""
    has_gil = sys.implementation.name == "cpython" and not sysconfig.get_config_var("Py_GIL_DISABLED")
    return has_gil and Snapshot.is_possible() and _sees_every_change()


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
    options: dict[int, int] = {}
    cell = types.CellType()
    changes: list[Callable[[], Any]] = [
        lambda: setattr(sample, "flag", True),
        lambda: setattr(sample, "flag", False),
        lambda: delattr(sample, "flag"),
        lambda: setattr(sample, "__dict__", {}),
        lambda: hooks.setdefault(0, 0),
        lambda: options.update({0: 0}),
        lambda: setattr(Sample, "flag", True),
        lambda: setattr(Sample, "__bases__", (Base, Other)),
        lambda: setattr(sample, "__class__", Other),
        lambda: setattr(cell, "cell_contents", None),
        lambda: delattr(cell, "cell_contents"),
        lambda: setattr(function, "__name__", "renamed"),
        lambda: setattr(function, "__defaults__", (1,)),
        lambda: setattr(function, "__kwdefaults__", {}),
        lambda: setattr(function, "__code__", _sees_every_change.__code__),
    ]
    for change in changes:
        watch = Watch([sample, vars(sample), hooks, options, Sample, vars(Sample), function, cell], lambda _: None)
        was_quiet = watch.is_unchanged()
        change()
        if not was_quiet or watch.is_unchanged():
            return False
    return True
