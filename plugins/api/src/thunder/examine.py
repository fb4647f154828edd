"""Which operators a program uses, and what became of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from thunder.compiling import trace
from thunder_core import BoundSymbol, FallbackError, Tag, Trace
from thunder_core.ir.statements import STATEMENTS

__all__ = ["examine", "get_fusion_symbols", "get_fusions"]


def _support(line: BoundSymbol) -> str:
    leaves = list(line.leaves())
    if any(Tag.OPAQUE in leaf.tags for leaf in leaves):
        return "opaque: PyTorch runs it"
    return "decomposed" if all(leaf.sym.module == "prims" for leaf in leaves) else "one kernel of PyTorch's"


def examine(fn: Any, /, *args: Any, **kwargs: Any) -> dict[str, str]:
    """Print, and return, how each operator of a call is supported. The call leaves no sign of having been made."""
    try:
        lines = [line for line in trace()(fn, *args, **kwargs).body if line.sym not in STATEMENTS]
    except FallbackError as fallback:
        print(fallback)
        return {}
    found = {str(line.sym.id).removeprefix("opaque."): _support(line) for line in lines}
    print(f"The program compiles whole. It uses {len(found)} operators:")
    for name, support in sorted(found.items()):
        print(f"  {name}: {support}")
    return found


def get_fusion_symbols(trace: Trace) -> list[BoundSymbol]:
    """The lines of a finished trace that call a fusion."""
    return [line for line in trace.bound_symbols if line.sym.is_fusion]


def get_fusions(trace: Trace) -> list[tuple[str, Callable[..., Any]]]:
    """Each fusion's name and callable. The callable's `source` is the generated code."""
    return [(line.sym.name, line.sym.python_impl) for line in get_fusion_symbols(trace) if line.sym.python_impl]
