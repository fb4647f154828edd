"""Convolutions, pools and resampling. PyTorch's kernels run them, so these only describe the results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from thunder_core import Symbol, Tag, TensorProxy
from thunder_core.ir import layout
from thunder_core.ir.sizes import Int
from thunder_prims import clang
from thunder_prims.clang.shapes import for_each_axis
from thunder_prims.prims.copies import suggested_order
from thunder_torch_ops.definition import composite, opaque_if, torch_symbol


def _image(like: TensorProxy, shape: Sequence[Int], dtype: torch.dtype | None = None) -> TensorProxy:
    opaque_if(any(size < 1 for size in shape[1:]), "an empty result")
    return TensorProxy(like=like, shape=shape, dtype=dtype, strides=layout.dense_strides(shape, suggested_order(like)))


def _windows(size: Int, kernel: Int, stride: int, padding: int, dilation: int, ceil_mode: bool = False) -> Int:
    count = (size + 2 * padding - dilation * (kernel - 1) - 1 + (stride - 1) * ceil_mode) // stride + 1
    return count - 1 if ceil_mode and (count - 1) * stride >= size + padding else count


@torch_symbol("torch.convolution", tags=[Tag.MATMUL])
def convolution(
    input: TensorProxy, weight: TensorProxy, bias: TensorProxy | None, stride: Any, padding: Any, dilation: Any,
    transposed: bool, output_padding: Any, groups: int,
) -> TensorProxy:  # fmt: skip
    opaque_if(input.dtype.is_complex or input.ndim != weight.ndim, "complex numbers, or no batch")
    options = (for_each_axis(option, input.ndim - 2) for option in (stride, padding, dilation, output_padding))
    axes = list(zip(input.shape[2:], weight.shape[2:], *options))
    if transposed:
        sizes = [(n - 1) * s - 2 * p + d * (k - 1) + extra + 1 for n, k, s, p, d, extra in axes]
    else:
        sizes = [_windows(*axis[:5]) for axis in axes]
    return _image(input, (input.shape[0], weight.shape[1] * groups if transposed else weight.shape[0], *sizes))


@composite(torch.ops.aten.convolution_backward.default, tags={Tag.MATMUL})
def convolution_backward(
    grad: TensorProxy, input: TensorProxy, weight: TensorProxy, bias_sizes: Any, *options: Any
) -> tuple[TensorProxy | None, ...]:
    """Describe the `wanted` gradients of a convolution's input, weight and bias."""
    wanted = options[-1]
    return (
        TensorProxy(like=input) if wanted[0] else None,
        TensorProxy(like=weight) if wanted[1] else None,
        TensorProxy(like=weight, shape=bias_sizes) if wanted[2] else None,
    )


