"""Runs a function as Python with only its calls hooked, so that each module and function that it calls is jitted."""

from __future__ import annotations

import functools
import inspect
import operator
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import attrs
import torch

from thunder_core import SourceLocation
from thunder_core.locks import ForkSafeLock
from thunder_core.runtime.jit import compiler_of
from thunder_python_frontend.bytecode.rewriter import make_twin, rewrite_calls
from thunder_python_frontend.bytecode.sites import NULL
from thunder_python_frontend.fallback.payoff import AdaptiveCall, Payoff
from thunder_python_frontend.files import is_library_file
from thunder_python_frontend.values import has_type

_NOT_ORDINARY = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>")


@attrs.frozen
class CallerSettings:
    """What a jitted function passes on to the callees of its fallbacks. The set and the counter are shared."""

    unstable_lines: set[SourceLocation | None]
    payoff: Payoff
    max_programs: int  # how often each may be compiled


class Callee:
    """The target that is jitted for a call from a fallback.

    The real callable is its first argument, so that no entry keeps that alive.
    """

    def __init__(self, name: str, settings: CallerSettings) -> None:
        self.__qualname__ = self.__name__ = name
        self.settings = settings

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)


class PythonRunner:
    """Runs code with only its calls hooked. `jit_callee(name)` gives a jitted `Callee`, if any is to be jitted."""

    def __init__(
        self, jit_callee: Callable[[str], Callable[..., Any]] | None = None, payoff: Payoff | None = None
    ) -> None:
        self._jit_callee = jit_callee
        self._payoff = payoff or Payoff(is_watched=False)
        self._lock = ForkSafeLock()
        self._blocked: dict[int, types.CodeType] = {}
        self._rewritten: dict[int, tuple[types.CodeType, types.CodeType]] = {}
        self._functions: dict[types.CodeType, AdaptiveCall] = {}
        self._methods: weakref.WeakKeyDictionary[Any, dict[Any, AdaptiveCall]] = weakref.WeakKeyDictionary()

    def block(self, callers: Iterable[types.CodeType]) -> None:
        """Never jit this code on its own. It was running when a tracing stopped, so that would only stop again."""
        self._blocked.update((id(code), code) for code in callers)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function as Python."""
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
        """Stand as the hook for a call: give a callable of no arguments that makes it, jitted if that may pay."""
        if type(function) is types.BuiltinFunctionType:  # by far the most calls
            return functools.partial(function, *args, **kwargs)
        if type(function) is functools.partial:
            return self.prepare_call(function.func, (*function.args, *args), function.keywords | kwargs)
        if has_type(function, torch.nn.Module) and compiler_of(function) is None:
            return self._jitted(function, None).prepare(function, args, kwargs)
        is_method = type(function) is types.MethodType
        owner = function.__self__ if is_method else None
        unbound = function.__func__ if is_method else function
        if type(unbound) is types.FunctionType and compiler_of(unbound) is None:
            code = unbound.__code__
            if id(code) in self._blocked or only_passes_on(unbound):
                return self._as_python(function, args, kwargs)
            if _is_worth_jitting(unbound, owner, (*args, *kwargs.values())):
                return self._jitted(owner, code).prepare(function, args, kwargs)
        return functools.partial(function, *args, **kwargs)

    def prepare_starred_call(self, function: object, args: Any, kwargs: Any = None) -> Callable[[], Any]:
        """Stand as the hook for a call with `*args` or `**kwargs`."""
        return self.prepare_call(function, tuple(args), kwargs or {})

    def load_special(self, manager: object, name: str) -> Callable[..., Any]:
        """Stand as the hook that looks up `__enter__` or `__exit__`."""
        method = getattr(type(manager), name, None)
        if method is None:
            raise TypeError(f"{type(manager).__name__!r} object does not support the context manager protocol")
        return lambda *args: getattr(manager, name)(*(arg for arg in args if arg is not NULL))

    def _jitted(self, owner: object, code: types.CodeType | None) -> AdaptiveCall:
        """Give the jitted callee.

        Each module has its own, or a deep model's layers would crowd each other out of one cache.
        """
        is_module = has_type(owner, torch.nn.Module) and type(owner).__hash__ is object.__hash__
        caches: dict[Any, AdaptiveCall] = self._methods.setdefault(owner, {}) if is_module else self._functions
        key = code or type(owner)
        if key not in caches:
            with self._lock.held:
                if key not in caches:
                    name = code.co_qualname if code else type(owner).__name__
                    run = operator.call if self._jit_callee is None else self._jit_callee(name)
                    caches[key] = AdaptiveCall(run, self._payoff)
        return caches[key]


_WITHOUT_JIT = PythonRunner()
"""For a closure or a generator that outlives the jitted function which made it."""


def only_passes_on(function: types.FunctionType) -> bool:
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


def _is_worth_jitting(function: types.FunctionType, owner: object, args: tuple[Any, ...]) -> bool:
    code = function.__code__
    if code.co_flags & _NOT_ORDINARY or function.__globals__.get("__name__", "").startswith(("numpy", "thunder")):
        return False
    if is_library_file(code.co_filename):
        return has_type(owner, torch.optim.Optimizer) and function.__name__ == "step"
    if not args and owner is None:
        return function.__closure__ is not None
    values = list(args)
    for arg in args:
        if type(arg) in (tuple, list, dict):
            values += arg.values() if type(arg) is dict else arg
    return any(has_type(value, (torch.Tensor, torch.nn.Module)) for value in values)
