"""The leaves of a line: variables, and references to objects."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import attrs

from thunder_core import AnyProxy
from thunder_core.ir.saved_forms import ByPath, Recipe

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

    A saved program has its path in its place. An object that has no path, as a class's namespace and a closure's cell
    do not, is found by its `finder`.
    """

    __slots__ = ("name", "saved_as", "target")

    def __init__(self, target: Any, name: str, finder: Finder | None = None) -> None:
        self.target = target
        self.name = name
        self.saved_as: Any = ByPath(target)
        if finder is not None:
            function, *args = finder
            self.saved_as = Recipe(function, tuple(arg.saved_as if isinstance(arg, Pinned) else arg for arg in args))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.saved_as, self.name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name})"


class Constant(Pinned):
    """A reference to data that is too large for a literal. A copy of it would do as well."""

    __slots__ = ()

    def __init__(self, target: Any, name: str) -> None:
        super().__init__(target, name)
        self.saved_as = target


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
