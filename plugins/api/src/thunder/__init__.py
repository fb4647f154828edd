"""Thunder, a source-to-source compiler for PyTorch. `thunder.jit(model)` is where to start.

This package holds no compiler logic. It names what the core and the plugins define, and loads each part on first use.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from thunder.compiling import compile, jit, trace
from thunder.inspection import (
    cache_hits,
    cache_misses,
    cache_option,
    compile_data,
    compile_stats,
    last_backward_traces,
    last_compile_options,
    last_epilogue_traces,
    last_interpreted_instructions,
    last_interpreter_log,
    last_lowered,
    last_prologue_traces,
    last_traces,
    list_transforms,
    print_last_interpreter_log,
)
from thunder.saving import load_program, save_program
from thunder_core import CannotLoad, CannotSave, ConfigError, Decline, FallbackError, FallbackWarning, __version__
from thunder_core.pipeline.executable import set_execution_callback_file

if TYPE_CHECKING:  # what `__getattr__` loads, for editors
    # ruff: noqa: F401, F403
    from thunder import clang, common, core, distributed, examine, executors, extend, functional, numpy, prims, torch
    from thunder.bisection import bisect
    from thunder.clang import *
    from thunder.core.dtypes import (
        bfloat16,
        bool8,
        complex32,
        complex64,
        complex128,
        float8_e4m3fn,
        float8_e4m3fnuz,
        float8_e5m2,
        float8_e5m2fnuz,
        float16,
        float32,
        float64,
        int8,
        int16,
        int32,
        int64,
        uint8,
    )
    from thunder.core.options import CACHE_OPTIONS, INTERPRETATION_OPTIONS, SHARP_EDGES_OPTIONS
    from thunder.core.proxies import (
        AnyProxy,
        ComplexProxy,
        DictProxy,
        FloatProxy,
        IntegerProxy,
        ListProxy,
        NumberProxy,
        Proxy,
        StringProxy,
        TensorProxy,
        TupleProxy,
        pytype,
    )
    from thunder.core.transforms import grad
    from thunder.explanation import explain
    from thunder.extend import Executor as _Executor
    from thunder.extend import (
        add_executor_lists,
        get_all_executors,
        get_always_executors,
        get_default_executors,
        get_executor,
        resolve_executors,
    )
    from thunder.profiling import profile
    from thunder_python_frontend import SharpEdgeError, SharpEdgeWarning, ThunderModule

    pytorch_executor: _Executor
    cpu_executor: _Executor | None
    cudnn_executor: _Executor | None
    nvfuser_executor: _Executor | None
    sdpa_executor: _Executor | None
    triton_executor: _Executor | None

__all__ = [
    "CannotLoad",
    "CannotSave",
    "ConfigError",
    "Decline",
    "FallbackError",
    "FallbackWarning",
    "__version__",
    "cache_hits",
    "cache_misses",
    "cache_option",
    "compile",
    "compile_data",
    "compile_stats",
    "jit",
    "last_backward_traces",
    "last_compile_options",
    "last_epilogue_traces",
    "last_interpreted_instructions",
    "last_interpreter_log",
    "last_lowered",
    "last_prologue_traces",
    "last_traces",
    "list_transforms",
    "load_program",
    "print_last_interpreter_log",
    "save_program",
    "set_execution_callback_file",
    "trace",
]  # fmt: skip

_SUBMODULES = "clang common core distributed examine executors extend functional numpy prims torch"
_ELSEWHERE = {
    "thunder.explanation": "explain",
    "thunder.bisection": "bisect",
    "thunder.profiling": "profile",
    "thunder.core.transforms": "grad",
    "thunder_python_frontend": "ThunderModule SharpEdgeError SharpEdgeWarning",
    "thunder.core.options": "CACHE_OPTIONS SHARP_EDGES_OPTIONS INTERPRETATION_OPTIONS",
    "thunder.core.proxies": """
        Proxy TensorProxy NumberProxy IntegerProxy FloatProxy ComplexProxy StringProxy TupleProxy ListProxy DictProxy
        AnyProxy pytype
    """,
    "thunder.extend": """
        get_executor get_all_executors get_default_executors get_always_executors resolve_executors add_executor_lists
    """,
    "thunder.core.dtypes": """
        bool8 uint8 int8 int16 int32 int64 bfloat16 float16 float32 float64 float8_e5m2 float8_e5m2fnuz float8_e4m3fn
        float8_e4m3fnuz complex32 complex64 complex128
    """,
}
_HOMES = {name: module for module, names in _ELSEWHERE.items() for name in names.split()}
_EXECUTORS = {f"{name}_executor": name for name in ("sdpa", "cudnn", "nvfuser", "cpu", "triton")}
_EXECUTORS["pytorch_executor"] = "torch"


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES.split():
        return importlib.import_module(f"thunder.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    if name in _EXECUTORS:
        return importlib.import_module("thunder.extend").get_executor(_EXECUTORS[name])
    if not name.startswith("_") and name in (clang := importlib.import_module("thunder.clang")).__all__:
        return getattr(clang, name)
    raise AttributeError(f"module 'thunder' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_SUBMODULES.split(), *_HOMES, *_EXECUTORS])
