"""Sources: the expressions by which generated code reaches or makes a value.

Sources, guards and statements are named tuples, so that the core's walks over a line find the variables in them.
"""

from __future__ import annotations

import keyword
from typing import NamedTuple

from thunder_python_frontend.codegen.operands import Operand, Show


class Attribute(NamedTuple):
    """An attribute of an object."""

    owner: Operand
    name: str

    def python(self, show: Show) -> str:
        if self.name.isascii() and self.name.isidentifier() and not keyword.iskeyword(self.name):
            return f"{show(self.owner)}.{self.name}"
        return f"getattr({show(self.owner)}, {show(self.name)})"


class Item(NamedTuple):
    """An item of a container, such as an argument among `args` or `kwargs`."""

    container: Operand
    key: Operand

    def python(self, show: Show) -> str:
        return f"{show(self.container)}[{show(self.key)}]"


class Length(NamedTuple):
    """The length of a container."""

    container: Operand

    def python(self, show: Show) -> str:
        return f"len({show(self.container)})"


class TupleOf(NamedTuple):
    """The items of an iterable, as a tuple."""

    iterable: Operand

    def python(self, show: Show) -> str:
        return f"tuple({show(self.iterable)})"


class AddressOf(NamedTuple):
    """The `id()` of an object."""

    owner: Operand

    def python(self, show: Show) -> str:
        return f"id({show(self.owner)})"


class Product(NamedTuple):
    """The product of some numbers."""

    factors: tuple[Operand, ...]

    def python(self, show: Show) -> str:
        return " * ".join(map(show, self.factors))


class Call(NamedTuple):
    """The result of a call. `args` is a tuple of operands, or one operand to unpack; `kwargs` is one to unpack."""

    function: Operand
    args: Operand = ()
    kwargs: Operand = None

    def python(self, show: Show) -> str:
        arguments = list(map(show, self.args)) if type(self.args) is tuple else [f"*{show(self.args)}"]
        if self.kwargs is not None:
            arguments.append(f"**{show(self.kwargs)}")
        return f"{show(self.function)}({', '.join(arguments)})"


def method_call(owner: Operand, name: str, *args: Operand) -> Call:
    """Make the source for `owner.name(*args)`."""
    return Call(Attribute(owner, name), args)
