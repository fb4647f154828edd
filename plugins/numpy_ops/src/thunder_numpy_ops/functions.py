"""The whole language. Importing this module imports NumPy."""

from thunder_numpy_ops import reductions, shapes, ufuncs  # noqa: F401
from thunder_numpy_ops.definition import FUNCTIONS

__all__ = ["FUNCTIONS"]