def _convolve(input: TensorProxy, weight: TensorProxy, bias: Any, *options: Any) -> TensorProxy:
    stride, padding, dilation, transposed, output_padding, groups = options
    rank = weight.ndim - 2
    if isinstance(padding, str):
        spans = [
            d * (k - 1) if padding == "same" else 0 for k, d in zip(weight.shape[2:], for_each_axis(dilation, rank))
        ]
        opaque_if(any(span % 2 for span in spans), "padding that differs between the sides")
        padding = [span // 2 for span in spans]
    stride, padding, dilation, output_padding = (
        for_each_axis(o, rank) for o in (stride, padding, dilation, output_padding)
    )
    batch = input if input.ndim == weight.ndim else clang.unsqueeze(input, 0)
    result = convolution(batch, weight, bias, stride, padding, dilation, transposed, output_padding, groups)
    return result if batch is input else clang.squeeze(result, 0)


def _convolutions(rank: int) -> tuple[Symbol, Symbol]:
    def forward(
        input: TensorProxy, weight: TensorProxy, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1,
        groups: int = 1,
    ) -> TensorProxy:  # fmt: skip
        return _convolve(input, weight, bias, stride, padding, dilation, False, 0, groups)

    def transposed(
        input: TensorProxy, weight: TensorProxy, bias: Any = None, stride: Any = 1, padding: Any = 0,
        output_padding: Any = 0, groups: int = 1, dilation: Any = 1,
    ) -> TensorProxy:  # fmt: skip
        return _convolve(input, weight, bias, stride, padding, dilation, True, output_padding, groups)

    forward.__name__ = f"conv{rank}d"
    transposed.__name__ = f"conv_transpose{rank}d"
    return torch_symbol(f"F.{forward.__name__}")(forward), torch_symbol(f"F.{transposed.__name__}")(transposed)


conv1d, conv_transpose1d = _convolutions(1)
conv2d, conv_transpose2d = _convolutions(2)
conv3d, conv_transpose3d = _convolutions(3)


def _pooled(input: TensorProxy, rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> Any:
    options = (for_each_axis(option, rank) for option in (kernel, stride or kernel, padding, dilation))
    return (
        *input.shape[:-rank],
        *(_windows(n, k, s, p, d, ceil) for n, k, s, p, d in zip(input.shape[-rank:], *options)),
    )


def _pools(rank: int) -> tuple[Symbol, ...]:
    def maximum(
        input: TensorProxy, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1,
        ceil_mode: bool = False, return_indices: bool = False,
    ) -> Any:  # fmt: skip
        shape = _pooled(input, rank, kernel_size, stride, padding, dilation, ceil_mode)
        return (_image(input, shape), _image(input, shape, torch.int64)) if return_indices else _image(input, shape)

    def average(
        input: TensorProxy, kernel_size: Any, stride: Any = None, padding: Any = 0, ceil_mode: bool = False,
        count_include_pad: bool = True, divisor_override: int | None = None,
    ) -> TensorProxy:  # fmt: skip
        return _image(input, _pooled(input, rank, kernel_size, stride, padding, 1, ceil_mode))

    def adaptive(input: TensorProxy, output_size: Any) -> TensorProxy:
        sizes = [
            n if wanted is None else wanted for n, wanted in zip(input.shape[-rank:], for_each_axis(output_size, rank))
        ]
        if all(size == 1 for size in sizes):
            return clang.mean(input, tuple(range(-rank, 0)), True)
        return adaptive_average(input, sizes)

    names: dict[Any, str] = {maximum: "max_pool", average: "avg_pool", adaptive: "adaptive_avg_pool"}
    for meta, name in names.items():
        meta.__name__ = f"{name}{rank}d"
    return tuple(torch_symbol(f"F.{meta.__name__}")(meta) for meta in names)


@composite(lambda input, sizes: getattr(torch.nn.functional, f"adaptive_avg_pool{len(sizes)}d")(input, sizes))
def adaptive_average(input: TensorProxy, sizes: Sequence[Int]) -> TensorProxy:
    """Describe the result of adaptive average pooling to these sizes."""
    return _image(input, (*input.shape[: -len(sizes)], *sizes))


max_pool1d, avg_pool1d, adaptive_avg_pool1d = _pools(1)
max_pool2d, avg_pool2d, adaptive_avg_pool2d = _pools(2)
max_pool3d, avg_pool3d, adaptive_avg_pool3d = _pools(3)


@torch_symbol("F.interpolate")
def interpolate(
    input: TensorProxy, size: Any = None, scale_factor: Any = None, *args: Any, **kwargs: Any
) -> TensorProxy:
    rank = input.ndim - 2
    if size is None:
        pairs = zip(input.shape[2:], for_each_axis(scale_factor, rank))
        size = [n * int(scale) if scale == int(scale) else math.floor(int(n) * float(scale)) for n, scale in pairs]
    opaque_if(any(isinstance(n, TensorProxy) for n in for_each_axis(size, rank)), "sizes in tensors")
    return _image(input, (*input.shape[:2], *for_each_axis(size, rank)))
