"""Local fallback: a function that cannot be traced runs as Python, and what it calls is jitted."""

from __future__ import annotations

import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from thunder_core.locks import ForkSafeLock
from thunder_core.runtime.jit import compiler_of
from thunder_python_frontend.files import is_library_file
from thunder_python_frontend.gains import Gains, Probe
from thunder_python_frontend.rewriter import make_twin, rewrite_calls
from thunder_python_frontend.sites import NULL
from thunder_python_frontend.values import has_type

_NOT_ORDINARY = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>")


class Callee:
    """What is jitted for a call from a fallback. The callable is its first argument, so no entry keeps that alive."""

    def __init__(self, name: str) -> None:
        self.__qualname__ = self.__name__ = name

    def __call__(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)


class Delegate:
    """Runs code with only its calls hooked. `jit` compiles a callee with the options of the function that fell back."""

    def __init__(self, jit: Callable[[Callee], Callable[..., Any]], gains: Gains | None = None) -> None:
        self._jit = jit
        self.gains = gains or Gains(is_watched=False)
        self._lock = ForkSafeLock()
        self._blocked: dict[int, types.CodeType] = {}
        self._rewritten: dict[int, tuple[types.CodeType, types.CodeType]] = {}
        self._functions: dict[types.CodeType, Probe] = {}
        self._methods: weakref.WeakKeyDictionary[Any, dict[Any, Probe]] = weakref.WeakKeyDictionary()

    def block(self, callers: Iterable[types.CodeType]) -> None:
        """This code was running when a trace was refused, so tracing it on its own would only fail again."""
        self._blocked.update((id(code), code) for code in callers)

    def run(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._as_python(function, args, kwargs)()

    def _as_python(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
        if type(function) is functools.partial:
            return self._as_python(function.func, (*function.args, *args), function.keywords | kwargs)
        if type(function) is types.MethodType:
            return self._as_python(function.__func__, (function.__self__, *args), kwargs)
        if type(function) is not types.FunctionType:
            method = inspect.getattr_static(type(function), "__call__", None)
            if type(method) is types.FunctionType:
                return self._as_python(method, (function, *args), kwargs)
            return functools.partial(function, *args, **kwargs)
        code = function.__code__
        if id(code) not in self._rewritten:
            # Weakly: the collector does not look inside code, so a cycle through it would keep the model for good.
            reference = weakref.ref(self)
            self._rewritten[id(code)] = code, rewrite_calls(code, lambda site: reference() or _WITHOUT_JIT)
        return functools.partial(make_twin(function, self._rewritten[id(code)][1]), *args, **kwargs)

    def prepare_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
        if type(function) is types.BuiltinFunctionType:  # by far the most calls
            return functools.partial(function, *args, **kwargs)
        if type(function) is functools.partial:
            return self.prepare_call(function.func, (*function.args, *args), function.keywords | kwargs)
        if has_type(function, torch.nn.Module) and compiler_of(function) is None:
            return self._jitted(function, None).prepare(function, args, kwargs)
        owner, plain = (
            (function.__self__, function.__func__) if type(function) is types.MethodType else (None, function)
        )
        if type(plain) is types.FunctionType and compiler_of(plain) is None:
            code = plain.__code__
            if id(code) in self._blocked or _only_passes_on(plain):
                return self._as_python(function, args, kwargs)
            if _is_worth_jitting(plain, owner, (*args, *kwargs.values())):
                return self._jitted(owner, code).prepare(function, args, kwargs)
        return functools.partial(function, *args, **kwargs)

    def prepare_starred_call(self, function: Any, args: Any, kwargs: Any = None) -> Callable[[], Any]:
        return self.prepare_call(function, tuple(args), kwargs or {})

    def load_special(self, manager: Any, name: str) -> Callable[..., Any]:
        method = getattr(type(manager), name, None)
        if method is None:
            raise TypeError(f"{type(manager).__name__!r} object does not support the context manager protocol")
        return lambda *args: getattr(manager, name)(*(arg for arg in args if arg is not NULL))

    def _jitted(self, owner: Any, code: types.CodeType | None) -> Probe:
        """Each module has a cache of its own, or the layers of a deep model would crowd each other out of one."""
        is_module = has_type(owner, torch.nn.Module) and type(owner).__hash__ is object.__hash__
        caches: dict[Any, Probe] = self._methods.setdefault(owner, {}) if is_module else self._functions
        key = code or type(owner)
        if key not in caches:
            with self._lock.held:
                if key not in caches:
                    caches[key] = Probe(
                        self._jit(Callee(code.co_qualname if code else type(owner).__name__)), self.gains
                    )
        return caches[key]


_WITHOUT_JIT = Delegate(lambda callee: callee)
"""For a closure or a generator that outlives the jitted function which made it."""


def _only_passes_on(function: types.FunctionType) -> bool:
    """Whether it stands between a function that runs as Python and the real callees."""
    code = function.__code__
    if "passes_on" in vars(function):
        return True
    if not is_library_file(code.co_filename):
        return code.co_name in _COMPREHENSIONS
    is_decorator = "__wrapped__" in vars(function) and function.__closure__ is not None
    module = function.__globals__.get("__name__", "")
    if module == "torch.nn.parallel.distributed":
        return code.co_name in ("forward", "_run_ddp_forward")
    if module.startswith("torch.nn.modules."):
        return code.co_name == "forward" or "_call_impl" in code.co_qualname
    return is_decorator and module in ("contextlib", "torch.utils._contextlib", "torch.amp.autocast_mode")


def _is_worth_jitting(function: types.FunctionType, owner: Any, args: tuple[Any, ...]) -> bool:
    code = function.__code__
    if code.co_flags & _NOT_ORDINARY or function.__globals__.get("__name__", "").startswith(("numpy", "thunder")):
        return False
    if is_library_file(code.co_filename):
        return has_type(owner, torch.optim.Optimizer) and function.__name__ == "step"
    if not args and owner is None:
        return function.__closure__ is not None
    nested = (
        item
        for arg in args
        if type(arg) in (tuple, list, dict)
        for item in (arg.values() if type(arg) is dict else arg)
    )
    return any(has_type(value, (torch.Tensor, torch.nn.Module)) for value in (*args, *nested))
