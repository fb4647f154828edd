"""Looks names up in classes, and guards the MRO and the namespaces that each lookup passes through."""

from __future__ import annotations

from typing import Any

from thunder_python_frontend.codegen import finders
from thunder_python_frontend.codegen.operands import Pinned
from thunder_python_frontend.codegen.sources import Attribute
from thunder_python_frontend.guards.conditions import IsSame
from thunder_python_frontend.state.externals import Externals
from thunder_python_frontend.state.shadows import Shadows
from thunder_python_frontend.values import ABSENT, is_atom, is_immutable_class


class Classes:
    """The lookups of one tracing, each made and guarded once."""

    def __init__(self, externals: Externals, shadows: Shadows) -> None:
        self._externals = externals
        self._shadows = shadows
        self._found: dict[tuple[int, str, int], Any] = {}
        self._guarded_mros: set[int] = set()

    def attribute(self, cls: type, name: str, after: type | None = None) -> Any:
        """Give what the MRO of `cls` holds for `name`, unbound, or `ABSENT`. With `after`, start past that class."""
        key = id(cls), name, id(after)
        found = self._found.get(key, ABSENT)
        if found is not ABSENT or key in self._found:
            return found
        owners = self.mro(cls)
        if after is not None:
            owners = owners[owners.index(after) + 1 :]
        for owner in owners:
            if not is_immutable_class(owner):
                found = self._shadows.of_class(owner).get(name)
            elif (found := vars(owner).get(name, ABSENT)) is not ABSENT and not is_atom(found):
                self._externals.pin(found, finder=(finders.field, owner, name))
            if found is not ABSENT:
                break
        self._found[key] = found
        return found

    def mro(self, cls: type) -> tuple[type, ...]:
        """Give the MRO of a class."""
        owners: tuple[type, ...] = type.__dict__["__mro__"].__get__(cls)
        if not is_immutable_class(cls) and id(cls) not in self._guarded_mros:
            self._guarded_mros.add(id(cls))
            external = self._externals.pin(cls)
            expected = Pinned(owners, f"mro_of_{external.source.name}", (finders.mro, cls, owners))
            self._externals.prologue.check(IsSame(Attribute(external.source, "__mro__"), expected), (external,))
        return owners

    def forget_lookups(self) -> None:
        """Look every name up afresh, after the program has changed a class."""
        self._found.clear()
