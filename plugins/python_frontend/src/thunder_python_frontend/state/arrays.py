"""Guards the NumPy arrays that the program reads, and makes tensors of them."""

from __future__ import annotations

import collections
import copy
import sys
from typing import Any

import torch

from thunder_python_frontend.codegen.operands import Constant
from thunder_python_frontend.codegen.sources import Call, method_call
from thunder_python_frontend.guards.conditions import Equals
from thunder_python_frontend.recording.recorder import Recorder
from thunder_python_frontend.state.cursor import Cursor
from thunder_python_frontend.state.externals import Externals
from thunder_python_frontend.state.history import History, is_argument_path

MAX_GUARDED_BYTES = 1 << 16


def fingerprint(array: Any) -> tuple[Any, ...]:
    """Give the dtype, shape and bytes of an array, which a guard compares."""
    return array.dtype.str, array.shape, array.tobytes()


class Arrays:
    """The arrays of one tracing."""

    def __init__(self, cursor: Cursor, externals: Externals, recorder: Recorder, history: History) -> None:
        self._cursor = cursor
        self._externals = externals
        self._recorder = recorder
        self._copies: dict[int, Any] = {}
        self._shared_with_tensors: list[Any] = []
        self._history = history
        self._live: dict[int, bool] = {}  # by the id of an external array
        self._scalars: dict[int, Any] = {}  # by the id of the array that the program has in the place of each
        self._paths: collections.Counter[str] = collections.Counter()

    def is_live(self, array: Any) -> bool:
        """Whether the prologue is to call NumPy on it: it is an argument, is large, has changed, or comes from such."""
        external = self._externals.find(array)
        if external is None or array.dtype.hasobject or self._history.is_suspended:
            return False
        if id(array) not in self._live:
            is_data = is_argument_path(external.path) or array.nbytes > MAX_GUARDED_BYTES
            self._live[id(array)] = is_data or self._history.has_changed(
                external.path, "contents", str(hash(fingerprint(array)))
            )
        return self._live[id(array)]

    def add_result(self, array: Any) -> None:
        """Note an array that the prologue computes."""
        self._live[id(array)] = True

    def add_scalar(self, scalar: Any) -> Any:
        """Give an array without axes that stands for a scalar which the prologue computes."""
        array = sys.modules["numpy"].array(scalar)
        self._scalars[id(array)] = scalar
        self.add_result(array)
        return array

    def real(self, value: Any) -> Any:
        """Give the scalar that an array stands for, and any other value as it is."""
        return self._scalars.get(id(value), value)

    def path_of_result(self, array: Any, name: str) -> str:
        """Name the result of a call on an array, in the same way each time that the call is traced."""
        path = f"{self._externals.path_of(array)[:80]}.{name}"
        self._paths[path] += 1
        return path if self._paths[path] == 1 else f"{path}{self._paths[path]}"

    def require_apart_from_tensors(self, array: Any) -> None:
        """Fall back if NumPy would miss a write of the computation's to this array."""
        is_shared = any(sys.modules["numpy"].may_share_memory(array, other) for other in self._shared_with_tensors)
        is_new = self._externals.find(array) is None
        if is_shared and (is_new or any(line.written for line in self._recorder.trace.bound_symbols)):
            self._cursor.fall_back("it uses a NumPy array that shares its memory with a tensor")

    def readable(self, array: Any) -> Any:
        """Give an array that NumPy may read. An external one is guarded by its contents, and copied read-only."""
        external = self._externals.find(array)
        if array.dtype.hasobject:
            self._cursor.fall_back("it reads a NumPy array of objects")
        self.require_apart_from_tensors(array)
        if external is None:
            return array
        if id(array) not in self._copies:
            if array.nbytes > MAX_GUARDED_BYTES:
                self._cursor.fall_back(f"NumPy reads {external.path}, which is too large to compare on every call")
            self._cursor.keep_off_disk(f"it depends on the contents of {external.path}")
            prologue = self._externals.prologue
            prologue.note(f"the contents of {external.path}", str(hash(fingerprint(array))))
            prologue.check(Equals(Call(fingerprint, (external.source,)), Constant(fingerprint(array), "contents")))
            self._copies[id(array)] = array.copy(order="K")
            self._copies[id(array)].flags.writeable = False
        return self._scalars.get(id(array), self._copies[id(array)])

    def original_of(self, result: object, args: tuple[Any, ...]) -> Any:
        """Give the external array among `args` of which `result` is the readable copy, or else `result`."""
        for arg in args:
            if self._copies.get(id(arg), arg) is result and self._externals.find(arg) is not None:
                return arg
        return result

    def snapshot(self, array: Any) -> Any:
        """Copy the array as it is now, for the epilogue to show."""
        return copy.copy(self.readable(array))

    def as_number(self, array: Any) -> Any:
        """Give the Python number that PyTorch takes a computed scalar for, or `None` for a true array."""
        external = self._externals.find(array)
        if external is None or id(array) not in self._scalars:
            return None
        return self._externals.read(array.item(), f"{external.path}.item()", method_call(external.source, "item"))

    def as_tensor(self, array: Any, *, shares_memory: bool) -> torch.Tensor:
        """Give an external tensor with the array's elements, which the prologue makes."""
        external = self._externals.find(array)
        if shares_memory:
            if external is None and not array.flags.writeable:
                self._cursor.fall_back("it makes a tensor of a view of a NumPy array from outside")
            self._shared_with_tensors.append(array)
        if external is not None and array.flags.writeable and min(array.strides, default=0) >= 0:
            source = Call(torch.tensor if id(array) in self._scalars else torch.from_numpy, (external.source,))
            return self._externals.read(torch.from_numpy(array), f"{external.path}.tensor", source)
        constant = torch.from_numpy((self.readable(array) if external else array).copy())
        path = f"array {len(self._externals.prologue.facts)}"
        return self._externals.read(constant.clone(), path, method_call(Constant(constant, "array"), "clone"))
