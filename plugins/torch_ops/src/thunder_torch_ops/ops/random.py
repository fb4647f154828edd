"""Random operators. Those that are built on `prims.uniform` fuse; the numbers then differ from eager's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from thunder_core import Symbol, Tag, TensorProxy
from thunder_core.ir.sizes import Int
from thunder_prims import clang, prims
from thunder_prims.dtypes import accumulation_dtype
from thunder_torch_ops.definition import adapter, composite, opaque_if, shape_argument, torch_symbol, widened, write
from thunder_torch_ops.ops.creation import placement, strides_for


def _factories(name: str, draw: Callable[..., TensorProxy]) -> tuple[Symbol, Symbol]:
    def plain(*sizes: Any, size: Any = None, **options: Any) -> TensorProxy:
        return draw(shape_argument(sizes, size), **placement(None, 0.0, **options))

    def like(input: TensorProxy, *, memory_format: Any = None, **options: Any) -> TensorProxy:
        return clang.with_strides(
            draw(input.shape, **placement(input, None, **options)), strides_for(input, memory_format)
        )

    plain.__name__ = name
    like.__name__ = f"{name}_like"
    return torch_symbol(f"torch.{name}")(plain), torch_symbol(f"torch.{name}_like")(like)


rand, rand_like = _factories("rand", lambda shape, **where: prims.uniform(shape, 0.0, 1.0, **where))
randn, randn_like = _factories("randn", prims.randn)


@composite()
def uniform(shape: Any, minval: Any = 0.0, maxval: Any = 1.0, **options: Any) -> TensorProxy:
    """Random numbers between `minval` and `maxval`."""
    return prims.uniform(tuple(shape), minval, maxval, **placement(None, 0.0, **options))


@torch_symbol("Tensor.uniform_")
def uniform_(input: TensorProxy, low: Any = 0.0, high: Any = 1.0, /, **options: Any) -> TensorProxy:
    return write(prims.uniform(input.shape, low, high, **placement(input, None, **options)), input)


@torch_symbol("torch.randint", tags=[Tag.RANDOM])
def randint(*args: Any, low: Int = 0, high: Int | None = None, size: Any = None, **options: Any) -> TensorProxy:
    return TensorProxy(shape=args[-1] if size is None else size, **placement(None, 0, **options))


@torch_symbol(tags=[Tag.RANDOM, Tag.MAY_RAISE, Tag.NOT_DIFFERENTIABLE])
def multinomial(input: TensorProxy, num_samples: Int, replacement: bool = False, **options: Any) -> TensorProxy:
    return TensorProxy(shape=(*input.shape[:-1], num_samples), **placement(input, None, torch.int64, **options))


@torch_symbol("torch.bernoulli", tags=[Tag.RANDOM, Tag.MAY_RAISE])
def bernoulli(input: TensorProxy, p: float | None = None, **options: Any) -> TensorProxy:
    return TensorProxy(shape=input.shape, **placement(input, None, **options))


def _keep_mask(shape: Any, keep: float, device: torch.device) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bool, device=device).bernoulli_(keep)


@composite(_keep_mask)
def keep_mask(shape: Any, keep: float, device: torch.device) -> TensorProxy:
    """A random mask that is true with probability `keep`."""
    return prims.uniform(shape, 0.0, 1.0, device=device, dtype=torch.float32) < keep


@composite(torch.ops.aten.native_dropout_backward.default)
def apply_mask(input: TensorProxy, mask: TensorProxy, scale: float) -> TensorProxy:
    """Apply a dropout mask. It multiplies, as eager does, so that a dropped infinity becomes NaN."""
    return clang.convert(widened(input) * clang.convert(mask, accumulation_dtype(input.dtype)) * scale, input.dtype)


@torch_symbol("F.dropout")
def dropout(input: TensorProxy, p: float = 0.5, training: bool = True) -> TensorProxy:
    opaque_if(not input.dtype.is_floating_point, "not floating point")
    if not training or p == 0 or clang.is_empty(input):
        return input
    if p == 1:
        return input * 0
    return apply_mask(input, keep_mask(input.shape, 1 - p, input.device), 1 / (1 - p))


@adapter("F.dropout", "torch.dropout")
def _dropout(
    input: TensorProxy, p: float = 0.5, training: bool = True, inplace: bool = False, **aliases: bool
) -> TensorProxy:
    result: TensorProxy = dropout(input, p, aliases.get("train", training))
    return write(result, input) if inplace and result is not input else result
