"""Unique, valid variable names."""

from __future__ import annotations

import collections
import keyword
import re
from collections.abc import Iterable

__all__ = ["Names"]

# Generated code refers to these without binding them.
_RESERVED = {"torch", "journal", "slice", "repr", "float", "complex", "min", "max", "_", "__debug__"}


def identifier(text: str) -> str:
    """An ASCII identifier that resembles `text`, whatever that holds."""
    name = re.sub(r"[^0-9A-Za-z]+", "_", text).strip("_")[-60:].lstrip("_") or "value"
    return f"v_{name}" if name[0].isdigit() or keyword.iskeyword(name) else name


class Names:
    """Hands out variable names. All stages of one program share it, so a name means one value throughout."""

    def __init__(self) -> None:
        self._taken = set(_RESERVED)
        self._counts: collections.Counter[str] = collections.Counter()

    def __contains__(self, name: str) -> bool:
        return name in self._taken

    def reserve(self, names: Iterable[str]) -> None:
        self._taken.update(names)

    def fresh(self, prefix: str) -> str:
        """A new name that is the prefix and a number."""
        while (name := f"{prefix}{self._counts[prefix]}") in self._taken:
            self._counts[prefix] += 1
        self._counts[prefix] += 1
        self._taken.add(name)
        return name

    def claim(self, wish: str) -> str:
        """A new name that is as near to the wish as can be."""
        name = identifier(wish)
        if name in self._taken:
            self._counts[f"{name}_"] = self._counts[f"{name}_"] or 1
            return self.fresh(f"{name}_")
        self._taken.add(name)
        return name
