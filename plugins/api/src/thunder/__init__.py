"""Thunder, a source-to-source compiler for PyTorch."""

from thunder.inspection import *  # noqa: F403
from thunder_core import FallbackError  # noqa: F401
from thunder_core.jit import jit  # noqa: F401
