"""Gives a decomposition's result the strides and aliasing of eager's, or finds that it cannot have them."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch

from thunder_core import BoundSymbol, Size, Tag, TensorProxy, Trace
from thunder_core.ir import layout
from thunder_core.ir.sizes import Int, example
from thunder_core.pytree import tree_leaves, tree_map
from thunder_prims import clang, prims
from thunder_torch_ops.definition import opaque_if
from thunder_torch_ops.private import is_batched, storage_identity


def specialize(sizes: Iterable[Int]) -> None:
    """Assume that every call has the sizes that this one has."""
    for size in sizes:
        operator.index(size)


def strides_like(real: torch.Tensor, shape: tuple[Int, ...]) -> tuple[Int, ...]:
    """The strides of `real`, in terms of a shape that may be symbolic."""
    if not any(isinstance(size, Size) for size in shape):
        return real.stride()
    if not layout.is_dense(real.shape, real.stride()):
        specialize(shape)  # gaps follow no rule that we know, so they hold only for these sizes
        return real.stride()
    order = sorted(range(real.ndim), key=lambda axis: (real.stride(axis), -axis))
    return layout.dense_strides(shape, order)


def match_eager_layout(
    trace: Trace, lines: list[BoundSymbol], traced: Any, real: Any, inputs: list[tuple[Any, TensorProxy]]
) -> Any:
    """Give `traced` the strides and aliasing of `real`, by adding to the last line's decomposition.

    `inputs` pairs each real argument with its proxy. Raises `Undecomposed` if the two results cannot be reconciled.
    """
    proxies = tree_leaves(traced)
    reals = tree_leaves(real)
    opaque_if(len(proxies) != len(reals), "another number of results")
    with trace.recording() as repairs:
        matched = [_match_one(proxy, tensor, inputs, lines) for proxy, tensor in zip(proxies, reals)]
    if not repairs:
        return traced
    remaining = iter(matched)
    result = tree_map(lambda _: next(remaining), traced)
    if lines and lines[-1].output is traced and lines[-1].subsymbols:
        lines[-1] = lines[-1].replace(output=result, subsymbols=(*lines[-1].subsymbols, *repairs))
    else:
        lines += repairs
    return result


def _match_one(proxy: Any, real: Any, inputs: list[tuple[Any, TensorProxy]], lines: list[BoundSymbol]) -> Any:
    if not isinstance(proxy, TensorProxy) or not isinstance(real, torch.Tensor):
        opaque_if(proxy is not None or real is not None, "a result that is not a tensor")
        return None
    shape = tuple(map(example, proxy.shape))
    strides = tuple(map(example, proxy.strides))
    opaque_if(
        (shape, proxy.dtype, proxy.device) != (real.shape, real.dtype, real.device), "another shape, dtype or device"
    )
    if any(real is tensor for tensor, _ in inputs):
        opaque_if(not any(real is tensor and proxy is arg for tensor, arg in inputs), "a copy, where eager makes none")
        return proxy
    memory = storage_identity(real)
    bases = [arg.storage for tensor, arg in inputs if storage_identity(tensor) == memory]
    is_sample = is_batched(real)  # its strides are those of the batch, which the trace does not have yet
    same_layout = is_sample or layout.same_layout(shape, strides, real.stride())
    if bases:
        opaque_if(proxy.storage not in bases or not same_layout or real.is_conj(), "another view than eager's")
        if any(proxy is arg for _, arg in inputs):
            # A new object, as in eager. `reshape` may change the stride of an axis of size 1, which PyTorch would then
            # take for a partial overlap with the original.
            axes = tuple(range(proxy.ndim))
            proxy = prims.transpose(proxy, axes) if 1 in shape else prims.reshape(proxy, proxy.shape)
    elif any(proxy.storage is arg.storage for _, arg in inputs):
        return clang.clone(proxy) if is_sample else prims.restride(proxy, strides_like(real, proxy.shape))
    elif not same_layout:
        opaque_if(not layout.is_dense(real.shape, real.stride()) and 0 in real.stride(), "an expanded result")
        if not _is_only_described(proxy, lines):
            return prims.restride(proxy, strides_like(real, proxy.shape))
        proxy.strides = strides_like(real, proxy.shape)
    if not is_sample and not any(isinstance(size, Size) for size in (*proxy.shape, *proxy.strides)):
        proxy.strides = real.stride()  # they may still differ on axes of size 1
    return proxy


def _is_only_described(proxy: TensorProxy, lines: list[BoundSymbol]) -> bool:
    """Whether PyTorch itself makes this result, so that its strides were a guess."""
    leaf = list(lines[-1].leaves())[-1]
    return not leaf.sym.is_prim and Tag.VIEW not in leaf.tags and any(out is proxy for out in leaf.flat_proxy_outs)
