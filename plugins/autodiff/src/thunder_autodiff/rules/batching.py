"""Batching rules: how each primitive runs on all the samples of a `vmap` at once. The batch is the first axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_autodiff.function_transforms.batching import Batch, batched, for_one_sample
from thunder_autodiff.rulebook import NeedsCompilation, UseDecomposition
from thunder_autodiff.rules.definition import POINTWISE_OPERATORS, RULES, Function, grad_rule, needs_grad
from thunder_autodiff.tape import Tape, needed_by
from thunder_core import (
    BatchingRule,
    CannotCompile,
    Compilation,
    Symbol,
    Tag,
    TensorProxy,
    Trace,
    current_builder,
    current_trace,
    get_grad,
    put_grad,
    tensors_among,
)
from thunder_core.ir import layout
from thunder_core.ir.sizes import Int, example, known_equal
from thunder_core.ir.symbol import propagate_requires_grad
from thunder_core.pytree import tree_leaves, tree_map
from thunder_prims import clang, prims
from thunder_prims.prims.definition import PRIMITIVES
from thunder_prims.prims.views import view_of, view_strides
from thunder_torch_ops import ops
from thunder_torch_ops.autograd_symbols import with_backward
from thunder_torch_ops.transform_symbols import differentiate_by, with_jvp

T = TensorProxy


def batching_rule(*symbols: Symbol) -> Callable[[Function], Function]:
    """Declare the rule of these symbols. It takes the symbol, and then what a `BatchingRule` does."""

    def declare(rule: Function) -> Function:
        RULES.extend(BatchingRule(symbol, functools.partial(rule, symbol)) for symbol in symbols)
        return rule

    return declare


def _shifted(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis + 1 for axis in axes)


def _with_rank(batch: Batch, value: T, rank: int) -> T:
    """The stacked samples, with leading axes of size 1 added to each until it has `rank` axes."""
    return clang.reshape(batch.of(value), (batch.size, *[1] * (rank - value.ndim), *value.shape))


def _merged(a: T) -> T:
    return clang.reshape(a, (a.shape[0] * a.shape[1], *a.shape[2:]))


def _unmerged(batch: Batch, a: T, count: Int) -> T:
    return clang.reshape(a, (batch.size, count, *a.shape[1:]))


# Pointwise operators


@batching_rule(
    *(symbol for symbol in PRIMITIVES.values() if Tag.POINTWISE in symbol.tags),
    prims.device_put, prims.detach, prims.with_history, prims.overwriting, prims.require_in_range, differentiate_by,
    ops.probability_loss,
)  # fmt: skip
def elementwise(symbol: Symbol, batch: Batch, *args: Any) -> Any:
    return symbol(*map(batch.of, args))


@batching_rule(prims.assign)
def assign(symbol: Symbol, batch: Batch, value: T) -> Any:
    return batch.of(value)


@batching_rule(*(symbol for symbol in POINTWISE_OPERATORS if symbol is not ops.probability_loss))
def broadcasting(symbol: Symbol, batch: Batch, *args: Any, **kwargs: Any) -> Any:
    """Keep the operator whole, with its grad rule. A batch of scalars would promote otherwise than one scalar."""
    tensors = tensors_among(tree_leaves((args, kwargs)))
    rank = max(tensor.ndim for tensor in tensors)
    if len({tensor.dtype for tensor in tensors}) > 1 and any(batch.has(t) and not t.ndim for t in tensors):
        raise UseDecomposition
    args, kwargs = tree_map(lambda leaf: _with_rank(batch, leaf, rank) if batch.has(leaf) else leaf, (args, kwargs))
    return symbol(*args, **kwargs)


@batching_rule(prims.uniform, prims.randn)
def random(symbol: Symbol, batch: Batch, shape: Sequence[Int], *args: Any, **kwargs: Any) -> Any:
    return symbol((batch.size, *shape), *args, **kwargs)


# Views and copies


@batching_rule(prims.broadcast_in_dim)
def broadcast(symbol: Symbol, batch: Batch, a: T, shape: Sequence[Int], dims: Sequence[int]) -> Any:
    return symbol(batch.of(a), (batch.size, *shape), (0, *_shifted(dims)))


@batching_rule(prims.reshape)
def reshape(symbol: Symbol, batch: Batch, a: T, shape: Sequence[Int]) -> Any:
    result = symbol(batch.of(a), (batch.size, *shape))
    is_copy = view_strides(a, shape) is None
    return clang.clone(result) if is_copy and result.storage is batch.of(a).storage else result


@batching_rule(prims.transpose)
def transpose(symbol: Symbol, batch: Batch, a: T, permutation: Sequence[int]) -> Any:
    return symbol(batch.of(a), (0, *_shifted(permutation)))


@batching_rule(prims.slice, prims.slice_scatter)
def slice_(symbol: Symbol, batch: Batch, *args: Any) -> Any:
    *tensors, starts, ends, steps = args
    return symbol(*map(batch.of, tensors), (0, *starts), (batch.size, *ends), (1, *steps))


@batching_rule(prims.squeeze, prims.flip, prims.sum, prims.prod, prims.amax, prims.amin, prims.var_mean)
def over_axes(symbol: Symbol, batch: Batch, a: T, dims: Sequence[int], **options: Any) -> Any:
    return symbol(batch.of(a), _shifted(dims), **options)


@batching_rule(prims.argmax, prims.argmin, prims.cumsum, ops.softmax, ops.log_softmax)
def over_an_axis(symbol: Symbol, batch: Batch, input: T, dim: int, *args: Any, **kwargs: Any) -> Any:
    if not input.ndim:
        raise UseDecomposition
    return symbol(batch.of(input), clang.canonical_dim(dim, input.ndim) + 1, *args, **kwargs)


@batching_rule(prims.restride)
def restride(symbol: Symbol, batch: Batch, a: T, strides: Sequence[Int]) -> Any:
    return symbol(batch.of(a), (a.numel(), *layout.preserved_strides(a.shape, strides)))


@batching_rule(prims.cat)
def cat(symbol: Symbol, batch: Batch, tensors: Sequence[T], dim: int) -> Any:
    return symbol([batch.of(tensor) for tensor in tensors], dim + 1)


@batching_rule(prims.pad)
def pad(symbol: Symbol, batch: Batch, a: T, value: Any, padding: Any) -> Any:
    return symbol(batch.of(a), value, ((0, 0), *padding))


@batching_rule(prims.as_strided, prims.as_strided_scatter)
def as_strided(symbol: Symbol, batch: Batch, a: T, *args: Any) -> Any:
    """Lay each sample out as its proxy says, since the strides and the offset count on that."""
    *source, shape, strides, offset = args
    span = 1 + sum((size - 1) * stride for size, stride in zip(a.shape, a.strides))
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides))
    if not layout.is_dense(a.shape, a.strides) or offset < 0 or last >= span:
        raise CannotCompile("it calls as_strided inside vmap, on memory that is not the sample's own")
    stack = clang.with_strides(batch.of(a), (span, *a.strides))
    return symbol(stack, *map(batch.of, source), (batch.size, *shape), (span, *strides), offset)


# Indexing


def _in_merged_axis(batch: Batch, index: T, size: Int) -> T:
    """An index into an axis of `size`, as one into that axis merged with the batch. A bad index stays bad."""
    stack = clang.convert(batch.of(index), torch.int64)
    return clang.where((stack >= 0) & (stack < size), stack + clang.positions(stack, 0) * size, -1)


def _merged_at(stack: T, dim: int) -> T:
    moved = clang.movedim(stack, 0, dim)
    return clang.reshape(moved, (*moved.shape[:dim], moved.shape[dim] * moved.shape[dim + 1], *moved.shape[dim + 2 :]))


@batching_rule(prims.take)
def take(symbol: Symbol, batch: Batch, a: T, index: T, dim: int) -> Any:
    if not batch.has(index):
        return symbol(batch.of(a), index, dim + 1)
    if not batch.has(a):
        return clang.movedim(symbol(a, batch.of(index), dim), dim, 0)
    return clang.movedim(symbol(_merged_at(batch.of(a), dim), _in_merged_axis(batch, index, a.shape[dim]), dim), dim, 0)


@batching_rule(prims.take_along_axis)
def take_along_axis(symbol: Symbol, batch: Batch, a: T, index: T, dim: int) -> Any:
    return symbol(batch.of(a), batch.of(index), dim + 1)


@batching_rule(prims.scatter, prims.scatter_add)
def scatter(symbol: Symbol, batch: Batch, a: T, dim: int, index: T, source: T) -> Any:
    return symbol(batch.of(a), dim + 1, batch.of(index), batch.of(source))


@batching_rule(prims.index_add, prims.index_copy)
def index_update(symbol: Symbol, batch: Batch, a: T, dim: int, index: T, source: T) -> Any:
    if not batch.has(index):
        return symbol(batch.of(a), dim + 1, index, batch.of(source))
    rows = clang.reshape(_in_merged_axis(batch, index, a.shape[dim]), (batch.size * index.numel(),))
    result = symbol(_merged_at(batch.of(a), dim), dim, rows, _merged_at(batch.of(source), dim))
    return clang.movedim(clang.reshape(result, (*a.shape[:dim], batch.size, *a.shape[dim:])), dim, 0)


@batching_rule(prims.index_put)
def index_put(symbol: Symbol, batch: Batch, a: T, indices: Sequence[T | None], values: T, accumulate: bool) -> Any:
    """Move the indexed axes to the front, where the batch becomes one more of them."""
    used = {axis: index for axis, index in enumerate(indices) if index is not None}
    axes = list(used)
    rank = max(index.ndim for index in used.values())
    front = list(range(1, len(axes) + 1))
    stack = _with_rank(batch, values, a.ndim - len(axes) + rank)
    if axes[-1] - axes[0] == len(axes) - 1:  # the axes of the index then take their place, and otherwise come first
        stack = clang.movedim(stack, [axes[0] + 1 + n for n in range(rank)], list(range(1, rank + 1)))
    stacked = [_with_rank(batch, index, rank) for index in used.values()]
    target = clang.movedim(batch.of(a), _shifted(axes), front)
    result = symbol(target, [clang.positions(stacked[0], 0), *stacked], stack, accumulate)
    return clang.movedim(result, front, _shifted(axes))


@batching_rule(ops.embedding)
def embedding(symbol: Symbol, batch: Batch, input: T, weight: T, *args: Any, **kwargs: Any) -> Any:
    if batch.has(weight):
        raise UseDecomposition
    return symbol(batch.of(input), weight, *args, **kwargs)


# Products and layers


@batching_rule(prims.matmul)
def matmul(symbol: Symbol, batch: Batch, a: T, b: T) -> Any:
    """Make one large product where an operand is shared, and none where the sum has one term."""
    columns = b.shape[-1:] if b.ndim > 1 else ()
    shape = (batch.size, *clang.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns)
    rank = max(a.ndim, b.ndim, 2)
    left = batch.of(a) if batch.has(a) else a
    right = batch.of(b) if batch.has(b) else b
    left = clang.unsqueeze(left, -2) if a.ndim == 1 else left
    right = clang.unsqueeze(right, -1) if b.ndim == 1 else right
    left, right = (
        clang.reshape(t, (batch.size, *[1] * (rank + 1 - t.ndim), *t.shape[1:])) if batch.has(sample) else t
        for t, sample in ((left, a), (right, b))
    )
    if known_equal(a.shape[-1], 1) and a.dtype.is_floating_point:
        result = clang.mul(left, right)
    elif right.ndim == 2:
        result = symbol(clang.reshape(left, (math.prod(left.shape[:-1]), left.shape[-1])), right)
    elif left.ndim == 2 and example(right.shape[-1]) < example(left.shape[0]):
        rows = clang.swap_axes(right, -2, -1)
        product = symbol(clang.reshape(rows, (math.prod(rows.shape[:-1]), rows.shape[-1])), clang.swap_axes(left, 0, 1))
        result = clang.swap_axes(clang.reshape(product, (*rows.shape[:-1], left.shape[0])), -2, -1)
    else:
        result = symbol(left, right)
    return clang.reshape(result, shape)


@batching_rule(prims.linear)
def linear(symbol: Symbol, batch: Batch, a: T, weight: T, bias: T | None) -> Any:
    if not batch.has(weight) and not batch.has(bias):
        return symbol(batch.of(a), weight, bias)
    with current_builder().recording() as lines:
        product = prims.matmul(a, clang.swap_axes(weight, 0, 1))
        result = product if bias is None else clang.add(product, bias)
    batch.run(lines)
    return batch.of(result)


@batching_rule(ops.layer_norm)
def layer_norm(symbol: Symbol, batch: Batch, input: T, *args: Any, **kwargs: Any) -> Any:
    if any(map(batch.has, tree_leaves((args, kwargs)))):
        raise UseDecomposition
    return symbol(batch.of(input), *args, **kwargs)


@batching_rule(
    ops.max_pool1d, ops.max_pool2d, ops.max_pool3d, ops.avg_pool1d, ops.avg_pool2d, ops.avg_pool3d, ops.interpolate
)
def per_image(symbol: Symbol, batch: Batch, input: T, *args: Any, **kwargs: Any) -> Any:
    """Merge the batch with the first axis, over whose images or channels the operator works alike."""
    results = symbol(_merged(batch.of(input)), *args, **kwargs)
    return tree_map(lambda result: _unmerged(batch, result, input.shape[0]), results)


def _as_channels(batch: Batch, images: T) -> T:
    """Images of all samples, with each sample's channels as groups of their own."""
    return _merged_at(batch.of(images), 1)


