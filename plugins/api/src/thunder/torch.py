"""PyTorch's functions as symbols. Any other operator of `torch` is an opaque symbol, and any other name is itself."""

import functools as _functools
from typing import TYPE_CHECKING, Any

import torch as _torch
import torch.utils.checkpoint as _checkpointing

from thunder.core.dtypes import to_torch_dtype
from thunder_torch_ops.callables import is_torch_operator as _is_operator
from thunder_torch_ops.opaque import for_proxies as _opaque
from thunder_torch_ops.ops import OPERATORS as _OPERATORS

if TYPE_CHECKING:  # for editors
    from thunder._torch_symbols import *  # noqa: F403

__all__ = ["checkpoint", "to_torch_dtype", *_OPERATORS]

globals().update(_OPERATORS)


def _for_tensors_too(name: str, on_tensors: Any) -> Any:
    """Let a name that chooses among several symbols, and so takes only proxies, take real tensors too."""
    on_proxies = _OPERATORS[name]

    @_functools.wraps(on_proxies)
    def function(input: Any, *args: Any, **kwargs: Any) -> Any:
        return (on_tensors if isinstance(input, _torch.Tensor) else on_proxies)(input, *args, **kwargs)

    return function


max = _for_tensors_too("max", _torch.max)
min = _for_tensors_too("min", _torch.min)
view = _for_tensors_too("view", _torch.Tensor.view)
type_as = _for_tensors_too("type_as", _torch.Tensor.type_as)


def checkpoint(function: Any, *args: Any, use_reentrant: bool = False, **kwargs: Any) -> Any:
    """Call `function`, and have backward compute its intermediates again rather than save them."""
    return _checkpointing.checkpoint(function, *args, use_reentrant=use_reentrant, **kwargs)


def __getattr__(name: str) -> Any:
    namespaces = (_torch, _torch.nn.functional, _torch.special, _torch.linalg)
    namespace = None if name.startswith("_") else next((each for each in namespaces if hasattr(each, name)), None)
    if namespace is None:
        raise AttributeError(f"module 'thunder.torch' has no attribute {name!r}")
    value = getattr(namespace, name)
    return globals().setdefault(name, _opaque(value) if callable(value) and _is_operator(value) else value)
