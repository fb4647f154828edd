"""NumPy. Arithmetic on arrays runs while tracing, and its results are constants of the program."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from thunder_python_frontend import callbacks
from thunder_python_frontend.script import Pinned
from thunder_python_frontend.values import has_type, is_array, is_immutable_class

if TYPE_CHECKING:
    from thunder_python_frontend.tracer import Tracing

MAX_GUARDED_BYTES = 1 << 16

_IMPURE_MODULES = ("numpy.random", "numpy.lib._npyio", "numpy._core._ufunc_config", "numpy.ctypeslib", "numpy.testing")
_IMPURE_NAMES = ("load", "save", "from", "to_file", "tofile", "dump", "set", "genfromtxt", "memmap", "ctypes", "resize")


def is_numpy_function(function: Any) -> bool:
    """Whether it is a function, a method or a type of NumPy that depends on its arguments alone."""
    if "numpy" not in sys.modules:
        return False
    owner = getattr(function, "__objclass__", function)
    module = getattr(owner, "__module__", None) or type(owner).__module__
    if not isinstance(module, str) or module.partition(".")[0] != "numpy" or module.startswith(_IMPURE_MODULES):
        return False
    return not getattr(function, "__name__", "").startswith(_IMPURE_NAMES)


def _has_state(function: Any) -> bool:
    """Whether it is an instance, such as a polynomial or a vectorized function, and not a function of NumPy's own."""
    if type(function).__name__ == "ufunc":
        return bool(function.__name__.endswith("(vectorized)"))
    return not has_type(function, type) and not is_immutable_class(type(function))


def fingerprint(array: Any) -> tuple[Any, ...]:
    return array.dtype.str, array.shape, array.tobytes()


class Arrays:
    def __init__(self, tracing: Tracing) -> None:
        self.tracing = tracing
        self._copies: dict[int, Any] = {}
        self._shared_with_tensors: list[Any] = []

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _has_state(function) and (known := self.tracing.outside.known(function)) is not None:
            self.tracing.refuse(f"it calls {known.path}, an object of NumPy's whose state cannot be guarded")
        result = callbacks.call_with_callbacks(function, self.tracing, *args, **kwargs)
        originals = (self.tracing.outside.known(arg) for arg in args if self._copies.get(id(arg), arg) is result)
        return next((known.value for known in originals if known), result) if is_array(result) else result

    def readable(self, array: Any) -> Any:
        """An outside array is guarded by its contents, and NumPy gets a copy that it cannot write to."""
        numpy = sys.modules["numpy"]
        known = self.tracing.outside.known(array)
        if array.dtype.hasobject:
            self.tracing.refuse("it reads a NumPy array of objects")
        is_shared = any(numpy.may_share_memory(array, other) for other in self._shared_with_tensors)
        if is_shared and (known is None or any(line.written for line in self.tracing.recorder.trace.bound_symbols)):
            self.tracing.refuse("it uses a NumPy array that shares its memory with a tensor")
        if known is None:
            return array
        if id(array) not in self._copies:
            if array.nbytes > MAX_GUARDED_BYTES:
                self.tracing.refuse(f"NumPy reads {known.path}, which is too large to compare on every call")
            self.tracing.outside.note(f"the contents of {known.path}", str(hash(fingerprint(array))))
            expected = Pinned(fingerprint(array), "contents")
            self.tracing.outside.prologue.check("{1}({0}) != {2}", known.source, fingerprint, expected)
            self._copies[id(array)] = array.copy(order="K")
            self._copies[id(array)].flags.writeable = False
        return self._copies[id(array)]

    def snapshot(self, array: Any) -> Any:
        """The array as it is now, for the epilogue to show."""
        return self.readable(array).copy(order="K")

    def as_tensor(self, array: Any, *, shares_memory: bool) -> torch.Tensor:
        """An outside tensor with the array's elements, which the prologue makes."""
        outside = self.tracing.outside
        known = self.tracing.outside.known(array)
        if shares_memory:
            if known is None and not array.flags.writeable:
                self.tracing.refuse("it makes a tensor of a view of a NumPy array from outside")
            self._shared_with_tensors.append(array)
        if known is not None and array.flags.writeable and min(array.strides, default=0) >= 0:
            return outside.fetch(
                torch.from_numpy(array), known.path + ".tensor", "{1}({0})", known.source, torch.from_numpy
            )
        constant = torch.from_numpy((self.readable(array) if known else array).copy())
        return outside.fetch(constant.clone(), f"array {len(outside.facts)}", "{0}.clone()", Pinned(constant, "array"))
