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
import weakref
from typing import Any, NamedTuple

from thunder_python_frontend.private import dict_version

MRO = type.__dict__["__mro__"]

_PLAIN_LOOKUPS = (object.__getattribute__, types.ModuleType.__getattribute__)
_defaults = operator.attrgetter("__defaults__", "__kwdefaults__")


class Targets(NamedTuple):
    """The objects of a snapshot, by kind."""

    dicts: list[dict[Any, Any]]
    functions: list[types.FunctionType]
    cells: list[types.CellType]
    classes: list[type]
    instances: list[weakref.ref[Any]]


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
        self._dicts = targets.dicts
        self._versions = list(map(dict_version, targets.dicts))
        self._epoch: int | None = None
        # The watcher ignores the event of copying a whole dict into an empty one.
        self._empty = [table for table in targets.dicts if type(table) is dict and not table]
        self._classes = targets.classes
        self._orders = list(map(MRO.__get__, targets.classes))
        self._instances: list[tuple[weakref.ref[Any], type, dict[str, Any]]] = []
        self._unusual_instances: list[tuple[weakref.ref[Any], type, dict[str, Any]]] = []
        for reference in targets.instances:
            instance = reference()
            group = self._instances if type(instance).__getattribute__ in _PLAIN_LOOKUPS else self._unusual_instances
            group.append((reference, type(instance), object.__getattribute__(instance, "__dict__")))

        # Each read of a function's code or defaults calls the audit hooks, so the collector is asked for all at once.
        self._unset_cells = [cell for cell in targets.cells if not gc.get_referents(cell)]
        self._holders = (*targets.functions, *(cell for cell in targets.cells if gc.get_referents(cell)))
        self._referents = gc.get_referents(*self._holders)
        # Comparing two lists is quick, but takes a default of 1.0 for 1. So values are also compared by identity.
        is_value = (
            type(holder) is types.CellType
            or (referent is not None and any(referent is value for value in _defaults(holder)))
            for holder in self._holders
            for referent in gc.get_referents(holder)
        )
        positions = itertools.compress(itertools.count(), is_value)
        self._values = [(position, self._referents[position]) for position in positions]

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

    def holds(self) -> bool:
        """Whether all is as it was."""
        return self._dicts_hold() and self._objects_hold() and self._functions_and_cells_hold()

    def _dicts_hold(self) -> bool:
        epoch = _clock.epoch()
        if epoch != self._epoch:
            if list(map(dict_version, self._dicts)) != self._versions:
                return False
            self._epoch = epoch
        return not any(self._empty)

    def _objects_hold(self) -> bool:
        for reference, cls, namespace in self._instances:
            if type(instance := reference()) is not cls or instance.__dict__ is not namespace:
                return False
        for reference, cls, namespace in self._unusual_instances:
            instance = reference()
            if type(instance) is not cls or object.__getattribute__(instance, "__dict__") is not namespace:
                return False
        return list(map(MRO.__get__, self._classes)) == self._orders

    def _functions_and_cells_hold(self) -> bool:
        referents = gc.get_referents(*self._holders)
        if len(referents) != len(self._referents) or (self._unset_cells and gc.get_referents(*self._unset_cells)):
            return False
        for position, value in self._values:
            if referents[position] is not value:
                return False
        try:
            return referents == self._referents
        except Exception:  # a function has new attributes, such as tensors, that cannot be compared
            return False
