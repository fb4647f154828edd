"""Which callables are operators. A frontend traces into any other Python function."""

from __future__ import annotations

import functools
from typing import Any

import torch

from thunder_core import Symbol, Tag
from thunder_core.plugins import registry
from thunder_torch_ops import private
from thunder_torch_ops.definition import language, resolve
from thunder_torch_ops.recording.queries import QUERIES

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


@functools.cache
def _of_languages() -> frozenset[int]:
    languages = registry().all("thunder_languages")
    return frozenset(id(f) for each in languages for f in (*each.methods.values(), *each.functions.values()))


def takes_proxies(function: Any) -> bool:
    """Whether this is a symbol, or a function of one of Thunder's languages, such as `clang.add`."""
    return isinstance(function, Symbol) or id(function) in _of_languages()


def function_behind(function: Any) -> Any:
    """PyTorch's own function, for what stands for it in `thunder.torch`. Any other is itself."""
    if not isinstance(function, Symbol) or function.executor is not None:
        return function
    if Tag.OPAQUE in function.tags:
        return function.python_impl if is_operator(function.python_impl) else function
    original = resolve(function.id) if function.id in language.symbols else None
    return original if original in language.functions else function


def is_operator(function: Any) -> bool:
    if takes_proxies(function) or private.is_operator(function):
        return True
    try:
        if function in language.functions or function in QUERIES or function in _written_in_python():
            return True
    except TypeError:  # unhashable
        return False
    return getattr(function, "__objclass__", None) is private.TensorBase or private.is_native_operator(function)
