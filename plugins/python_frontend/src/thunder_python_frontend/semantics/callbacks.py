"""Calls C functions that may call the program back, as those of NumPy, `re` and `json` do.

A function that is handed to C is traced when C calls it. NumPy runs while tracing, so its results are constants.
"""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from thunder_python_frontend.semantics import live_arrays
from thunder_python_frontend.semantics.plain_values import copy_containers, plain
from thunder_python_frontend.state.tracing import TracingState
from thunder_python_frontend.values import ABSENT, has_type, is_array, is_immutable_class, name_of

_IMPURE_MODULES = ("numpy.random", "numpy.lib._npyio", "numpy._core._ufunc_config", "numpy.ctypeslib", "numpy.testing")
_IMPURE_NAMES = ("load", "save", "from", "to_file", "tofile", "dump", "set", "genfromtxt", "memmap", "ctypes", "resize")


class Callback(functools.partial[Any]):
    """A function of the program, wrapped so that it is traced when C calls it."""


def _call_back(state: TracingState, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = state.call(function, args, kwargs)
    return plain(state, result)


def call_with_callbacks(function: Callable[..., Any], state: TracingState, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that depends only on its arguments, and on what those among them that it calls return."""

    def leaf(item: Any) -> Any:
        if has_type(item, type) and not is_immutable_class(item) and not _is_numpys(item):
            state.fall_back(f"it hands the class {item.__name__} to {name_of(function)}, which would run its methods")
        is_function = has_type(item, (types.FunctionType, types.BuiltinFunctionType, types.MethodType))
        if is_function and not _is_numpys(item):
            return Callback(_call_back, state, item)
        return plain(state, item)

    args, kwargs = copy_containers(state, (args, kwargs), leaf)
    return function(*args, **kwargs)


def _is_numpys(value: object) -> bool:
    module = getattr(value, "__module__", None) or ""
    return module.partition(".")[0] == "numpy" and not module.startswith("numpy.random")


def is_numpy_function(function: object) -> bool:
    """Whether it is a function, a method or a type of NumPy that depends on its arguments alone."""
    if "numpy" not in sys.modules:
        return False
    owner = getattr(function, "__objclass__", function)
    module = getattr(owner, "__module__", None) or type(owner).__module__
    if not isinstance(module, str) or module.partition(".")[0] != "numpy" or module.startswith(_IMPURE_MODULES):
        return False
    return not getattr(function, "__name__", "").startswith(_IMPURE_NAMES)


def _has_state(function: Callable[..., Any]) -> bool:
    """Whether it is an instance, such as a polynomial or a vectorized function, and not a function of NumPy's own."""
    if type(function).__name__ == "ufunc":
        return bool(function.__name__.endswith("(vectorized)"))
    return not has_type(function, type) and not is_immutable_class(type(function))


def call_numpy(state: TracingState, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a function of NumPy now, on guarded copies of the external arrays."""
    if args and (scalar := state.arrays.real(args[0])) is not args[0] and hasattr(function, "__objclass__"):
        function = getattr(type(scalar), function.__name__)  # the scalar's method, for that of the array in its place
    if _has_state(function) and (external := state.externals.find(function)) is not None:
        state.fall_back(f"it calls {external.path}, an object of NumPy's whose state cannot be guarded")
    if not _has_state(function) and (result := live_arrays.call(state, function, args, kwargs)) is not ABSENT:
        return result
    result = call_with_callbacks(function, state, *args, **kwargs)
    return state.arrays.original_of(result, args) if is_array(result) else result
