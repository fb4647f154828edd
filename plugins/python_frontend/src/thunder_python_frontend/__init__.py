"""Thunder's frontend for Python functions and modules.

Names load on first use, so that the rewriter can be imported without PyTorch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from thunder_python_frontend.errors import SharpEdgeError, SharpEdgeWarning
    from thunder_python_frontend.interpreter_log import InterpreterLog, Step
    from thunder_python_frontend.module import ThunderModule

__all__ = ["InterpreterLog", "SharpEdgeError", "SharpEdgeWarning", "Step", "ThunderModule"]

_MODULES = {
    "InterpreterLog": "interpreter_log",
    "Step": "interpreter_log",
    "SharpEdgeError": "errors",
    "SharpEdgeWarning": "errors",
    "ThunderModule": "module",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
