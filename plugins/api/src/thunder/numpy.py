"""NumPy's functions as symbols, with NumPy's type promotion. They take tensors."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # for editors
    from thunder._numpy_symbols import *  # noqa: F403

try:
    from thunder_numpy_ops.functions import FUNCTIONS as _FUNCTIONS
except ModuleNotFoundError as error:
    raise ImportError("thunder.numpy needs the package thunder-numpy-ops") from error

__all__ = sorted(_FUNCTIONS)

globals().update(_FUNCTIONS)
