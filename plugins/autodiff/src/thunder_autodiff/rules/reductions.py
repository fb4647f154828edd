"""Gradients of reductions, scans and matmuls."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from thunder_autodiff.rulebook import UseDecomposition
from thunder_autodiff.rules.definition import derivative, grad_rule, needs_grad
from thunder_core import TensorProxy, get_grad, put_grad
from thunder_core.ir.sizes import example
from thunder_prims import clang, prims
from thunder_torch_ops import ops
from thunder_torch_ops.definition import widened
from thunder_torch_ops.ops.reductions import variance_options


def _spread(reduced: TensorProxy, a: TensorProxy, dims: Sequence[int]) -> TensorProxy:
    return prims.broadcast_in_dim(reduced, a.shape, [axis for axis in range(a.ndim) if axis not in dims])


@derivative(prims.sum)
def total(grad: TensorProxy, out: TensorProxy, a: TensorProxy, dims: Sequence[int]) -> None:
    put_grad(a, _spread(grad, a, dims))


@derivative(prims.amax, prims.amin)
def extreme(grad: TensorProxy, out: TensorProxy, a: TensorProxy, dims: Sequence[int]) -> None:
    """Share the gradient among the elements that equal the extreme."""
    is_extreme = clang.convert(a == _spread(out, a, dims), a.dtype)
    put_grad(a, _spread(grad / prims.sum(is_extreme, dims), a, dims) * is_extreme)


@derivative(ops.max_of_all, ops.min_of_all)
def extreme_of_all(grad: TensorProxy, out: TensorProxy, input: TensorProxy) -> None:
    """Share the gradient among the extremes and the NaNs. The other elements get 0, whatever `grad` is."""
    is_extreme = (input == out) | (input != input)
    put_grad(input, clang.where(is_extreme, grad / clang.sum(is_extreme), 0))


@derivative(ops.max_along, ops.min_along)
def extreme_along(grads: Any, out: Any, input: TensorProxy, dim: int, keepdim: bool = False) -> None:
    """Give the gradient to the one element that the index names."""
    grad, index = (t if keepdim or not input.ndim else clang.unsqueeze(t, dim) for t in (grads[0], out[1]))
    put_grad(input, clang.where(clang.positions(input, dim) == index, grad, 0) if input.ndim else grad)


@derivative(prims.prod)
def prod(grad: TensorProxy, out: TensorProxy, a: TensorProxy, dims: Sequence[int]) -> None:
    """Give each element the product of the others.

    `out / a` fails at a zero. So the zeros are multiplied apart, which also keeps the second derivative right.
    """
    is_zero = a == 0
    nonzero = clang.where(is_zero, 1, a)
    zero = clang.where(is_zero, a, 0)
    count = clang.convert(is_zero, a.dtype)
    other_zeros = _spread(prims.sum(count, dims), a, dims) - count
    the_other_zero = _spread(prims.sum(zero, dims), a, dims) - zero
    of_zeros = clang.where(other_zeros == 0, 1, clang.where(other_zeros == 1, the_other_zero, 0))
    of_nonzeros = clang.where(prims.sum(count, dims) == 0, out, prims.prod(nonzero, dims))
    put_grad(a, _spread(grad * of_nonzeros, a, dims) / nonzero * of_zeros)


def _with_reduced_axes(reduced: TensorProxy, input: TensorProxy, dims: Sequence[int]) -> TensorProxy:
    return widened(reduced if reduced.ndim == input.ndim else clang.unsqueeze(reduced, dims))


@derivative(ops.std)
def deviation(grad: TensorProxy, out: TensorProxy, input: TensorProxy, *args: Any, **kwargs: Any) -> None:
    """Differentiate `std` from its input and its result alone, as eager does."""
    dim, _, correction = variance_options(*args, **kwargs)
    dims = clang.reduced_dims(input, dim)
    count = math.prod(input.shape[axis] for axis in dims)
    grad, out = (_with_reduced_axes(each, input, dims) for each in (grad, out))
    x = widened(input)
    standardized = clang.where(out == 0, 0, (x - clang.mean(x, dims, True)) / out)  # `grad / out` could overflow
    put_grad(input, grad / (count - correction if count > correction else 0.0) * standardized)


@derivative(ops.std_mean)
def deviation_and_mean(grads: Any, out: Any, input: TensorProxy, *args: Any, **kwargs: Any) -> None:
    for_deviation, for_mean = grads
    if for_deviation is not None:
        deviation(for_deviation, out[0], input, *args, **kwargs)
    if for_mean is not None:
        dims = clang.reduced_dims(input, variance_options(*args, **kwargs)[0])
        count = math.prod(input.shape[axis] for axis in dims)
        put_grad(input, clang.expand(_with_reduced_axes(for_mean, input, dims) / count, input.shape))


def _length_backward(out: TensorProxy, input: TensorProxy, dim: Any) -> TensorProxy:
    dims = clang.reduced_dims(input, dim)
    grad, length = (_with_reduced_axes(each, input, dims) for each in (get_grad(out), out))
    put_grad(input, grad * clang.where(length == 0, 0, input / length))
    return out


@grad_rule(ops.vector_norm)
def vector_norm(x: TensorProxy, ord: Any = 2, dim: Any = None, *args: Any, **kwargs: Any) -> TensorProxy:
    if ord != 2:
        raise UseDecomposition
    return _length_backward(ops.vector_norm(x, ord, dim, *args, **kwargs), x, dim)


@grad_rule(ops.linalg_norm)
def linalg_norm(A: TensorProxy, ord: Any = None, dim: Any = None, *args: Any, **kwargs: Any) -> TensorProxy:
    if ord not in (2, None):
        raise UseDecomposition
    return _length_backward(ops.linalg_norm(A, ord, dim, *args, **kwargs), A, dim)


@grad_rule(ops.norm)
def norm(input: TensorProxy, p: Any = "fro", dim: Any = None, *args: Any, **kwargs: Any) -> TensorProxy:
    if p not in (2, "fro", None):
        raise UseDecomposition
    return _length_backward(ops.norm(input, p, dim, *args, **kwargs), input, dim)


@derivative(prims.var_mean)
def var_mean(grads: Any, out: Any, a: TensorProxy, dims: Sequence[int], *, correction: float) -> None:
    for_variance, for_mean = grads
    count = math.prod(a.shape[axis] for axis in dims)
    if for_variance is not None:
        freedom = count - correction if count > correction else 0.0
        put_grad(a, _spread(for_variance * 2 / freedom, a, dims) * (a - _spread(out[1], a, dims)))
    if for_mean is not None:
        put_grad(a, _spread(for_mean / count, a, dims))


@derivative(prims.cumsum)
def cumsum(grad: TensorProxy, out: TensorProxy, a: TensorProxy, dim: int) -> None:
    put_grad(a, prims.flip(prims.cumsum(prims.flip(grad, (dim,)), dim), (dim,)))


def _rows(a: TensorProxy) -> TensorProxy:
    return clang.reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))


def _outer_sum(left: TensorProxy, right: TensorProxy, like: TensorProxy) -> TensorProxy:
    """`left.T @ right` over all rows, laid out as `like`, so that PyTorch need not copy it into `.grad`."""
    left = _rows(left)
    right = _rows(right)
    if example(like.strides[0]) < example(like.strides[1]):
        return clang.swap_axes(ops.mm(clang.swap_axes(right, 0, 1), left), 0, 1)
    return ops.mm(clang.swap_axes(left, 0, 1), right)


@derivative(prims.linear)
def linear(grad: TensorProxy, out: TensorProxy, a: TensorProxy, weight: TensorProxy, bias: Any) -> None:
    if needs_grad(a):
        put_grad(a, ops.matmul(grad, clang.conj(weight)))
    if needs_grad(weight):
        put_grad(weight, _outer_sum(grad, clang.conj(a), weight))
    if needs_grad(bias):
        put_grad(bias, grad)


@derivative(prims.matmul)
def matmul(grad: TensorProxy, out: TensorProxy, a: TensorProxy, b: TensorProxy) -> None:
    left = clang.conj(a)
    right = clang.conj(b)
    if b.ndim == 1:
        right = clang.unsqueeze(right, -1)
        grad = clang.unsqueeze(grad, -1)
    if a.ndim == 1:
        left = clang.unsqueeze(left, 0)
        grad = clang.unsqueeze(grad, -2)
    if needs_grad(a):
        put_grad(a, ops.matmul(grad, clang.swap_axes(right, -2, -1)))
    if needs_grad(b):
        for_b = _outer_sum(left, grad, right) if right.ndim == 2 else ops.matmul(clang.swap_axes(left, -2, -1), grad)
        put_grad(b, clang.squeeze(for_b, -1) if b.ndim == 1 else for_b)
