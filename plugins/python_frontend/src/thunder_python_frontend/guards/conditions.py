"""The kinds of guard. Each is named after what must hold, and prints the Python that is true when it does not.

A guard with `repeats_source` prints its first operand twice, so no other line is inlined into it.
"""

from __future__ import annotations

import pickle
from typing import NamedTuple, NoReturn

from thunder_python_frontend.codegen.operands import Operand, Show


class ArgumentsAre(NamedTuple):
    """The call has this many positional arguments, and these keywords in this order."""

    args: Operand
    kwargs: Operand
    positional: int
    keywords: tuple[str, ...]

    def failure(self, show: Show) -> str:
        other_keywords = f"tuple({show(self.kwargs)}) != {show(self.keywords)}" if self.keywords else show(self.kwargs)
        return f"len({show(self.args)}) != {self.positional} or {other_keywords}"


class TypeIs(NamedTuple):
    """The value's type is exactly `kind`."""

    source: Operand
    kind: Operand

    def failure(self, show: Show) -> str:
        return f"type({show(self.source)}) is not {show(self.kind)}"


class IsSame(NamedTuple):
    """The value is the very object `expected`."""

    source: Operand
    expected: Operand

    def failure(self, show: Show) -> str:
        return f"{show(self.source)} is not {show(self.expected)}"


class IsNot(NamedTuple):
    """The value is another object than `other`."""

    source: Operand
    other: Operand

    def failure(self, show: Show) -> str:
        return f"{show(self.source)} is {show(self.other)}"


class AreDistinct(NamedTuple):
    """No two of the values are the same object."""

    sources: tuple[Operand, ...]

    def failure(self, show: Show) -> str:
        return f"{show(count_distinct)}({show(self.sources)}) != {len(self.sources)}"


def count_distinct(objects: tuple[object, ...]) -> int:
    """Count the different objects, by identity."""
    return len(set(map(id, objects)))


class Equals(NamedTuple):
    """The value equals `expected`. Its type is guarded already, or does not matter."""

    source: Operand
    expected: Operand

    def failure(self, show: Show) -> str:
        return f"{show(self.source)} != {show(self.expected)}"


class ValueIs(NamedTuple):
    """The value has the type of `expected`, and equals it."""

    source: Operand
    expected: Operand

    @property
    def repeats_source(self) -> bool:
        return True

    def failure(self, show: Show) -> str:
        source = show(self.source)
        return f"type({source}) is not {show(type(self.expected))} or {source} != {show(self.expected)}"


class ReprIs(NamedTuple):
    """The value has this type and this `repr`, which unlike `==` tells the zeros apart and matches a NaN."""

    source: Operand
    kind: type
    text: str

    @property
    def repeats_source(self) -> bool:
        return True

    def failure(self, show: Show) -> str:
        source = show(self.source)
        return f"type({source}) is not {show(self.kind)} or repr({source}) != {show(self.text)}"


class AtLeast(NamedTuple):
    """The number is `minimum` or more."""

    source: Operand
    minimum: int

    def failure(self, show: Show) -> str:
        return f"{show(self.source)} < {self.minimum}"


class IsTrue(NamedTuple):
    """The value is true, or the container is not empty."""

    source: Operand

    def failure(self, show: Show) -> str:
        return f"not {show(self.source)}"


class IsFalse(NamedTuple):
    """The value is false, or the container is empty."""

    source: Operand

    def failure(self, show: Show) -> str:
        return show(self.source)


class HasKey(NamedTuple):
    """The mapping has the key."""

    mapping: Operand
    key: Operand

    def failure(self, show: Show) -> str:
        return f"{show(self.key)} not in {show(self.mapping)}"


class HasNoKey(NamedTuple):
    """The mapping does not have the key."""

    mapping: Operand
    key: Operand

    def failure(self, show: Show) -> str:
        return f"{show(self.key)} in {show(self.mapping)}"


class DefinesNone(NamedTuple):
    """A class defines none of the names. `defined` is a view of the keys of its namespace."""

    defined: Operand
    names: tuple[str, ...]

    def failure(self, show: Show) -> str:
        return f"not {show(self.defined)}.isdisjoint({show(self.names)})"


class HasNoAttribute(NamedTuple):
    """The object has no such attribute."""

    source: Operand
    name: str

    def failure(self, show: Show) -> str:
        return f"hasattr({show(self.source)}, {show(self.name)})"


class IsMethod(NamedTuple):
    """The value is the built-in method `descriptor`, bound to any object."""

    source: Operand
    descriptor: Operand

    @property
    def repeats_source(self) -> bool:
        return True

    def failure(self, show: Show) -> str:
        source = show(self.source)
        return f"{source} != {show(self.descriptor)}.__get__({source}.__self__)"


class AddressIs(NamedTuple):
    """The object's `id()` is this number, which the program has used. That holds in one process only."""

    source: Operand
    address: int

    def failure(self, show: Show) -> str:
        return f"id({show(self.source)}) != {self.address}"

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise pickle.PicklingError("the program depends on the id() of an object, which another process does not share")
