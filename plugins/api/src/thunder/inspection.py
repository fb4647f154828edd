"""What a jitted function has compiled. Each function raises `TypeError` for one that is not jitted."""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable
from typing import Any

from thunder_core import CompileData, Lowered, Trace, Transform
from thunder_core.options import CACHE_OPTIONS
from thunder_core.pipeline.transforms import own_transforms
from thunder_core.runtime.compiler import Compiler
from thunder_core.runtime.jit import compiler_of
from thunder_core.runtime.stats import CompileStats


def compile_data(fn: Any) -> CompileData | None:
    """The settings of a jitted function, or `None` for any other."""
    compiler = compiler_of(fn)
    return None if compiler is None else compiler.data


def compile_stats(fn: Any) -> CompileStats | None:
    """The counts, traces and timings of a jitted function, or `None` for any other."""
    compiler = compiler_of(fn)
    return None if compiler is None else compiler.stats


def compiler(fn: Any, *, called: bool = False) -> Compiler:
    """The compiler behind a jitted function. With `called`, the function must have been called."""
    found = compiler_of(fn)
    name = getattr(fn, "__name__", type(fn).__name__)
    if found is None:
        raise TypeError(f"{name} is not jitted. Pass what thunder.jit returned")
    if called and found.stats.last_entry is None:
        raise TypeError(f"{name} has not been called yet, so nothing has been compiled")
    return found


def last_traces(fn: Any) -> list[Trace]:
    """Each stage of the last call's computation: as acquired first, as executed last."""
    return compiler(fn, called=True).stats.last_traces or []


def last_backward_traces(fn: Any) -> list[Trace]:
    """Each stage of the last call's backward pass, whether or not it has run."""
    return compiler(fn, called=True).stats.last_backward_traces or []


def last_prologue_traces(fn: Any) -> list[Trace]:
    """Each stage of the last call's prologue, which checks the guards and fetches the tensors."""
    return compiler(fn, called=True).stats.last_prologue_traces or []


def last_epilogue_traces(fn: Any) -> list[Trace]:
    """Each stage of the last call's epilogue, which replays Python's side effects and builds the result."""
    return compiler(fn, called=True).stats.last_epilogue_traces or []


def last_lowered(fn: Any) -> Lowered:
    """The program of the last call, as data: its traces, its kernels' specs and its `key`."""
    lowered = compiler(fn, called=True).stats.last_lowered
    if lowered is None:
        raise TypeError("The last call ran as Python, so nothing was lowered")
    return lowered


def cache_option(fn: Any) -> CACHE_OPTIONS:
    """The `cache` option of a jitted function."""
    return compiler(fn).data.cache_option


def cache_hits(fn: Any) -> int:
    """How many calls found an entry in the function's cache."""
    return compiler(fn).stats.cache_hits


def cache_misses(fn: Any) -> int:
    """How many calls found no entry in the function's cache."""
    return compiler(fn).stats.cache_misses


def list_transforms(fn: Any) -> list[Transform]:
    """The transforms that were passed to `jit`."""
    return [transform for _, transform in own_transforms(compiler(fn).data)]


def last_compile_options(fn: Any) -> None:
    """Print the options that were read while compiling, and by whom, and those that were given and not read."""
    data = compiler(fn, called=True).data
    used = {name: readers for name, readers in data.option_readers.items() if name in data.compile_options}
    print("Used compile options:" if used else "No compile option was used.")
    for name, readers in used.items():
        for reader, description in readers.items():
            print(f"  {name}={data.compile_options[name]!r}, by {reader}: {description}")
    if unused := [name for name in data.compile_options if name not in used and not data.is_own_option(name)]:
        print("Unused compile options:")
        for name in unused:
            print(f"  {name}={data.compile_options[name]!r}")


def _log(fn: Any) -> Any:
    entry = compiler(fn, called=True).stats.last_entry
    if entry is not None and entry.was_loaded:
        raise TypeError("The last call ran a saved program, so it has no log. Pass record_history=True to jit")
    log = None if entry is None else entry.program.log
    if log is None:
        raise TypeError("The last call ran as Python without being traced, so it has no log")
    return log


def last_interpreter_log(fn: Any) -> list[Any]:
    """The lines that the frontend went through. Each has `code`, `lineno`, `depth`, `location` and `instructions`."""
    return list(_log(fn).steps)


def last_interpreted_instructions(fn: Any) -> list[dis.Instruction]:
    """The bytecode instructions that the frontend went through."""
    return list(_log(fn).instructions)


def print_last_interpreter_log(
    fn: Any,
    /,
    print_fn: Callable[[str], Any] = print,
    use_colors: bool = True,
    indent: bool = True,
    max_depth: int | None = None,
    color_internals: bool = False,
    print_source_code: bool = True,
) -> None:
    """Print each call and each line. Lines in installed libraries are coloured only with `color_internals`."""
    previous = None
    for step in last_interpreter_log(fn):
        if max_depth is not None and step.depth > max_depth:
            continue
        location = step.location
        is_internal = "site-packages" in location.filename or location.filename.startswith(sys.base_prefix)
        is_coloured = use_colors and (color_internals or not is_internal)
        start = "\x1b[36m" if is_coloured else ""
        end = "\x1b[0m" if is_coloured else ""
        margin = "  " * step.depth if indent else ""
        if previous is None or (step.code is not previous.code and step.depth >= previous.depth):
            print_fn(f"{margin}{start}call {location.function}{end}")
        print_fn(f"{margin}  {start}{location.place}{end}" + (f"  {location.text}" if print_source_code else ""))
        previous = step
