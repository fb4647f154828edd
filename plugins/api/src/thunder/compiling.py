"""`jit`, `compile` and `trace`: the functions that start a compilation."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, overload

import torch

from thunder_core import AnyProxy, Executor, FallbackError, Trace, Transform, names_in
from thunder_core.ir.proxies import proxy_like
from thunder_core.options import CACHE_OPTIONS, compiling
from thunder_core.runtime.jit import compiler_of
from thunder_core.runtime.jit import jit as jit_with_plugins

Target = TypeVar("Target", bound=Callable[..., Any])
Cache = Literal["auto", "constant values", "symbolic values", "same input", "no caching"] | CACHE_OPTIONS


@overload
def jit(
    target: Target,
    /,
    *,
    executors: Sequence[Executor | str | None] | None = None,
    cache: Cache | None = None,
    fallback: Literal["eager", "warn", "error"] | None = None,
    transforms: Sequence[Transform | Callable[[Trace], Trace]] | None = None,
    inplace: bool | None = None,
    **options: Any,
) -> Target: ...


@overload
def jit(
    *,
    executors: Sequence[Executor | str | None] | None = None,
    cache: Cache | None = None,
    fallback: Literal["eager", "warn", "error"] | None = None,
    transforms: Sequence[Transform | Callable[[Trace], Trace]] | None = None,
    inplace: bool | None = None,
    **options: Any,
) -> Callable[[Target], Target]: ...


def jit(target: Any = None, /, **options: Any) -> Any:
    """Compile a function or a module. It is also a decorator, with or without options.

    The result is called as the original is, and compiles on its first call. The manual's API page has the options.
    """
    if "executors_list" in options:
        warnings.warn("executors_list= is an older name for executors=", FutureWarning, stacklevel=2)
        options["executors"] = options.pop("executors_list")
    return jit_with_plugins(target, **options)


def compile(
    fn: Target,
    *,
    langctx: Any = None,
    executors_list: Sequence[Executor | str | None] | None = None,
    cache_mode: Cache | None = None,
    use_cudagraphs: bool = False,
    disable_torch_autograd_support: bool = False,
    use_rematerialization: bool | None = None,
    only_execute_prims: bool = False,
    disable_preprocessing: bool = False,
    **options: Any,
) -> Target:
    """Compile a function or a module, with the older names for the options of `jit`."""
    renamed: dict[str, Any] = {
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


def acquire(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], **options: Any) -> tuple[Trace, Sequence[Any]]:
    """The computation of a call, and its arguments in that call. The call leaves no sign of having been made."""
    compiler = compiler_of(jit(fn, **options))
    if compiler is None:
        raise RuntimeError("Nothing can be traced while THUNDER_JIT=0")
    with compiling(compiler.data):
        program = compiler.tracer.acquire(args, kwargs)
    if program.computation is None:
        raise FallbackError(str(program.fallback))
    inputs = program.prologue.python_callable()(args, kwargs)
    return program.computation, () if inputs is None else inputs[0]


def trace(**options: Any) -> Callable[..., Trace]:
    """`trace()(fn, *args, **kwargs)` is the computation of that call, as a function of the same arguments."""

    def traced(fn: Any, /, *args: Any, **kwargs: Any) -> Trace:
        computation, inputs = acquire(fn, args, kwargs, **options)
        used = {id(value): proxy for value, proxy in zip(inputs, computation.args)}

        def parameter(value: Any, name: str | None = None) -> Any:
            if isinstance(value, (tuple, list)):  # as a tuple, because a trace empties a list that it is passed
                return tuple(map(parameter, value))
            if type(value) is dict:
                return {key: parameter(item) for key, item in value.items()}
            if id(value) in used:
                return used.pop(id(value))
            return proxy_like(value, name) if isinstance(value, torch.Tensor) else AnyProxy(value, name=name)

        with computation.recording():
            given = (*map(parameter, args), *map(parameter, kwargs.values(), kwargs))
        names = names_in(given)
        others = (proxy for proxy in computation.args if proxy.name not in names)
        return computation.with_body(computation.body, args=(*given, *others))

    return traced
