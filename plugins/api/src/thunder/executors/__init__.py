"""Our own executors, a module each. Each loads on first use."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # what `__getattr__` loads, for editors
    # ruff: noqa: F401
    from thunder.executors import cudnnex, nvfuserex, pythonex, sdpaex, torchex


def __getattr__(name: str) -> Any:
    if importlib.util.find_spec(f"{__name__}.{name}") is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
