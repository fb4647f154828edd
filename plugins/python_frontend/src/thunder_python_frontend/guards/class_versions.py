"""Replaces the guards on classes with one comparison for each class.

CPython gives a class a new version number whenever it or one of its bases changes, for the sake of its own method
cache. The number is read straight from memory, so its place is tested before use.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from thunder_core.ir.names import Names
from thunder_python_frontend.codegen.operands import Constant, Pinned, Show, Variable
from thunder_python_frontend.codegen.script import CHECK, Line, Script, variables_in

_VERSION_OFFSET = 384  # of `tp_version_tag`, in bytes
_NEVER = -1  # equals no version


def live_version(cls: type) -> ctypes.c_uint:
    """Give a view of the class's version. It is 0 from a change until the next lookup of an attribute."""
    return ctypes.c_uint.from_address(id(cls) + _VERSION_OFFSET)


def _current_version(cls: type) -> int:
    with contextlib.suppress(AttributeError):
        type.__getattribute__(cls, "a name that no class has")  # the lookup assigns a version
    return live_version(cls).value or _NEVER


@functools.cache
def is_available() -> bool:
    """Whether versions are where they are expected, and change with an attribute of a base and with the bases."""
    if sys.implementation.name != "cpython" or type.__basicsize__ < _VERSION_OFFSET + 4:
        return False
    base: Any = type("Base", (), {})
    sample: Any = type("Sample", (base,), {})
    versions = [_current_version(sample), _current_version(sample)]
    base.flag = True
    versions.append(_current_version(sample))
    sample.__bases__ = (type("Other", (), {}),)
    versions.append(_current_version(sample))
    return versions[0] == versions[1] and len(set(versions)) == 3 and _NEVER not in versions


class ClassGuards:
    """Runs a function of guards on classes. `passed` has the classes' versions at the last time that they held."""

    def __init__(self, guards: Callable[[], Any], classes: Sequence[type]) -> None:
        self.classes = classes
        self.passed = [_NEVER] * len(classes)
        self._guards = guards

    def __reduce__(self) -> tuple[Any, ...]:
        return ClassGuards, (self._guards, self.classes)

    def __call__(self) -> bool:
        # Read first, so that a change by another thread while the guards run is seen on the next call.
        versions = list(map(_current_version, self.classes)) if is_available() else self.passed
        if self._guards() is None:
            return False
        self.passed[:] = versions
        return True


class ClassesPass(NamedTuple):
    """The classes have the versions under which `guards` last held, or else `guards` hold now."""

    versions: tuple[Pinned, ...]
    passed: Pinned
    guards: Pinned

    def failure(self, show: Show) -> str:
        changes = (f"{show(version)}.value != {show(self.passed)}[{i}]" for i, version in enumerate(self.versions))
        return f"({' or '.join(changes)}) and not {show(self.guards)}()"


def with_class_versions(lines: list[Line], classes: Mapping[int, type], names: Names) -> list[Line]:
    """Merge the guards that read only classes. `classes` has each unwritten class by its id and its namespace's."""
    moved: list[Line] = []
    stable: set[Variable | None] = set()
    read: dict[int, type] = {}
    for line in lines:
        if line.reads is None or not all(id(external.value) in classes for external in line.reads):
            continue
        if stable.issuperset(variables_in(line.operation)):
            moved.append(line)
            stable.add(line.output)
            read.update((id(cls), cls) for cls in (classes[id(external.value)] for external in line.reads))
    checks = {line for line in moved if line.symbol is CHECK}
    if len(checks) < 2 or not is_available():
        return lines
    covered = {id(base) for cls in read.values() for base in _ancestors(cls)}
    watched = [cls for cls in read.values() if id(cls) not in covered]
    trace = Script("class_guards", moved).finish((), True, names)
    guards = Constant(ClassGuards(trace.python_callable(), watched), "class_guards")
    versions = tuple(Pinned(live_version(cls), f"version_of_{cls.__name__}", (live_version, cls)) for cls in watched)
    passed = Pinned(guards.target.passed, "passed_versions", (getattr, guards, "passed"))
    merged = Line(CHECK, ClassesPass(versions, passed, guards), inner=tuple(trace.body))
    return [merged, *(line for line in lines if line not in checks)]


def _ancestors(cls: type) -> Iterator[type]:
    """Yield the classes whose changes reach this one's version. A metaclass may put others into the MRO."""
    for base in type.__dict__["__bases__"].__get__(cls):
        yield base
        yield from _ancestors(base)
