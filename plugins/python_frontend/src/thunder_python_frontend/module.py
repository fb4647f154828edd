"""`ThunderModule`: what `jit` makes of a module."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from thunder_core import CompileData
from thunder_core.jit import compiler_of, jit
from thunder_python_frontend import private

_OWN = ("_model", "_jitted", "_jitted_forward")


class ThunderModule(torch.nn.Module):
    """A module whose calls run compiled.

    It shares the original's `__dict__`, so the two have the same parameters, hooks and flags whichever is changed.
    Its class also derives from the original's, so that a method such as `generate` calls the compiled `self`.
    """

    __slots__ = _OWN
    _model: torch.nn.Module
    _jitted: Callable[..., Any]
    _jitted_forward: Callable[..., Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Code that makes another of `type(self)`, as slicing a `Sequential` does, gets an ordinary module."""
        if cls is ThunderModule:
            raise TypeError("A ThunderModule is made by thunder.jit(module)")
        return cls.__bases__[1](*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._jitted(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in _OWN:
            raise AttributeError(name)
        if name == "_thunder_compiler":
            used = (compiler_of(function) for function in (self._jitted, self._jitted_forward))
            return max(used, key=lambda compiler: bool(compiler and compiler.stats.calls))
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__class__" and issubclass(value, ThunderModule):  # `fully_shard` mixes a class of its own in
            object.__setattr__(self, name, value)
        else:
            setattr(self._model, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._model, name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Compiled code is not saved: the copy compiles on its first call."""
        return _jit_again, (self._model, _options_of(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _jit_again(copy.deepcopy(self._model, memo), _options_of(self))


def _options_of(module: ThunderModule) -> dict[str, Any]:
    options = dict(module._thunder_compiler.data.arguments)
    if options.get("executors") is not None:
        options["executors"] = tuple(getattr(executor, "name", executor) for executor in options["executors"])
    return options


def _jit_again(module: torch.nn.Module, options: dict[str, Any]) -> Any:
    return jit(module, **options)


_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


def _class_for(original: type[torch.nn.Module]) -> type:
    cls = _classes.get(id(original))
    if cls is None:

        @functools.wraps(original.forward)  # trainers read the signature
        def forward(self: ThunderModule, *args: Any, **kwargs: Any) -> Any:
            return self._jitted_forward(*args, **kwargs)

        # The name is kept, because libraries record it in checkpoints and look it up in tables.
        namespace = {"forward": forward, "__module__": original.__module__, "__qualname__": original.__qualname__}
        bases = (ThunderModule, original) if original is not torch.nn.Module else (ThunderModule,)
        cls = _classes[id(original)] = type(original.__name__, bases, namespace)
    return cls


def wrap_module(module: torch.nn.Module, jitted: Callable[..., Any], data: CompileData) -> torch.nn.Module:
    if data.flag("inplace"):
        private.install_call(module, jitted)
        return module
    if isinstance(module, ThunderModule):
        return jit(module._model, **data.arguments)
    wrapper: ThunderModule = object.__new__(_class_for(type(module)))
    forward = type(module).forward
    own = module, jitted, jit(forward.__get__(module), **data.arguments) if callable(forward) else None
    for name, value in zip(("__dict__", *_OWN), (vars(module), *own)):
        object.__setattr__(wrapper, name, value)
    return wrapper
