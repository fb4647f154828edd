"""The `nvfuser` executor."""

from thunder_nvfuser.executor import nvfuser_executor as nvfuserex
from thunder_nvfuser.library import nvfuser_version

__all__ = ["nvfuser_version", "nvfuserex"]
