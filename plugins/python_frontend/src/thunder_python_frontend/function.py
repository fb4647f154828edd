"""Wraps a jitted function, method or other callable, so that it copies, pickles and binds as the original did."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

from thunder_core.runtime.compiler import Compiler
from thunder_core.runtime.jit import jit
from thunder_python_frontend import private


class JittedCallable:
    """A callable whose calls run compiled. It forwards attributes to the original, and a copy compiles anew."""

    __slots__ = ("__call__", "__dict__", "__weakref__")  # so a call goes straight to the compiled function
    __call__: Callable[..., Any]
    __wrapped__: Any
    _thunder_compiler: Compiler

    def __init__(self, jitted: Callable[..., Any]) -> None:
        object.__setattr__(self, "__call__", jitted)
        vars(self).update(private.without_redirection(vars(jitted)))
        for name in functools.WRAPPER_ASSIGNMENTS:
            vars(self)[name] = getattr(jitted, name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: object) -> None:
        is_targets = not name.startswith("__") and name not in vars(self) and hasattr(self.__wrapped__, name)
        if is_targets and not isinstance(self.__wrapped__, types.MethodType):
            setattr(self.__wrapped__, name, value)
        else:
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return f"<jitted {self.__wrapped__!r}>"

    def __copy__(self) -> Any:
        return self._for(copy.copy(self.__wrapped__))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        target = copy.deepcopy(self.__wrapped__, memo)
        return memo[id(self)] if id(self) in memo else self._for(target)  # the target may hold this, and have copied it

    def _for(self, target: Any) -> Any:
        return self if target is self.__wrapped__ else jit(target, **self._thunder_compiler.data.arguments)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with contextlib.suppress(AttributeError, KeyError):
            name = vars(self)["__qualname__"]
            if operator.attrgetter(name)(sys.modules[self.__module__]) is self:  # as after a decorator
                return name
        return jit_again, (self.__wrapped__, picklable_options(self._thunder_compiler))


class JittedFunction(JittedCallable):
    """A jitted function, which binds as a method when it is an attribute of a class."""

    __slots__ = ()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Claim to be a function, so that `inspect` treats this as one."""
        return types.FunctionType if isinstance(self.__wrapped__, types.FunctionType) else type(self)


class JittedMethod(JittedCallable):
    """A jitted bound method."""

    __slots__ = ()

    @functools.cached_property
    def __func__(self) -> Any:
        """The unbound function, jitted, for code that binds it anew as a scheduler does with `step`."""
        return jit(self.__wrapped__.__func__, **self._thunder_compiler.data.arguments)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return types.MethodType


def wrap_callable(target: Any, jitted: Callable[..., Any]) -> JittedCallable:
    """Make what `jit` returns for anything but a module."""
    if isinstance(target, types.MethodType):
        return JittedMethod(jitted)
    binds = hasattr(type(target), "__get__") and not isinstance(target, (staticmethod, functools.partial))
    return JittedFunction(jitted) if binds else JittedCallable(jitted)


def picklable_options(compiler: Compiler) -> dict[str, Any]:
    """Give the options of a jitted function, with each executor replaced by its name."""
    options = dict(compiler.data.arguments)
    if options.get("executors") is not None:
        options["executors"] = tuple(executor.name for executor in compiler.data.compile_options["executors"])
    return options


def jit_again(target: Any, options: dict[str, Any]) -> Any:
    """Jit a function or a module that has just been unpickled."""
    return jit(target, **options)
