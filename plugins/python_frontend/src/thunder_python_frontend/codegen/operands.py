"""The leaves of a line: variables, and references to objects."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import attrs

from thunder_core import AnyProxy

Operand: TypeAlias = object
"""A `Variable`, a `Pinned` object, a source, a literal, or a tuple, list or dict of operands."""

Show = Callable[[Operand], str]
"""Gives the Python for an operand."""

Finder = tuple[Any, ...]
"""A module-level function and its arguments, which find an object in another process."""


class Variable(AnyProxy):
    """A variable of a prologue or an epilogue. It gets its name last, since most variables are inlined."""

    __slots__ = ("hint", "kind")

    def __init__(self, hint: str) -> None:
        self.hint = hint
        self.kind: type | None = None  # of the object that it holds, once that is guarded
        self.name = ""
        self.value = None


class Pinned:
    """A reference to one particular object, which generated code knows by `name`.

    It pickles its target, so that a pickler can store a class or a function by import path. An object that has no
    such path, as a class's namespace and a closure's cell do not, is pickled as its `finder`.
    """

    __slots__ = ("finder", "name", "target")

    def __init__(self, target: Any, name: str, finder: Finder | None = None) -> None:
        self.target = target
        self.name = name
        self.finder = finder

    def __reduce__(self) -> tuple[Any, ...]:
        if self.finder is None:
            return type(self), (self.target, self.name)
        return find_again, (self.name, self.finder)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name})"


class Constant(Pinned):
    """A reference to data that is too large for a literal. A copy of it would do as well."""

    __slots__ = ()


def find_again(name: str, finder: Finder) -> Pinned:
    """Unpickle a `Pinned` by calling its finder. A `Pinned` among the arguments is passed as its target."""
    function, *args = (part.target if isinstance(part, Pinned) else part for part in finder)
    return Pinned(function(*args), name, finder)


@attrs.define(eq=False)
class ExternalObject:
    """An object that existed before the call. The prologue has it as `source`; `path` says so in words."""

    value: Any
    source: Variable | Pinned
    path: str

    @property
    def is_pinned(self) -> bool:
        """Whether every call has this very object, and not just one like it."""
        return type(self.source) is Pinned
