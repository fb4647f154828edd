"""Makes a kernel a Python builtin that checks its arguments natively. `runtime.ll` is the other half."""

from __future__ import annotations

import ctypes
import enum
import re
import struct
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any, NamedTuple

import torch

from thunder_cpu import linking
from thunder_cpu.torch_private import tensor_layout

_EXPORTS = ("thunder_launch", "thunder_borrow", "thunder_give_back")
_METH_FASTCALL = 0x80


class Status(enum.IntEnum):
    DONE = 0
    MISMATCH = 1
    OUT_OF_MEMORY = 2
    BAD_INDEX = 3
    ZERO_DIVISOR = 4
    STRAY_WRITE = 5


# PyTorch's numbers for them, which its stable C interface fixes.
DTYPE_CODES = {
    torch.uint8: 0,
    torch.int8: 1,
    torch.int16: 2,
    torch.int32: 3,
    torch.int64: 4,
    torch.float16: 5,
    torch.float32: 6,
    torch.float64: 7,
    torch.bool: 11,
    torch.bfloat16: 15,
}


class Earlier(NamedTuple):
    """The value of an integer argument that comes before the tensors."""

    position: int


class TensorArgument(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int | Earlier, ...]
    strides: tuple[int | Earlier, ...]


Argument = type[int] | type[float] | TensorArgument


def slot_of(position: int) -> int:
    return 1 + position  # after the status


def make_builtin(source: str, arguments: Sequence[Argument], runs_long: bool) -> Callable[..., int]:
    """Load the function `kernel` from LLVM IR. The builtin returns a `Status`, and keeps the code alive."""
    layout = tensor_layout()
    assert layout is not None
    runtime, method = _runtime()
    library = linking.load(source, ["kernel"], _torch_imports(source) | {name: runtime[name] for name in _EXPORTS})
    types = id(torch.Tensor), id(torch.nn.Parameter)
    words = [library["kernel"], len(arguments), runs_long, *types]
    words += [layout.handle_offset, layout.keys_offset, ~layout.plain_keys]
    for argument in arguments:
        if isinstance(argument, TensorArgument):
            numbers = (number for pair in zip(argument.shape, argument.strides) for number in pair)
            words += [2, DTYPE_CODES[argument.dtype], len(argument.shape)]
            words += [-slot_of(number.position) if isinstance(number, Earlier) else number for number in numbers]
        else:
            words.append(int(argument is float))
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)
    new_builtin = signature(("PyCFunction_NewEx", ctypes.pythonapi))
    return new_builtin(ctypes.addressof(method), struct.pack(f"{len(words)}q", *words), library)


class _MethodDefinition(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p)]


_loaded: list[tuple[Any, _MethodDefinition]] = []


def _runtime() -> tuple[Any, _MethodDefinition]:
    # Two threads may both load it. Neither copy is ever dropped, so neither's kernels lose it.
    if not _loaded:
        source = resources.files(__package__).joinpath("runtime.ll").read_text()
        library = linking.load(source, _EXPORTS, _torch_imports(source))
        loaded = library, _MethodDefinition(b"kernel", library["thunder_launch"], _METH_FASTCALL, None)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(loaded))  # builtins point into it even while Python shuts down
        _loaded.append(loaded)
    return _loaded[0]


def _torch_imports(source: str) -> dict[str, int]:
    names = re.findall(r"^declare .*@((?:aoti_torch|torch|Sleef)_\w+)", source, re.MULTILINE)
    return {name: address for name in names if (address := linking.torch_function(name))}
