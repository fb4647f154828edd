"""The settings of the function that is being compiled."""

from thunder_core import get_compile_data, get_compile_option

__all__ = ["get_compile_data", "get_compile_option"]
