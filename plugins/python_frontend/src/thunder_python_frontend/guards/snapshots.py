"""Snapshots that rest on the dict watchers of Python 3.12 and later.

The watcher is PyTorch's, which gives each dict a version. Its callback is native code that touches no Python object, so
it is safe while an exception is in flight, on any thread and during shutdown. One through ctypes would not be.
No watcher sees a cell, a function's name, or an object's class or `__dict__` replaced, so those are compared directly.
"""

from __future__ import annotations

import gc
import inspect
import itertools
import operator
import types
from typing import Any, NamedTuple

from thunder_python_frontend.private import dict_version

MRO = type.__dict__["__mro__"]

_PLAIN_LOOKUPS = (object.__getattribute__, types.ModuleType.__getattribute__)
_REPLACEABLE = operator.attrgetter("__name__", "__code__", "__defaults__", "__kwdefaults__")


class Targets(NamedTuple):
    """The objects of a snapshot, by kind. It keeps all but the instances alive."""

    dicts: list[dict[Any, Any]]
    functions: list[types.FunctionType]
    cells: list[types.CellType]
    classes: list[type]
    instances: list[Any]


class _Clock:
    """Tells whether any watched dict of the process has been written to, without looking at each."""

    def __init__(self) -> None:
        self._last = self._epoch = -1

    def epoch(self) -> int:
        """Give a number that stays the same only while none is written to."""
        expected = self._last + 1
        now = dict_version({})  # all versions come from one counter, so a gap means a write
        if now != expected:
            self._epoch = now  # before `_last`, so that no other thread sees that and the old epoch
        self._last = now
        return self._epoch


_clock = _Clock()


class Snapshot:
    """The versions of some dicts, and what some other objects refer to."""

    def __init__(self, targets: Targets) -> None:
        self._targets = targets._replace(instances=[])
        self._epoch: int | None = None
        self._versions = list(map(dict_version, targets.dicts))
        # The watcher ignores the event of copying a whole dict into an empty one.
        self._empty = [table for table in targets.dicts if type(table) is dict and not table]
        self._unset_cells = [cell for cell in targets.cells if not gc.get_referents(cell)]
        self._set_cells = [cell for cell in targets.cells if gc.get_referents(cell)]
        self._has_plain_lookup = [type(each).__getattribute__ in _PLAIN_LOOKUPS for each in targets.instances]
        self._has_own_lookup = [not is_plain for is_plain in self._has_plain_lookup]
        self._types = list(map(type, targets.instances))
        self._referents = self._read_referents(targets.instances)

    @staticmethod
    def is_possible() -> bool:
        """Whether this process has all that a snapshot needs."""
        return True

    @staticmethod
    def sees_dict_of(instance: object) -> bool:
        """Whether the instance has a `__dict__` that can be read without running its code."""
        for cls in MRO.__get__(type(instance)):
            if (descriptor := vars(cls).get("__dict__")) is not None:
                return inspect.isgetsetdescriptor(descriptor) or inspect.ismemberdescriptor(descriptor)
        return False

    def holds(self, instances: list[Any]) -> bool:
        """Whether all is as it was. `instances` has `None` for each that has been freed."""
        epoch = _clock.epoch()
        if epoch != self._epoch:
            if list(map(dict_version, self._targets.dicts)) != self._versions:
                return False
            self._epoch = epoch
        if any(self._empty) or gc.get_referents(*self._unset_cells):
            return False
        if not all(map(operator.is_, map(type, instances), self._types)):
            return False
        referents = self._read_referents(instances)
        return len(referents) == len(self._referents) and all(map(operator.is_, referents, self._referents))

    def _read_referents(self, instances: list[Any]) -> list[Any]:
        special = itertools.compress(instances, self._has_own_lookup)
        return [
            *map(vars, itertools.compress(instances, self._has_plain_lookup)),
            *map(object.__getattribute__, special, itertools.repeat("__dict__")),
            *map(MRO.__get__, self._targets.classes),
            *itertools.chain.from_iterable(map(_REPLACEABLE, self._targets.functions)),
            *gc.get_referents(*self._set_cells),
        ]
