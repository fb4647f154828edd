"""The `_foreach_` operators of `torch.optim`, as one line for each tensor, so that a whole step fuses."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from thunder_core import TensorProxy
from thunder_torch_ops.definition import adapt, language, opaque_if, resolve

_NAMES = """
    add sub mul div neg abs sign sqrt rsqrt reciprocal exp log pow lerp addcmul addcdiv maximum minimum clamp_min
    clamp_max copy zero
"""


@functools.cache
def _returns_its_list() -> bool:
    """What the in-place forms return has changed between versions of PyTorch."""
    return resolve("torch._foreach_zero_")([torch.empty(0, device="cpu")]) is not None


def _for_each(method: str) -> Callable[..., Any]:
    def record(*args: Any, **kwargs: Any) -> Any:
        count = len(next(arg for arg in args if isinstance(arg, (tuple, list))))
        results = []
        for index in range(count):
            operands = [arg[index] if isinstance(arg, (tuple, list)) else arg for arg in args]
            options = dict(kwargs)
            if method.startswith("addc") and len(operands) == 4:
                options["value"] = operands.pop()
                opaque_if(isinstance(options["value"], TensorProxy), "scalars in a tensor")
            results.append(language.methods[method](*operands, **options))
        return results if not method.endswith("_") or _returns_its_list() else None

    return record


for _name in _NAMES.split():
    for _method in (_name, f"{_name}_"):
        if _method in language.methods:
            adapt(_for_each(_method), f"torch._foreach_{_method}")
