"""What `jit` makes of a function, a method or any other callable. It copies, pickles and binds as that did."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

from thunder_core.runtime.jit import Compiler, jit


class JittedCallable:
    """Attributes that it lacks are the target's. A copy compiles on its first call."""

    __slots__ = ("__call__", "__dict__", "__weakref__")  # so a call goes straight to the compiled function
    __call__: Callable[..., Any]
    __wrapped__: Any
    _thunder_compiler: Compiler

    def __init__(self, jitted: Callable[..., Any]) -> None:
        object.__setattr__(self, "__call__", jitted)
        vars(self).update(vars(jitted))
        for name in functools.WRAPPER_ASSIGNMENTS:
            vars(self)[name] = getattr(jitted, name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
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
    """In a class it is a method."""

    __slots__ = ()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `inspect` takes it for what it stands for."""
        return types.FunctionType if isinstance(self.__wrapped__, types.FunctionType) else type(self)


class JittedMethod(JittedCallable):
    __slots__ = ()

    @functools.cached_property
    def __func__(self) -> Any:
        """Code that binds it anew, as a scheduler does with an optimizer's `step`, still gets compiled calls."""
        return jit(self.__wrapped__.__func__, **self._thunder_compiler.data.arguments)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return types.MethodType


def wrap_callable(target: Any, jitted: Callable[..., Any]) -> JittedCallable:
    if isinstance(target, types.MethodType):
        return JittedMethod(jitted)
    binds = hasattr(type(target), "__get__") and not isinstance(target, (staticmethod, functools.partial))
    return JittedFunction(jitted) if binds else JittedCallable(jitted)


def picklable_options(compiler: Compiler) -> dict[str, Any]:
    """Executors go by their names."""
    options = dict(compiler.data.arguments)
    if options.get("executors") is not None:
        options["executors"] = tuple(executor.name for executor in compiler.data.compile_options["executors"])
    return options


def jit_again(target: Any, options: dict[str, Any]) -> Any:
    return jit(target, **options)
