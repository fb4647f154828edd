"""The flags of `torch.backends` that choose a library's kernels, as in `with torch.backends.cudnn.flags(...)`.

All threads share them, so tracing only notes a change. The lines that PyTorch runs under one switch it for themselves.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import attrs

from thunder_core import BoundSymbol, Tag
from thunder_python_frontend import private
from thunder_python_frontend.codegen.sources import Call
from thunder_python_frontend.state.effects import Effects
from thunder_python_frontend.state.externals import Externals
from thunder_torch_ops.opaque import opaque_symbol

Flag = tuple[str, tuple[Any, ...]]
"""The name of a getter in `private.BACKEND_FLAGS`, and its arguments."""


def get_flag(name: str, *where: Any) -> Any:
    """Read a flag."""
    return private.BACKEND_FLAGS[name][0](*where)


def set_flag(name: str, where: tuple[Any, ...], value: Any) -> None:
    """Switch a flag."""
    private.BACKEND_FLAGS[name][1](*where, value)


@attrs.frozen
class UnderFlags:
    """Calls a function with these flags switched."""

    function: Callable[..., Any]
    flags: tuple[tuple[Flag, Any], ...]

    @property
    def __name__(self) -> str:
        return getattr(self.function, "__name__", "under_flags")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        before = [(flag, get_flag(flag[0], *flag[1])) for flag, _ in self.flags]
        try:
            for flag, value in self.flags:
                set_flag(*flag, value)
            return self.function(*args, **kwargs)
        finally:
            for flag, value in before:
                set_flag(*flag, value)


class Flags:
    """The flags that one tracing has found, and those that the program has given another value."""

    def __init__(self, externals: Externals, effects: Effects) -> None:
        self._externals = externals
        self._effects = effects
        self.changed: dict[Flag, Any] = {}

    def get(self, name: str, *where: Any) -> Any:
        """Read a flag. One that the program has not changed is guarded."""
        return self.changed[name, where] if (name, where) in self.changed else self._initial(name, where)

    def set(self, name: str, *args: Any) -> None:
        """Note a flag's new value, which is the last argument."""
        where, value = args[:-1], args[-1]
        self.changed.pop((name, where), None)
        if value != self._initial(name, where):
            self.changed[name, where] = value

    def _initial(self, name: str, where: tuple[Any, ...]) -> Any:
        return self._externals.guarded_call(get_flag, (name, *where), {})

    def applied_to(self, line: BoundSymbol) -> BoundSymbol:
        """Have a line run under the flags, if PyTorch may take its kernel from a library."""
        function = line.spelling or line.sym.python_impl
        tags = line.tags.union(*(leaf.tags for leaf in line.leaves()))
        has_a_choice = tags & {Tag.MATMUL, Tag.OPAQUE} or line.sym.name.endswith(("batch_norm", "instance_norm"))
        if function is None or line.sym.executor is not None or not has_a_choice:
            return line
        switching = UnderFlags(function, tuple(self.changed.items()))
        if line.written:
            return line.replace(spelling=switching)
        symbol = opaque_symbol(switching, tags & {Tag.RANDOM})  # a grad rule would record the operator anew
        if Tag.OPAQUE in line.sym.tags:
            symbol = copy.copy(line.sym)
            symbol.python_impl = switching
        return symbol.bind(*line.args, output=line.output, **line.kwargs).replace(
            marks=line.marks, location=line.location
        )

    def log_net_changes(self) -> None:
        """Have the epilogue switch the flags that the program leaves changed."""
        for flag, value in self.changed.items():
            self._effects.log_write("a flag of torch.backends", Call(set_flag, (*flag, value)))
