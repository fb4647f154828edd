"""The parts of the compiler, by topic. Each module loads on first use."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # what `__getattr__` loads, for editors
    # ruff: noqa: F401
    from thunder.core import (
        compile_data,
        devices,
        dtypes,
        options,
        prims,
        proxies,
        pytree,
        symbol,
        trace,
        transform_common,
        transforms,
        vjp_utils,
    )


def __getattr__(name: str) -> Any:
    if importlib.util.find_spec(f"{__name__}.{name}") is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
