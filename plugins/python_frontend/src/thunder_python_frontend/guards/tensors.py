"""The guards on tensors. One native call checks the metadata of all the tensors that a computation takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import torch

from thunder_core.ir.proxies import dtype_name
from thunder_python_frontend import private
from thunder_python_frontend.codegen.operands import ExternalObject, Operand, Pinned, Show
from thunder_python_frontend.codegen.sources import Call

Dims = tuple[int | None, ...]
"""Sizes or strides. `None` stands for a symbolic one, and matches any."""


def describe_dims(dims: Dims) -> str:
    """Print sizes or strides, with `?` for a symbolic one."""
    return f"[{', '.join('?' if dim is None else str(dim) for dim in dims)}]"


@attrs.frozen
class TensorSpec:
    """What a tensor must be like. `dispatch_keys` covers its layout and the thread's modes, such as autocast."""

    path: str
    kind: type
    device: torch.device
    dtype: torch.dtype
    shape: Dims
    strides: Dims
    requires_grad: bool
    dispatch_keys: int

    def matches(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor is as specified."""
        if type(tensor) is not self.kind or private.dispatch_keys([tensor]) != [self.dispatch_keys]:
            return False
        if (tensor.device, tensor.dtype, tensor.requires_grad) != (self.device, self.dtype, self.requires_grad):
            return False
        pairs = zip((*self.shape, *self.strides), (*tensor.shape, *tensor.stride()))
        return tensor.ndim == len(self.shape) and all(wanted in (None, actual) for wanted, actual in pairs)

    def __str__(self) -> str:
        shape = f"{dtype_name(self.dtype)}{describe_dims(self.shape)}"
        text = f"{self.path}: {self.device} {shape}, strides {describe_dims(self.strides)}"
        return f"{text}, requires grad" if self.requires_grad else text


def _native_matcher(examples: Sequence[torch.Tensor], specs: Sequence[TensorSpec]) -> Callable[..., bool]:
    return private.tensor_matcher(examples, [spec.shape for spec in specs], [spec.strides for spec in specs])


class LazyMatcher:
    """Checks tensors for an unpickled guard. The native check needs examples, so the first that match provide them."""

    def __init__(self, specs: tuple[TensorSpec, ...]) -> None:
        self._specs = specs
        self._native: Callable[..., bool] | None = None

    def __call__(self, *tensors: torch.Tensor) -> bool:
        if self._native is None:
            if not all(map(TensorSpec.matches, self._specs, tensors)):
                return False
            self._native = _native_matcher(tensors, self._specs)
        return self._native(*tensors)


class TensorsMatch(NamedTuple):
    """The tensors are distinct objects, and each is as its spec says. `matcher` is the function that checks that."""

    sources: Operand  # a tuple of them, or a variable that holds one
    specs: tuple[TensorSpec, ...]
    matcher: Pinned

    @staticmethod
    def like(examples: Sequence[ExternalObject], shapes: Sequence[Dims], strides: Sequence[Dims]) -> TensorsMatch:
        """Make the guard for tensors like these, under the thread's present modes."""
        tensors = [example.value for example in examples]
        specs = tuple(
            TensorSpec(
                example.path, type(tensor), tensor.device, tensor.dtype, shape, steps, tensor.requires_grad, keys
            )
            for example, tensor, shape, steps, keys in zip(
                examples, tensors, shapes, strides, private.dispatch_keys(tensors)
            )
        )
        matcher = Pinned(_native_matcher(tensors, specs), "tensors_match", (LazyMatcher, specs))
        return TensorsMatch(tuple(example.source for example in examples), specs, matcher)

    def failure(self, show: Show) -> str:
        return f"not {show(Call(self.matcher, self.sources))}"

    def notes(self) -> list[str]:
        """Describe each tensor, for the comments above the line."""
        return list(map(str, self.specs))


class IsNotStrided(NamedTuple):
    """The tensor is sparse, nested or quantized. It guards a fallback."""

    source: Operand

    @property
    def repeats_source(self) -> bool:
        return True

    def failure(self, show: Show) -> str:
        tensor = show(self.source)
        return f"{tensor}.layout is {show(torch.strided)} and not ({tensor}.is_nested or {tensor}.is_quantized)"


def has_grad_dtype(*tensors: Any) -> bool:
    """Whether any of the tensors is a leaf whose gradient has another dtype than its own."""
    for tensor in tensors:  # noqa: SIM110, since every call runs this and a generator is slower
        if tensor.is_leaf and tensor.grad_dtype is not tensor.dtype:
            return True
    return False
