"""The choices of `jit`'s options. Each is accepted wherever its string is."""

from thunder_core.options import CACHE_OPTIONS
from thunder_python_frontend.options import INTERPRETATION_OPTIONS, SHARP_EDGES_OPTIONS

__all__ = ["CACHE_OPTIONS", "INTERPRETATION_OPTIONS", "SHARP_EDGES_OPTIONS"]
