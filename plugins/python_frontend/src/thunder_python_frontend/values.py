"""Classifies the values that traced Python meets, and defines stand-ins for those known only at run time."""

from __future__ import annotations

import collections
import enum
import math
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from thunder_core import NumberProxy, Size
from thunder_core.ir.proxies import pytype
from thunder_core.ir.sizes import Int
from thunder_python_frontend.bytecode.sites import Marker

ABSENT = Marker("ABSENT", __name__)
"""Stands for a missing key, attribute or argument, where `None` would be a value."""

SINGLETONS = frozenset(
    {type(None), bool, type(...), type(NotImplemented), torch.dtype, torch.layout, torch.memory_format, torch.qscheme}
)
# Immutable, holding nothing else, and known entirely by type and value.
ATOMS = SINGLETONS | {int, float, complex, str, bytes, range, torch.device, torch.finfo, torch.iinfo}

# Objects that a program names rather than makes, and that are guarded by identity.
NAMED = (
    type, types.ModuleType, types.CodeType, enum.Enum, property, staticmethod, classmethod,
    types.WrapperDescriptorType, types.MethodDescriptorType, types.ClassMethodDescriptorType,
    types.GetSetDescriptorType, types.MemberDescriptorType,
)  # fmt: skip

# In order of specificity: an OrderedDict is a dict too.
MAPPINGS = (collections.OrderedDict, dict, types.MappingProxyType)
CONTAINERS = (*MAPPINGS, list, set, frozenset, collections.deque)

RUN_TIME_NUMBERS = (Size, NumberProxy)

_IMMUTABLE_TYPE = 1 << 8


class DeferredText:
    """A string that depends on run-time values: `function(*args, **kwargs)`, put off until the epilogue."""

    __slots__ = ("args", "function", "kwargs")

    def __init__(self, function: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function = function
        self.args = args
        self.kwargs = kwargs


class Address(int):
    """The result of `id()`. As a key it relies only on objects being distinct; any other use guards the number."""

    owner: Any


class SymbolicShape(tuple[Int, ...]):
    """A `torch.Size` that can hold symbolic sizes. The real one would turn them into constants."""

    def numel(self) -> Int:
        """Give the product of the sizes."""
        return math.prod(self)

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return make_shape(item) if isinstance(index, slice) else item

    def __add__(self, other: object) -> Any:
        return make_shape((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: object) -> Any:
        return make_shape((*other, *self)) if isinstance(other, tuple) else NotImplemented


def make_shape(shape: Any) -> tuple[Any, ...]:
    """Make a `torch.Size`, or a `SymbolicShape` if any size is symbolic."""
    return SymbolicShape(shape) if any(isinstance(size, (Size, NumberProxy)) for size in shape) else torch.Size(shape)


def type_of(value: object) -> type:
    """The type that the program should see."""
    kind = type(value)
    if kind in _STAND_INS:
        return _STAND_INS[kind]
    return pytype(value) if issubclass(kind, NumberProxy) else kind


_STAND_INS: dict[type, type] = {Size: int, Address: int, DeferredText: str, SymbolicShape: torch.Size}


def has_type(value: object, kinds: Any) -> bool:
    """Do what `isinstance` does, without asking the object for its `__class__`, which could run the user's code."""
    return issubclass(type(value), kinds)


def is_atom(value: object) -> bool:
    """Whether it is immutable, holds no other object, and is wholly described by its type and value."""
    kind = type(value)
    return kind in ATOMS or (kind.__module__ == "numpy" and _is_numpy_atom(value))


def _is_numpy_atom(value: object) -> bool:
    numpy = sys.modules["numpy"]
    return isinstance(value, (numpy.number, numpy.bool_, numpy.dtype))


def is_array(value: object) -> bool:
    """Whether it is a NumPy array. This does not import NumPy."""
    return "numpy" in sys.modules and type(value) is sys.modules["numpy"].ndarray


def is_constant(value: Any) -> bool:
    """Whether it is an atom, or a tuple of nothing but constants."""
    return all(map(is_constant, value)) if type(value) in (tuple, torch.Size) else is_atom(value)


def is_immutable_class(cls: type) -> bool:
    """Whether its attributes cannot be set, as those of most classes that are written in C cannot."""
    return bool(cls.__flags__ & _IMMUTABLE_TYPE)


def container_base(kind: type) -> Any:
    """The built-in container that `kind` is or extends, if any."""
    if kind is dict or kind is collections.OrderedDict:
        return kind
    return next((base for base in CONTAINERS if issubclass(kind, base)), None)


def rebuild_tuple(like: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    """A tuple of the type of `like`, without running a constructor of the user's."""
    kind: Any = type(like)
    if kind is torch.Size or kind is SymbolicShape:
        return make_shape(items)
    return kind(items) if is_struct_sequence(kind) else tuple.__new__(kind, items)


def is_struct_sequence(kind: type) -> bool:
    """Whether it is a named tuple written in C, such as the result type of `torch.max`."""
    return "n_sequence_fields" in vars(kind)


def name_of(function: Any) -> str:
    """Name a callable for a message."""
    is_cython = type(function).__name__ == "cython_function_or_method"  # each version of Cython has its own class
    if not (is_cython or has_type(function, (*NAMED, types.FunctionType, types.BuiltinFunctionType))):
        return f"a {type(function).__name__}"
    if has_type(function, types.ModuleType):
        return str(function.__name__)
    if has_type(function, enum.Enum):
        return f"{type(function).__name__}.{function.name}"
    names = (getattr(function, attribute, None) for attribute in ("__qualname__", "__name__"))
    name = next((name for name in names if isinstance(name, str)), type(function).__name__)
    name = name.rpartition(".")[2] if name.startswith(("pybind11_", "_VariableFunctions", "PyCapsule")) else name
    module = "torch" if vars(torch).get(name) is function else getattr(function, "__module__", None)
    return f"{module}.{name}" if module and module not in ("builtins", "__main__") else name


def is_own_function(value: object) -> bool:
    """Whether it is a module-level function of the frontend, which needs no guard and no rebuilding."""
    if type(value) is not types.FunctionType or value.__closure__ is not None:
        return False
    return str(value.__globals__.get("__name__")).startswith("thunder_python_frontend.")
