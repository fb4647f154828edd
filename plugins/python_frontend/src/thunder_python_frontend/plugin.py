"""Registers the Python frontend."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from typing import Any

from thunder_core import CompileData, FallbackError, FallbackWarning, Frontend, Option, Tracer, hookimpl
from thunder_python_frontend.bytecode.versions import SUPPORTED_VERSIONS
from thunder_python_frontend.options import OPTIONS


class UnknownPython(Frontend):
    """Stands in on a Python whose bytecode the rewriter does not know: functions run as they are."""

    name = "python"

    def tracer(self, target: Any, data: CompileData) -> Tracer:
        """Give no tracer, since `wrap` leaves nothing to trace."""
        return None  # type: ignore[return-value]

    def wrap(self, target: Any, jitted: Callable[..., Any], data: CompileData) -> Any:
        """Warn, or raise with `fallback="error"`, and give the target back."""
        known = " to ".join("{}.{}".format(*version) for version in (SUPPORTED_VERSIONS[0], SUPPORTED_VERSIONS[-1]))
        message = "Thunder traces Python {}, so on {}.{} nothing is compiled".format(known, *sys.version_info)
        if data.fallback == "error":
            raise FallbackError(message)
        warnings.warn(message, FallbackWarning, stacklevel=1)  # from one line, so that it shows once
        return target


@hookimpl
def thunder_frontends() -> list[Frontend]:
    """Offer the Python frontend, or its stand-in on a version of Python that it cannot trace."""
    if sys.version_info[:2] not in SUPPORTED_VERSIONS:
        return [UnknownPython()]
    from thunder_python_frontend.frontend import PythonFrontend  # `bytecode` may not even load on another version

    return [PythonFrontend()]


@hookimpl
def thunder_options() -> list[Option]:
    """Declare the options that the frontend reads."""
    return OPTIONS
