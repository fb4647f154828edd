"""The other ways into the compiler than `jit`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from thunder_core import FallbackError, Trace
from thunder_core.jit import compiler_of, jit
from thunder_core.options import compiling


def compile(
    fn: Any,
    *,
    langctx: Any = None,
    executors_list: Any = None,
    cache_mode: Any = None,
    use_cudagraphs: bool = False,
    disable_torch_autograd_support: bool = False,
    use_rematerialization: bool | None = None,
    only_execute_prims: bool = False,
    disable_preprocessing: bool = False,
    **options: Any,
) -> Any:
    """The older spelling of `jit`."""
    renamed = {
        "langctx": langctx,
        "executors": executors_list,
        "cache": cache_mode,
        "use_cudagraphs": use_cudagraphs or None,
        "disable_torch_autograd": disable_torch_autograd_support or None,
        "use_rematerialization": use_rematerialization,
        "only_execute_prims": only_execute_prims or None,
        "interpretation": "translate functions" if disable_preprocessing else None,
    }
    return jit(fn, **{name: value for name, value in renamed.items() if value is not None} | options)


def trace(**options: Any) -> Callable[..., Trace]:
    """`trace()(fn, *args, **kwargs)` is the computation of that call. The call leaves no sign of having been made."""

    def acquire(fn: Any, /, *args: Any, **kwargs: Any) -> Trace:
        compiler = compiler_of(jit(fn, **options))
        if compiler is None:
            raise RuntimeError("Nothing can be traced while THUNDER_JIT=0")
        with compiling(compiler.data):
            program = compiler.tracer.acquire(args, kwargs)
        if program.computation is None:
            raise FallbackError(str(program.fallback))
        return program.computation

    return acquire