def _from_channels(batch: Batch, images: T) -> T:
    count, channels, *pixels = images.shape
    return clang.movedim(clang.reshape(images, (count, batch.size, channels // batch.size, *pixels)), 1, 0)


@batching_rule(ops.convolution)
def convolution(symbol: Symbol, batch: Batch, input: T, weight: T, bias: T | None, *options: Any) -> Any:
    if not batch.has(weight) and not batch.has(bias):
        return _unmerged(batch, symbol(_merged(batch.of(input)), weight, bias, *options), input.shape[0])
    *window, groups = options
    biases = None if bias is None else _merged(batch.of(bias))
    result = symbol(_as_channels(batch, input), _merged(batch.of(weight)), biases, *window, groups * int(batch.size))
    return _from_channels(batch, result)


# Symbols that carry a backward of their own


@grad_rule(batched)
@NeedsCompilation
def batched_grad(compilation: Compilation, *call: Any) -> Any:
    """Differentiate the symbol for one sample, and batch those lines."""
    batch, lines, result = for_one_sample(*call)
    tape = Tape(current_trace(), compilation, nested=True)
    batch.run([new for line in lines for step in tape.add(line) for new in step.forward])
    stacks = tree_map(batch.of, result)
    pairs = zip(tree_leaves(result), tree_leaves(stacks))
    seeds = {out.name: batch.sample_of(get_grad(stack)) for out, stack in pairs if needs_grad(out)}
    backward, grads = tape.backward(tape.steps, seeds)
    operands = [arg for arg in tensors_among(lines[-1].flat_proxy_args) if arg.name in grads]
    batch.run(needed_by(backward, [grads[operand.name] for operand in operands]))
    for operand in operands:
        put_grad(batch.of(operand) if batch.has(operand) else operand, batch.of(grads[operand.name]))
    return stacks


def _batched_trace(batch: Batch, trace: Trace, captured: Any, ranks: Sequence[int]) -> tuple[Trace, tuple[Any, ...]]:
    """A backward or a `jvp` for the batch, and what it captures. Its results get `ranks` axes besides the batch."""
    inner = Batch(batch.size, batch.randomness)
    parameters = []
    for position, sample in enumerate(trace.args):
        varies = position >= len(captured) or batch.has(captured[position])
        parameters.append(TensorProxy(like=sample, shape=(batch.size, *sample.shape)) if varies else sample)
        if varies:
            inner.set(sample, parameters[-1])
    with current_builder().recording() as lines:
        inner.run(trace.body)
        results = [
            None if result is None else _with_rank(inner, result, max(result.ndim, rank))
            for result, rank in zip(tree_leaves(trace.output), ranks)
        ]
    output = tuple(results) if isinstance(trace.output, tuple) else results[0]
    stacks = tuple(batch.of(each) if batch.has(each) else each for each in captured)
    return trace.with_body(lines, output, args=tuple(parameters)), stacks


@batching_rule(with_backward)
def custom_backward(
    symbol: Symbol, batch: Batch, backward: Trace, outputs: Any, inputs: Any, captured: Any, **options: Any
) -> Any:
    """Attach the batched backward of an `autograd.Function` to its batched results."""
    for output in outputs:  # the backward may read them, and must then see the same stacks
        batch.set(output, batch.of(output))
    stacks = tuple(map(batch.of, outputs))
    traced, captured = _batched_trace(batch, backward, captured, [input.ndim for input in inputs])
    inputs = tuple(batch.of(input) if batch.has(input) else input for input in inputs)
    results = tuple(view_of(stack, stack.shape, stack.strides) for stack in stacks)
    line = symbol.bind(traced, stacks, inputs, captured, output=results, **options)
    propagate_requires_grad(line)
    current_builder().record(line)
    return results


@batching_rule(with_jvp)
def custom_jvp(symbol: Symbol, batch: Batch, output: T, jvp: Trace, inputs: Any, captured: Any) -> Any:
    current_builder().grad_enabled = True  # an outer gradient of the tangent goes through these
    traced, captured = _batched_trace(batch, jvp, captured, [output.ndim])
    inputs = tuple(map(batch.of, inputs))
    current_builder().grad_enabled = False
    return symbol(batch.of(output), traced, inputs, captured)
