"""Wraps a jitted module in a `ThunderModule`."""

from __future__ import annotations

import abc
import copy
import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from thunder_core import CompileData
from thunder_core.runtime.jit import compiler_of, jit
from thunder_python_frontend import private
from thunder_python_frontend.function import JittedCallable, jit_again, picklable_options
from thunder_python_frontend.parts import Parts, methods_of, with_parts

_OWN = ("_model", "_jitted", "_forward", "_jitted_forward", "_thunder_parts")
_HOOK_METHODS = (
    "register_forward_hook",
    "register_forward_pre_hook",
    "register_backward_hook",
    "register_full_backward_hook",
    "register_full_backward_pre_hook",
)


class ThunderModule(torch.nn.Module):
    """A module whose calls run compiled.

    It shares the original's `__dict__`, so the two have the same parameters, hooks and flags whichever is changed.
    Its class also derives from the original's, so that a method such as `generate` calls the compiled `self`.
    The parts that such a method calls are compiled too, each on its own.
    The two are equal, and so one key in a dict.
    """

    _model: torch.nn.Module
    _jitted: Callable[..., Any]
    _forward: Any  # of the original's class, when `_jitted_forward` was made from it
    _jitted_forward: Callable[..., Any] | None
    _thunder_parts: Parts

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Code that makes another of `type(self)` gets an ordinary module."""
        if cls is ThunderModule:
            raise TypeError("A ThunderModule is made by thunder.jit(module)")
        return cls.__bases__[1](*args, **kwargs)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """The original's class is not told of a wrapper's: it may keep a registry, or need arguments."""

    @property
    def __class__(self) -> type:
        """Code that mixes a class into this one, as `fully_shard` and parametrizations do, changes the original."""
        return type(self._model)

    @__class__.setter
    def __class__(self, cls: type) -> None:
        self._model.__class__ = cls
        vars(object)["__class__"].__set__(self, _class_for(cls))
        _jit_forward(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._jitted(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in _OWN:
            raise AttributeError(name)
        if name == "_thunder_compiler":
            used = map(compiler_of, (self._jitted, self._jitted_forward, *self._thunder_parts.compiled().values()))
            return max(used, key=lambda compiler: bool(compiler and compiler.stats.calls))
        return with_parts(getattr(self._model, name), self._thunder_parts)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "__class__":
            object.__setattr__(self, name, value)
        else:
            setattr(self._model, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._model, name)

    def __eq__(self, other: object) -> bool:
        return self._model == (other._model if isinstance(other, ThunderModule) else other)

    def __hash__(self) -> int:
        return hash(self._model)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Compiled code is not saved: the copy compiles on its first call."""
        return _jit_again, (self._model, picklable_options(self._thunder_compiler))

    def __copy__(self) -> Any:
        return jit(copy.copy(self._model), **self._thunder_compiler.data.arguments)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        model = copy.deepcopy(self._model, memo)  # which may hold this, and copy it
        return memo[id(self)] if id(self) in memo else jit(model, **self._thunder_compiler.data.arguments)

    def _replicate_for_data_parallel(self) -> Any:
        return private.replicate(self._model)


_jit_again = jit_again  # the name under which stored modules know it


def _hook_with_wrapper(hook: Callable[..., Any], wrapper: ThunderModule, module: Any, /, *args: Any) -> Any:
    """Call a hook with the wrapper in place of the original, since it was registered on the wrapper."""
    return hook(wrapper if module is wrapper._model else module, *args)


def _registering(name: str) -> Callable[..., Any]:
    def register(self: ThunderModule, hook: Any, *args: Any, **kwargs: Any) -> Any:
        """Register the hook on the original module."""
        # PyTorch finds its own hooks again by their classes, as `remove_weight_norm` does.
        if isinstance(hook, types.FunctionType) or not type(hook).__module__.startswith("torch."):
            hook = functools.partial(_hook_with_wrapper, hook, self)
        return getattr(self._model, name)(hook, *args, **kwargs)

    return register


for _name in _HOOK_METHODS:
    setattr(ThunderModule, _name, _registering(_name))

_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


def _forward_of(cls: type) -> Any:
    """Find a class's `forward` statically, because that of a TorchScript class needs an instance."""
    return inspect.getattr_static(cls, "forward")


def _class_for(original: type[torch.nn.Module]) -> type:
    cls = _classes.get(id(original))
    if cls is None:

        @functools.wraps(_forward_of(original), updated=())  # trainers read the signature
        def forward(self: ThunderModule, *args: Any, **kwargs: Any) -> Any:
            if self._jitted_forward is None:
                return self._thunder_parts.call(self._model.forward, *args, **kwargs)
            if type(self._model).forward is not self._forward:  # the class has been changed
                return self._thunder_parts.call(type(self._model).forward, self._model, *args, **kwargs)
            return self._jitted_forward(*args, **kwargs)

        # The name is kept, because libraries record it in checkpoints and look it up in tables.
        namespace: dict[str, Any] = {"__module__": original.__module__, "__qualname__": original.__qualname__}
        namespace |= {**methods_of(original), "__slots__": _OWN, "forward": forward}
        if hasattr(original, "__del__"):  # the original lives on
            namespace["__del__"] = lambda self: None
        bases = (ThunderModule, original) if original is not torch.nn.Module else (ThunderModule,)
        new: Any = abc.ABCMeta.__new__ if isinstance(original, abc.ABCMeta) else type.__new__  # not a metaclass's own
        cls = _classes[id(original)] = new(type(original), original.__name__, bases, namespace)
    return cls


def _jit_forward(wrapper: ThunderModule) -> None:
    module = wrapper._model
    forward = _forward_of(type(wrapper._model))
    compiler: Any = compiler_of(wrapper._jitted)
    is_method = isinstance(forward, types.FunctionType)
    object.__setattr__(wrapper, "_forward", forward)
    jitted = jit(forward.__get__(module), **compiler.data.arguments) if is_method else None
    object.__setattr__(wrapper, "_jitted_forward", jitted)


def wrap_module(module: torch.nn.Module, jitted: Callable[..., Any], data: CompileData) -> torch.nn.Module:
    """Make what `jit` returns for a module: a `ThunderModule`, or with `inplace=True` the module itself."""
    if data.flag("inplace"):
        private.install_call(module, InstalledCall(jitted))
        return module
    if isinstance(module, ThunderModule):
        return jit(module._model, **data.arguments)
    wrapper: ThunderModule = object.__new__(_class_for(type(module)))
    own = {"__dict__": vars(module), "_model": module, "_jitted": jitted, "_thunder_parts": Parts(module, data)}
    for name, value in own.items():
        object.__setattr__(wrapper, name, value)
    _jit_forward(wrapper)
    return wrapper


class InstalledCall(JittedCallable):
    """The compiled call that `inplace=True` puts into a module. Copying or pickling it gives `None`."""

    __slots__ = ()

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        return None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(None), ()
