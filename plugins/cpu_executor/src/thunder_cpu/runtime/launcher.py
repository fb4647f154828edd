"""Makes a kernel a Python builtin that checks its arguments natively. `launcher.ll` is the other half."""

from __future__ import annotations

import ctypes
import enum
import itertools
import re
import struct
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any, NamedTuple

import torch

from thunder_core import FusionSpec, KernelExecutor
from thunder_cpu.llvm import linking
from thunder_cpu.private import tensor_layout

_EXPORTS = ("thunder_launch", "thunder_borrow", "thunder_give_back", "thunder_handle_signals")
_METH_FASTCALL = 0x80


class Status(enum.IntEnum):
    """What a kernel returns."""

    DONE = 0
    MISMATCH = 1
    OUT_OF_MEMORY = 2
    BAD_INDEX = 3
    ZERO_DIVISOR = 4
    STRAY_WRITE = 5
    INTERRUPTED = 6  # by a signal's handler, whose exception the builtin raises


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
    """Stands for a size that equals the integer argument at this position."""

    position: int


class TensorArgument(NamedTuple):
    """The dtype, sizes and strides that the launcher requires of a tensor."""

    dtype: torch.dtype
    shape: tuple[int | Earlier, ...]
    strides: tuple[int | Earlier, ...]


Argument = type[int] | type[float] | TensorArgument


def slot_of(position: int) -> int:
    """The slot in which a kernel finds the argument at this position."""
    return 1 + position  # after the status


def encode_arguments(arguments: Sequence[Argument]) -> list[list[int]]:
    """For each argument, the words that `launcher.ll` checks it against."""

    def encode(argument: Argument) -> list[int]:
        if not isinstance(argument, TensorArgument):
            return [int(argument is float)]
        numbers = (number for pair in zip(argument.shape, argument.strides) for number in pair)
        sizes = (-slot_of(number.position) if isinstance(number, Earlier) else number for number in numbers)
        return [2, DTYPE_CODES[argument.dtype], len(argument.shape), *sizes]

    return list(map(encode, arguments))


def make_builtin(executor: KernelExecutor, spec: FusionSpec, objects: Sequence[bytes]) -> Callable[..., int]:
    """Link the function `kernel`. The builtin returns a `Status`, and keeps the code alive."""
    layout = tensor_layout()
    assert layout is not None
    runtime, method = _runtime(executor)
    imports = {name: runtime[name] for name in _EXPORTS}
    for kernel in spec.kernels:
        imports |= _torch_imports(kernel.source)
    library = linking.link(objects, ["kernel"], imports)
    types = id(torch.Tensor), id(torch.nn.Parameter)
    words = [library["kernel"], len(spec.launch["arguments"]), spec.launch["runs_long"], *types]
    words += [layout.handle_offset, layout.keys_offset, ~layout.plain_keys]
    words += itertools.chain.from_iterable(spec.launch["arguments"])
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)
    new_builtin = signature(("PyCFunction_NewEx", ctypes.pythonapi))
    return new_builtin(ctypes.addressof(method), struct.pack(f"{len(words)}q", *words), library)


class _MethodDefinition(ctypes.Structure):
    """CPython's `PyMethodDef`."""

    _fields_ = [("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p)]


_loaded: list[tuple[Any, _MethodDefinition]] = []


def _runtime(executor: KernelExecutor) -> tuple[Any, _MethodDefinition]:
    # Two threads may both load it. Neither copy is ever dropped, so neither's kernels lose it.
    if not _loaded:
        source = resources.files(__package__).joinpath("launcher.ll").read_text()
        (build,) = executor.start_builds([linking.spec_for(source)])
        library = linking.link([build.result()], _EXPORTS, _torch_imports(source))
        loaded = library, _MethodDefinition(b"kernel", library["thunder_launch"], _METH_FASTCALL, None)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(loaded))  # builtins point into it even while Python shuts down
        _loaded.append(loaded)
    return _loaded[0]


def _torch_imports(source: str) -> dict[str, int]:
    names = re.findall(r"^declare .*@((?:aoti_torch|torch|Sleef)_\w+)", source, re.MULTILINE)
    return {name: address for name in names if (address := linking.torch_function(name))}
