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

        # The collector tells what all the objects refer to in one call. Reading their attributes takes much longer, not
        # least because each read of a function's code or defaults calls the audit hooks.
        self._unset_cells = [cell for cell in targets.cells if not gc.get_referents(cell)]
        self._holders = [*targets.functions, *(cell for cell in targets.cells if gc.get_referents(cell))]
        self._weak_holders: list[weakref.ref[Any]] = []
        self._other_instances: list[tuple[weakref.ref[Any], type, dict[str, Any]]] = []
        for reference in targets.instances:
            instance = reference()
            cls, namespace = type(instance), object.__getattribute__(instance, "__dict__")
            if set(map(id, gc.get_referents(instance))) == {id(cls), id(namespace)}:
                self._weak_holders.append(reference)
            else:  # such as one that keeps its attributes inline
                self._other_instances.append((reference, cls, namespace))
        self._referents = self._read_referents()
        # Comparing lists is quick, but takes a dict for an equal one, and 1.0 for 1. So those must also be identical.
        holders = [*self._holders, *map(operator.call, self._weak_holders)]
        is_value = (_is_value_of(holder, each) for holder in holders for each in gc.get_referents(holder))
        self._values = list(itertools.compress(enumerate(self._referents), is_value))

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
        return self._dicts_hold() and self._referents_hold() and self._others_hold()

    def _dicts_hold(self) -> bool:
        epoch = _clock.epoch()
        if epoch != self._epoch:
            if list(map(dict_version, self._dicts)) != self._versions:
                return False
            self._epoch = epoch
        return not any(self._empty)

    def _read_referents(self) -> list[Any]:
        return gc.get_referents(*self._holders, *map(operator.call, self._weak_holders))

    def _referents_hold(self) -> bool:
        referents = self._read_referents()
        if len(referents) != len(self._referents) or (self._unset_cells and gc.get_referents(*self._unset_cells)):
            return False
        for position, value in self._values:
            if referents[position] is not value:
                return False
        try:
            return referents == self._referents
        except Exception:  # a function has new attributes, such as tensors, that cannot be compared
            return False

    def _others_hold(self) -> bool:
        for reference, cls, namespace in self._other_instances:
            instance = reference()
            if type(instance) is not cls or object.__getattribute__(instance, "__dict__") is not namespace:
                return False
        return list(map(MRO.__get__, self._classes)) == self._orders


def _is_value_of(holder: Any, referent: Any) -> bool:
    if type(holder) is types.FunctionType:
        return referent is not None and (referent is holder.__defaults__ or referent is holder.__kwdefaults__)
    return referent is not type(holder) or type(holder) is types.CellType
