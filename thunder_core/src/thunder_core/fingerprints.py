"""Fingerprints: text that is equal in two processes if an object means the same in both."""

from __future__ import annotations

import contextlib
import enum
import functools
import hashlib
import importlib.util
import re
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

__all__ = ["fingerprint"]

_WITH_A_FAITHFUL_REPR = (
    type(None), bool, int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device, torch.layout,
    torch.memory_format, types.GenericAlias, types.UnionType,
)  # fmt: skip
_NATIVE = (
    types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType,
    types.MemberDescriptorType, types.ClassMethodDescriptorType,
)  # fmt: skip
WRAPPED_FUNCTIONS: dict[type, tuple[str, ...]] = {
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    type(functools.cache(len)): ("__wrapped__",),
}
_WRAPPERS_TO_FOLLOW = 3
_ONLY_A_TYPE = "an instance of "


def fingerprint(value: Any, depth: int = 0) -> str:
    """Describe what cannot change about an object: a function's code, a class's name, a library's version.

    What can change within a process, such as a class's attributes, is for guards to check.
    """
    kind = type(value)
    if kind is types.CodeType:
        return _digest_of_code(value)
    if kind is types.FunctionType:
        wrapped = _wrapped_by(value) if depth < _WRAPPERS_TO_FOLLOW else []
        own = _name(value), _home_of(value), _digest_of_code(value.__code__)
        return " ".join([*own, *(fingerprint(function, depth + 1) for function in wrapped)])
    if issubclass(kind, (type, *_NATIVE)):
        return f"{kind.__name__} {_name(value)}"
    if issubclass(kind, types.ModuleType):
        return f"module {value.__name__}"
    if kind is types.MethodType:
        return f"{fingerprint(value.__func__, depth)} of {fingerprint(value.__self__, depth)}"
    if kind in WRAPPED_FUNCTIONS:
        return f"{kind.__name__} {[fingerprint(getattr(value, name, None), depth) for name in WRAPPED_FUNCTIONS[kind]]}"
    if kind.__name__ in ("ufunc", "_ArrayFunctionDispatcher"):
        return f"{value.__name__} of {_name(kind)}"
    if kind is re.Pattern:
        return repr((value.pattern, value.flags))
    if issubclass(kind, _WITH_A_FAITHFUL_REPR):
        return repr(value)
    return _ONLY_A_TYPE + _name(kind)


def is_faithful(text: str) -> bool:
    """Whether a fingerprint says more of an object than its type."""
    return not text.startswith(_ONLY_A_TYPE)


def _home_of(function: types.FunctionType) -> str:
    """The module whose globals a function reads. After `exec` or a reload, that may be none."""
    name = str(function.__globals__.get("__name__"))
    is_a_modules = getattr(sys.modules.get(name), "__dict__", None) is function.__globals__
    return name.replace("__mp_main__", "__main__") if is_a_modules else "(no module)"


def _wrapped_by(function: types.FunctionType) -> list[Any]:
    return [
        value for _, value in closure_of(function) if type(value) in (types.FunctionType, types.BuiltinFunctionType)
    ]


def closure_of(function: types.FunctionType) -> Iterator[tuple[int, Any]]:
    """The index and the contents of each cell that is not empty."""
    for index, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):
            yield index, cell.cell_contents


def _name(value: Any) -> str:
    module = str(getattr(getattr(value, "__objclass__", value), "__module__", None))
    package = sys.modules.get(module.partition(".")[0])
    version = None if package is None else vars(package).get("__version__")
    return f"{module.replace('__mp_main__', '__main__')}.{value.__qualname__} {version}"


def _digest_of_code(code: types.CodeType) -> str:
    """It covers the line numbers, which messages show, but not the file's path, which may differ between hosts."""
    names = code.co_qualname, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    tables = code.co_code, code.co_exceptiontable, code.co_linetable, code.co_firstlineno
    return hashlib.sha256(repr((names, signature, tables, _constant(code.co_consts))).encode()).hexdigest()


def _constant(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_constant, value))
    if type(value) is frozenset:  # its order differs between processes
        return "frozenset", sorted(repr(_constant(item)) for item in value)
    return ("code", _digest_of_code(value)) if type(value) is types.CodeType else value


@functools.cache
def digest_of_package(name: str) -> str:
    """The digest of a package's source. A version number would not show an edit."""
    spec = importlib.util.find_spec(name)
    origin = Path(spec.origin if spec and spec.origin else name)
    files = sorted(origin.parent.rglob("*.py")) if origin.name == "__init__.py" else [origin]
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()
