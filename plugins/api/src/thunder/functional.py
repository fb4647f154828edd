"""`jit` for a pure function of its arguments."""

from typing import Any

from thunder.compiling import jit as _jit


def jit(fn: Any = None, /, **options: Any) -> Any:
    """Compile a pure function of its arguments."""
    options.setdefault("interpretation", "translate functions")
    return _jit(fn, **options)
