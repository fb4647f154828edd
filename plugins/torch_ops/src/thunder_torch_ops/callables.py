"""Tells PyTorch's operators from its other functions."""

from __future__ import annotations

import functools
from typing import Any

import torch

from thunder_torch_ops import private
from thunder_torch_ops.definition import language, resolve

__all__ = ["is_torch_operator"]

# These only call other operators, some of which the caller passes in.
_TRACED = (
    "torch.nn.functional.multi_head_attention_forward",
    "torch.nn.functional.triplet_margin_with_distance_loss",
    "torch.nn.functional.linear_cross_entropy",
    "torch.nn.functional.local_response_norm",
    "torch.nn.functional.multilabel_soft_margin_loss",
    "torch.nn.functional.gaussian_nll_loss",
    "torch.Tensor.__hash__",
    "torch.Tensor.__dir__",
)
_HOMES = ("torch.functional", "torch.nn.functional", "torch._tensor", "torch.masked._ops")


@functools.cache
def _written_in_python() -> frozenset[Any]:
    members = (
        value
        for namespace in (torch.functional, torch.nn.functional, torch.Tensor, torch.masked)
        for name, value in vars(namespace).items()
        if not name.startswith("_") or name.endswith("__")
    )
    functions = {f for f in members if getattr(f, "__module__", None) in _HOMES and not isinstance(f, type)}
    return frozenset(filter(callable, functions)) - set(map(resolve, _TRACED))


def is_torch_operator(function: Any) -> bool:
    """Whether this is a function or a method of PyTorch's that a trace records as one line."""
    if private.is_operator(function):
        return True
    try:
        if function in language.functions or function in _written_in_python():
            return True
    except TypeError:  # unhashable
        return False
    return getattr(function, "__objclass__", None) is private.TensorBase or private.is_native_operator(function)
