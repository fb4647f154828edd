"""Autocast, applied as each operator is traced, because the user's code reads the dtypes that result.

The tables need not be complete. An operator whose traced dtype is not eager's becomes opaque, and runs under
PyTorch's own autocast.
"""

from __future__ import annotations

from typing import Any

import torch

from thunder_core import TensorProxy
from thunder_core.pipeline.compilation import AUTOCAST_DEVICE_TYPES
from thunder_core.pytree import tree_leaves, tree_map
from thunder_torch_ops.definition import language

__all__ = ["autocast_state", "cast_arguments"]

AutocastState = tuple[tuple[str, torch.dtype], ...]

_LOW = {
    "matmul", "linear", "mm", "bmm", "addmm", "baddbmm", "convolution", "conv1d", "conv2d", "conv3d", "prelu",
    "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "scaled_dot_product_attention",
}  # fmt: skip
_FULL_EVERYWHERE = {
    "cross_entropy", "nll_loss", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div",
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "prod",
}  # fmt: skip
_FULL = {
    "cpu": _FULL_EVERYWHERE,
    "cuda": _FULL_EVERYWHERE | {
        "acos", "asin", "cosh", "erfinv", "exp", "expm1", "log", "log10", "log1p", "log2", "reciprocal", "rsqrt",
        "sinh", "tan", "pow", "softplus", "layer_norm", "group_norm", "softmax", "log_softmax", "sum", "cumsum",
        "logsumexp", "vector_norm", "norm",
    },
}  # fmt: skip


def autocast_state() -> AutocastState:
    """The device types for which autocast is on, each with its dtype."""
    kinds = AUTOCAST_DEVICE_TYPES
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds if torch.is_autocast_enabled(kind))


def cast_arguments(symbol: Any, arguments: Any, state: AutocastState) -> Any:
    """Cast an operator's arguments as autocast does."""
    name = getattr(symbol, "name", None)
    for device_type, low in state:
        if name in _LOW:
            arguments = _cast(arguments, device_type, low)
        elif name in _FULL.get(device_type, ()):
            arguments = _cast(arguments, device_type, torch.float32)
    return arguments


def _cast(arguments: Any, device_type: str, dtype: torch.dtype) -> Any:
    def eligible(value: Any) -> bool:
        if not isinstance(value, TensorProxy) or value.device.type != device_type:
            return False
        return value.dtype.is_floating_point and value.dtype is not torch.float64

    casts = {leaf.name: language.methods["to"](leaf, dtype) for leaf in tree_leaves(arguments) if eligible(leaf)}
    return tree_map(lambda leaf: casts[leaf.name] if eligible(leaf) else leaf, arguments)
