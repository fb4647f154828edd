"""Snapshots for Python 3.11, which has no dict watchers.

There a dict carries a version, which every write renews. A snapshot gathers those versions, and the few pointers that
say what an object's class and `__dict__` are, straight from memory in one vectorised read.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import operator
import sys
from typing import Any

from thunder_python_frontend.guards.snapshots import MRO, Targets

_WORD = 8
_TYPE = 1  # in words from the start of an object
_DICT_VERSION = 3
_MANAGED_DICT = -3
_HAS_MANAGED_DICT = 1 << 4
_CELL_CONTENTS = 2
_FUNCTION_FIELDS = range(2, 10)


@functools.cache
def _memory() -> Any:
    """The address space as an array of words, starting from the second."""
    import numpy

    everything: Any = (ctypes.c_char * (1 << 56)).from_address(_WORD)
    return numpy.frombuffer(everything, dtype=numpy.uint64)


def _index(target: Any, word: int) -> int:
    return id(target) // _WORD + word - 1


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


@functools.cache
def _mro_word() -> int:
    words = range(type.__basicsize__ // _WORD)
    return next(word for word in words if _memory()[_index(Snapshot, word)] == id(Snapshot.__mro__))


class Snapshot:
    """The words of memory that change when one of some objects does."""

    def __init__(self, targets: Targets) -> None:
        import numpy

        dicts, functions, cells, classes, self._instances = targets
        instances = list(map(operator.call, self._instances))
        # So that no other object can take their addresses.
        self._held = [dicts, functions, cells, classes, gc.get_referents(*cells), *map(MRO.__get__, classes)]
        self._held += ((each.__name__, each.__code__, each.__defaults__, each.__kwdefaults__) for each in functions)
        self._held += ((type(each), object.__getattribute__(each, "__dict__")) for each in instances)
        indices = [
            *(_index(table, _DICT_VERSION) for table in dicts),
            *(_index(function, word) for function in functions for word in _FUNCTION_FIELDS),
            *(_index(cell, _CELL_CONTENTS) for cell in cells),
            *(_index(cls, _mro_word()) for cls in classes),
            *(_index(each, word) for each in instances for word in (_TYPE, _dict_word(each) or _TYPE)),
        ]
        self._indices = numpy.array(sorted(set(indices)), dtype=numpy.intp)
        self._read = _memory().take
        self._expected = self._read(self._indices).tobytes()

    @staticmethod
    def is_possible() -> bool:
        """Whether this process has all that a snapshot needs."""
        return sys.maxsize > 1 << 32 and "numpy" in sys.modules

    @staticmethod
    def sees_dict_of(instance: object) -> bool:
        """Whether the instance has a `__dict__` in a known place."""
        return _dict_word(instance) is not None

    def holds(self) -> bool:
        """Whether all is as it was."""
        alive = tuple(map(operator.call, self._instances))  # until their memory has been read
        return type(None) not in map(type, alive) and self._read(self._indices).tobytes() == self._expected
