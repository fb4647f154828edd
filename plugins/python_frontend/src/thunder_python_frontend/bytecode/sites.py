"""Defines sites: the constants through which rewritten code calls its hooks."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType
from typing import Any


class Marker:
    """A value that no program can produce. It is pickled as the global `name` of `module`."""

    def __init__(self, name: str, module: str) -> None:
        self.name = name
        self.__module__ = module

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name


NULL = Marker("NULL", __name__)
"""Stands where CPython would push a null pointer, which a tuple cannot hold."""

HookFinder = Callable[["Site"], Any]
"""Is told which site the program has reached, and gives the object whose attributes are the hooks."""


class Site:
    """One instruction of the original code.

    Rewritten code evaluates `site[operands]`, because subscription, unlike a call, has the same
    stack layout in every version of CPython.
    """

    __slots__ = ("code", "constants", "find_hooks", "hook", "lineno")

    def __init__(
        self, find_hooks: HookFinder, hook: str, constants: tuple[Any, ...], code: CodeType, lineno: int
    ) -> None:
        self.find_hooks = find_hooks
        self.hook = hook
        self.constants = constants
        self.code = code
        self.lineno = lineno

    def __getitem__(self, operands: tuple[Any, ...]) -> Any:
        return getattr(self.find_hooks(self), self.hook)(*operands, *self.constants)

    def __repr__(self) -> str:
        return f"<site {self.hook} at line {self.lineno}>"


class GlobalSite(Site):
    """A site whose hook also needs the globals, which belong to the function and not to its code."""

    __slots__ = ()

    def __getitem__(self, operands: tuple[Any, ...]) -> Any:
        return getattr(self.find_hooks(self), self.hook)(sys._getframe(1).f_globals, *operands, *self.constants)


class CallSite(Site):
    """A site that sorts the stack of a call into callable, arguments and keywords.

    The hook returns a callable of no arguments, which the program's own frame then calls, so that
    `super()` and whatever else looks at its caller see the right frame.
    """

    __slots__ = ()

    def __getitem__(self, operands: tuple[Any, ...]) -> Any:
        hooks = self.find_hooks(self)
        function, *args = (operand for operand in operands if operand is not NULL)
        if self.hook == "call_starred":
            return hooks.prepare_starred_call(function, *args)
        names = args.pop() if self.hook == "call_with_names" else self.constants
        first_keyword = len(args) - len(names)
        return hooks.prepare_call(function, tuple(args[:first_keyword]), dict(zip(names, args[first_keyword:])))
