"""Loads and launches binaries through CUDA's driver API, without Triton's binder and with no C compiler."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_void_p
from typing import Any

from thunder_triton.runtime.compiler import Binary

Launcher = Callable[..., None]
"""It takes the number of programs, a stream, and the kernel's parameters."""

DEFAULT_SHARED_BYTES = 48 << 10  # a function has to ask for more
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # of `CUfunction_attribute`

PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxGetCurrent": (POINTER(c_void_p),),
    "cuCtxSetCurrent": (c_void_p,),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuModuleLoadData": (POINTER(c_void_p), c_char_p),
    "cuModuleGetFunction": (POINTER(c_void_p), c_void_p, c_char_p),
    "cuFuncSetAttribute": (c_void_p, c_int, c_int),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p),
}


@functools.cache
def library() -> ctypes.CDLL:
    """The CUDA driver, with the prototypes of the functions that are used here."""
    cuda = ctypes.CDLL("libcuda.so.1")
    for name, types in PROTOTYPES.items():
        getattr(cuda, name).argtypes = types
    return cuda


@functools.cache  # for good: work on a stream, or a CUDA graph, may refer to the function long after its fusion is gone
def load(binary: Binary, device_index: int) -> Launcher:
    """Load a binary on a device. The launcher that it gives is for threads on which that device is current."""
    cuda = library()
    context = _primary_context(device_index)
    module = c_void_p()
    function = c_void_p()
    _check(cuda.cuCtxPushCurrent_v2(context))
    try:
        _check(cuda.cuModuleLoadData(byref(module), binary.cubin))
        _check(cuda.cuModuleGetFunction(byref(function), module, binary.name.encode()))
        if binary.shared_bytes > DEFAULT_SHARED_BYTES:
            _check(cuda.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, binary.shared_bytes))
    finally:
        cuda.cuCtxPopCurrent_v2(byref(c_void_p()))
    return _launcher(binary, function, context)


def _launcher(binary: Binary, function: c_void_p, context: c_void_p) -> Launcher:
    launch_kernel = library().cuLaunchKernel
    threads = binary.threads
    shared_bytes = binary.shared_bytes
    count = len(binary.parameters) + binary.scratch_pointers
    pack_into = struct.Struct(binary.parameters).pack_into
    values_offset = 8 * count
    spare: list[Any] = []  # so that threads never share a block

    def new_block() -> Any:
        """A pointer to each parameter, and then their values. The driver copies those during the launch."""
        block = (ctypes.c_uint64 * (2 * count))()
        block[:count] = [ctypes.addressof(block) + values_offset + 8 * position for position in range(count)]
        return block

    def launch(programs: int, stream: int, *parameters: float) -> None:
        try:
            block = spare.pop()
        except IndexError:
            block = new_block()
        pack_into(block, values_offset, *parameters)
        status = launch_kernel(function, programs, 1, 1, threads, 1, 1, shared_bytes, stream, block, None)
        if status and _make_current(context):  # a new thread, such as autograd's, may have no context yet
            status = launch_kernel(function, programs, 1, 1, threads, 1, 1, shared_bytes, stream, block, None)
        spare.append(block)
        if status:
            _check(status)

    return launch


@functools.cache
def _primary_context(device_index: int) -> c_void_p:
    """The context that PyTorch uses on a device."""
    cuda = library()
    device = c_int()
    context = c_void_p()
    _check(cuda.cuInit(0))
    _check(cuda.cuDeviceGet(byref(device), device_index))
    _check(cuda.cuDevicePrimaryCtxRetain(byref(context), device))
    return context


def _make_current(context: c_void_p) -> bool:
    """Make a context the thread's current one, and say whether that changed anything."""
    current = c_void_p()
    _check(library().cuCtxGetCurrent(byref(current)))
    if current.value == context.value:
        return False
    _check(library().cuCtxSetCurrent(context))
    return True


def _check(status: int) -> None:
    if status:
        message = c_char_p()
        library().cuGetErrorString(status, byref(message))
        raise RuntimeError(f"CUDA error: {(message.value or b'unknown error').decode()} ({status})")
