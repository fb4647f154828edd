"""PyTorch's functions as symbols. Any other name of `torch` gives an opaque symbol."""

from typing import Any

import torch as _torch
import torch.utils.checkpoint as _checkpointing

from thunder.core.dtypes import to_torch_dtype
from thunder_torch_ops.opaque import for_proxies as _opaque
from thunder_torch_ops.ops import OPERATORS as _OPERATORS

__all__ = ["checkpoint", "to_torch_dtype", *_OPERATORS]

globals().update(_OPERATORS)


def checkpoint(function: Any, *args: Any, use_reentrant: bool = False, **kwargs: Any) -> Any:
    """Call `function`, and have backward compute its intermediates again rather than save them."""
    return _checkpointing.checkpoint(function, *args, use_reentrant=use_reentrant, **kwargs)


def __getattr__(name: str) -> Any:
    namespaces = (_torch, _torch.nn.functional, _torch.special, _torch.linalg)
    function = None if name.startswith("_") else next((getattr(n, name) for n in namespaces if hasattr(n, name)), None)
    if not callable(function) or isinstance(function, type):
        raise AttributeError(f"module 'thunder.torch' has no attribute {name!r}")
    return globals().setdefault(name, _opaque(function))
