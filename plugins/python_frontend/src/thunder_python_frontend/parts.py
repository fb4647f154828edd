"""Runs the methods of a jitted module as Python, and compiles each part of the module that they call.

A method such as `generate` or `training_step` logs, loops on data and talks to its library, so it is not traced. Only
its calls are hooked. Nothing is written to the module or its parts, so other threads and the original see no change.
"""

from __future__ import annotations

import functools
import inspect
import types
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint

from thunder_core import CompileData, is_tracing
from thunder_core.ir.watching import runs_eagerly
from thunder_core.runtime.compiler import MAX_ENTRIES
from thunder_core.runtime.jit import compiler_of, jit
from thunder_python_frontend.fallback.payoff import AdaptiveCall, Payoff
from thunder_python_frontend.fallback.runner import Callee, CallerSettings, PythonRunner, only_passes_on
from thunder_python_frontend.files import is_library_file
from thunder_python_frontend.values import has_type

_FIRST_ITEMS = 4  # of a list: one of layers shows that at once, and one of tokens may be long


class Parts(PythonRunner):
    """The compiled parts of one module. It holds neither the module nor a part alive."""

    def __init__(self, root: torch.nn.Module, data: CompileData) -> None:
        super().__init__()
        self._root = weakref.ref(root)
        self._options = data.arguments
        self._settings = CallerSettings(set(), Payoff(is_watched=data.may_skip_compiling), MAX_ENTRIES)
        self._reached = Payoff(is_watched=data.may_skip_compiling)  # counts the calls of parts
        self._followed: dict[types.CodeType, AdaptiveCall] = {}
        self._known: dict[int, tuple[weakref.ref[torch.nn.Module], str, dict[Any, Callable[..., Any]]]] = {}

    def compiled(self) -> dict[str, Callable[..., Any]]:
        """Give the jitted callee of each part that has been called, by the part's path in the module."""
        return {
            path if code is None else f"{path}.{code.co_name}": jitted
            for _, path, callees in list(self._known.values())
            for code, jitted in list(callees.items())
        }

    def follow(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
        """Prepare a call with its own calls hooked. A function that keeps reaching no part is spared that cost."""
        inner = inspect.unwrap(function)
        code = getattr(inner, "__code__", None)
        if runs_eagerly():
            return functools.partial(function, *args, **kwargs)
        if code is None or code.co_flags & inspect.CO_GENERATOR:  # it reaches its parts after it has returned
            return self._as_python(function, args, kwargs)
        if code not in self._followed:
            self._followed[code] = AdaptiveCall(functools.partial(_run, weakref.ref(self)), self._reached)
        return self._followed[code].prepare(function, args, kwargs)

    def prepare_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
        """Stand as the hook for a call: compile a part, go into code that may call one, and leave the rest alone."""
        kind = type(function)
        if kind is types.BuiltinFunctionType or kind is types.MethodDescriptorType:
            return functools.partial(function, *args, **kwargs)
        if kind is functools.partial:
            return self.prepare_call(function.func, (*function.args, *args), function.keywords | kwargs)
        if kind is types.MethodType:
            return self.prepare_call(function.__func__, (function.__self__, *args), kwargs)
        if kind is ModuleMethod and args and self._is_part(args[0]):
            return self.prepare_call(function.function, args, kwargs)
        if (function is map or function is torch.utils.checkpoint.checkpoint) and args:
            return functools.partial(function, functools.partial(self.call, args[0]), *args[1:], **kwargs)
        if kind is types.FunctionType:
            return self._prepare_function(function, args, kwargs)
        if issubclass(kind, torch.nn.Module) and compiler_of(function) is None:
            if self._is_part(function):
                return self._compiled_call(function, None, function, args, kwargs)
            if any(map(self._is_part, function.children())):  # a slice of a `Sequential`, for one
                return self._as_python(function, args, kwargs)
        elif not issubclass(kind, (type, torch.nn.Module)) and _leads_to_a_module((function,)):
            return self._as_python(function, args, kwargs)
        return functools.partial(function, *args, **kwargs)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Make a call as a method of the module would."""
        return function(*args, **kwargs) if is_tracing() else self.prepare_call(function, args, kwargs)()

    def _prepare_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
        owner = args[0] if args else None
        if compiler_of(function) is not None or function.__globals__.get("__name__", "").startswith("thunder"):
            return functools.partial(function, *args, **kwargs)
        if has_type(owner, torch.nn.Module):
            if function is type(owner).__call__:
                return self.prepare_call(owner, args[1:], kwargs)
            if function.__name__ == "forward" and self._is_part(owner):
                method = types.MethodType(function, owner)
                return self._compiled_call(owner, function.__code__, method, args[1:], kwargs)
        if only_passes_on(function) or function.__module__ == "torch.utils.checkpoint":
            return self._as_python(function, args, kwargs)
        if not is_library_file(function.__code__.co_filename) and (
            function.__name__ == "<genexpr>" or _leads_to_a_module(_inputs(function, args, kwargs))
        ):
            return self.follow(function, args, kwargs)
        return functools.partial(function, *args, **kwargs)

    def _is_part(self, value: Any) -> bool:
        if not has_type(value, torch.nn.Module):
            return False
        key = id(_original(value))
        if key not in self._known and (root := self._root()) is not None:
            known = self._known
            for path, part in root.named_modules(prefix="self"):
                reference = weakref.ref(part, functools.partial(known.pop, id(part)))
                known.setdefault(id(part), (reference, path, {}))
        return key in self._known

    def _compiled_call(
        self, part: Any, code: types.CodeType | None, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[], Any]:
        callees = self._known[id(_original(part))][2]
        if code not in callees:
            callee = Callee(type(part).__name__ if code is None else code.co_qualname, self._settings)
            with self._lock.held, warnings.catch_warnings(action="ignore"):  # about the options, given once already
                callees.setdefault(code, jit(callee, **self._options))
        self._reached.count += 1
        return functools.partial(callees[code], function, *args, **kwargs)


def _run(parts: weakref.ref[Parts], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    runner = parts()
    return function(*args, **kwargs) if runner is None else runner.run(function, *args, **kwargs)


def _original(module: Any) -> Any:
    return module._model if "_thunder_parts" in vars(type(module)) else module


def _leads_to_a_module(values: Iterable[Any]) -> bool:
    """Whether one of the values is a module, or directly holds one."""
    return any(_is_of_a_module(value) or any(map(_is_of_a_module, _contents(value))) for value in values)


def _is_of_a_module(value: Any) -> bool:
    return issubclass(type(value.__self__ if type(value) is types.MethodType else value), torch.nn.Module)


def _inputs(function: types.FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    yield from args
    yield from kwargs.values()
    yield from _contents(function)


def _contents(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind is list or kind is tuple:
        items: Iterable[Any] = value[:_FIRST_ITEMS]
        return items
    if kind is functools.partial:
        return value.func, *value.args, *value.keywords.values()
    if kind is types.FunctionType:
        return [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
    if not kind.__dictoffset__ or issubclass(kind, (type, types.ModuleType, torch.Tensor)):
        return ()
    return list(object.__getattribute__(value, "__dict__").values())


class ModuleMethod:
    """A method in the class of a jitted module. To whatever inspects it, it is the original class's function."""

    def __init__(self, owner: type, name: str) -> None:
        vars(self).update(_owner=owner, _name=name, __doc__=getattr(owner, name).__doc__)

    @property
    def function(self) -> Any:
        """What the original class has now."""
        return getattr(self._owner, self._name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return types.FunctionType

    def __getattr__(self, name: str) -> Any:
        return getattr(self.function, name)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self.function if instance is None else types.MethodType(self, instance)

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        parts = None if is_tracing() or "_thunder_parts" not in vars(type(module)) else module._thunder_parts
        if parts is None:
            return self.function(module, *args, **kwargs)
        return parts.follow(self.function, (module, *args), kwargs)()


def methods_of(cls: type) -> dict[str, ModuleMethod]:
    """Make the methods for the class of a jitted module: all but PyTorch's own and the special ones."""
    members = {name: (value, owner) for owner in reversed(cls.__mro__) for name, value in vars(owner).items()}
    return {
        name: ModuleMethod(cls, name)
        for name, (value, owner) in members.items()
        if type(value) is types.FunctionType and not name.startswith("__")
        if not owner.__module__.startswith("torch.") and not hasattr(torch.nn.Module, name)
    }


def with_parts(value: Any, parts: Parts) -> Any:
    """Give an attribute that a module has forwarded from a part. If it is a method, its calls of parts run compiled."""
    if type(value) is not types.MethodType or is_tracing() or not _is_of_a_module(value):
        return value
    if type(value.__func__) is not types.FunctionType or is_library_file(value.__func__.__code__.co_filename):
        return value

    @functools.wraps(value.__func__)
    def method(*args: Any, **kwargs: Any) -> Any:
        return parts.follow(value.__func__, args, kwargs)()

    return types.MethodType(method, value.__self__)
