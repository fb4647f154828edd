"""`jit` for a pure function of its arguments."""

from typing import Any

from thunder_core.runtime.jit import jit as _jit


def jit(fn: Any = None, /, **options: Any) -> Any:
    return _jit(fn, **{"interpretation": "translate functions"} | options)
