"""Primitives that make tensors out of numbers. All their results are contiguous."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from thunder_core import Tag, TensorProxy
from thunder_core.ir.sizes import Int
from thunder_prims.prims.definition import primitive


@primitive(Tag.CREATION)
def full(shape: Sequence[Int], value: Any, *, device: torch.device, dtype: torch.dtype) -> TensorProxy:
    return TensorProxy(shape=shape, device=device, dtype=dtype)


@primitive(Tag.CREATION)
def iota(length: Int, *, start: Int, step: Int, device: torch.device, dtype: torch.dtype) -> TensorProxy:
    """The vector of `start + step * i`, in an integer dtype."""
    return TensorProxy(shape=(length,), device=device, dtype=dtype)


@primitive(Tag.CREATION, Tag.RANDOM)
def uniform(shape: Sequence[Int], low: Any, high: Any, *, device: torch.device, dtype: torch.dtype) -> TensorProxy:
    return TensorProxy(shape=shape, device=device, dtype=dtype)


@primitive(Tag.CREATION, Tag.RANDOM)
def randn(shape: Sequence[Int], *, device: torch.device, dtype: torch.dtype) -> TensorProxy:
    return TensorProxy(shape=shape, device=device, dtype=dtype)


@primitive(Tag.RANDOM)
def philox_seed(device: torch.device) -> TensorProxy:
    """An int64 drawn from the device's default generator. It is a tensor, so that a CUDA graph draws it anew."""
    return TensorProxy(shape=(), device=device, dtype=torch.int64)


@primitive(Tag.CREATION)
def uniform_philox(shape: Sequence[Int], seed: TensorProxy) -> TensorProxy:
    """Uniform float32s in [0, 1) that are a pure function of `seed`, and the same to the bit in every executor.

    Element `i`, in row-major order, is `(word >> 8) * 2**-24`, where `word` is the first output of Philox4x32-10
    for the counter `(low(i), high(i), 0, 0)` and the key `(low(seed), high(seed))`.
    """
    return TensorProxy(shape=shape, device=seed.device, dtype=torch.float32)
