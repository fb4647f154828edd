"""`jit`: checks the options, picks a frontend, and makes a function's compiler."""

from __future__ import annotations

import functools
from typing import Any

from thunder_core.config import jit_is_off
from thunder_core.options import CompileData
from thunder_core.plugins import registry
from thunder_core.runtime.compiler import Compiler

__all__ = ["compiler_of", "jit"]


def jit(target: Any = None, /, **options: Any) -> Any:
    """Compile a function or a module. Also a decorator, with or without options."""
    if target is None:
        return functools.partial(jit, **options)
    if not callable(target):
        raise TypeError(f"jit takes a function or a module, not {type(target).__name__}")
    if jit_is_off():
        return target
    registry().require_essentials()
    data = CompileData(target, options)
    frontends = sorted(registry().all("thunder_frontends"), key=lambda frontend: (-frontend.priority, frontend.name))
    frontend = next((frontend for frontend in frontends if frontend.accepts(target, data)), None)
    if frontend is None:
        raise TypeError(f"No installed frontend can trace {target!r}")
    compiler = Compiler(data, frontend)
    jitted: Any = functools.wraps(target, updated=())(compiler.function())
    jitted._thunder_compiler = compiler
    return frontend.wrap(target, jitted, data)


def compiler_of(function: Any) -> Compiler | None:
    """The compiler behind what `jit` returned."""
    in_place = getattr(function, "_compiled_call_impl", None)  # where a module keeps what its calls go to
    compiler = getattr(function, "_thunder_compiler", None) or getattr(in_place, "_thunder_compiler", None)
    return compiler if isinstance(compiler, Compiler) else None
