"""The statements of an epilogue. Any source is one too, and is evaluated for its effect."""

from __future__ import annotations

from typing import Any, NamedTuple

import attrs

from thunder_python_frontend.codegen.operands import Operand, Show
from thunder_python_frontend.codegen.sources import Attribute, Call, Item


class Assign(NamedTuple):
    """Sets an attribute or an item."""

    target: Attribute | Item
    value: Operand

    def python(self, show: Show) -> str:
        return f"{show(self.target)} = {show(self.value)}"


class Delete(NamedTuple):
    """Deletes an attribute or an item."""

    target: Attribute | Item

    def python(self, show: Show) -> str:
        return f"del {show(self.target)}"


@attrs.frozen(eq=False)
class Live:
    """An object of the traced program, in a logged statement. The epilogue's builder replaces it with an operand."""

    value: Any


Statement = Assign | Delete | Call
