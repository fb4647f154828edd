"""Strides, as eager PyTorch lays tensors out.

Symbolic strides are ordered by their example values. With sizes of at least 2 the order of a dense layout is the same
on every call.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from thunder_core.ir.sizes import Int, example, known_equal

__all__ = [
    "contiguous_strides", "decide_same_layout", "dense_strides", "is_contiguous", "is_dense", "may_overlap_itself",
    "memory_order", "overlapping", "pointwise_strides", "preserved_strides", "same_layout",
]  # fmt: skip


def dense_strides(shape: Sequence[Int], order: Sequence[int]) -> tuple[Int, ...]:
    """The strides of a tensor with no gaps, whose axes lie in `order`, innermost first."""
    strides: list[Int] = [0] * len(shape)
    step: Int = 1
    for axis in order:
        strides[axis] = step
        if not known_equal(shape[axis], 0):
            step = step * shape[axis]
    return tuple(strides)


def contiguous_strides(shape: Sequence[Int]) -> tuple[Int, ...]:
    """The strides of a tensor with no gaps, whose last axis is innermost."""
    return dense_strides(shape, range(len(shape) - 1, -1, -1))


def same_layout(shape: Sequence[Int], a: Sequence[Int], b: Sequence[Int]) -> bool:
    """Whether two sets of strides put each element at the same place."""
    if any(known_equal(size, 0) for size in shape):
        return True
    return all(known_equal(x, y) or known_equal(size, 1) for size, x, y in zip(shape, a, b))


def decide_same_layout(shape: Sequence[Int], a: Sequence[Int], b: Sequence[Int]) -> bool:
    """As `same_layout`, but for symbolic sizes the example answers, and that answer is assumed from then on."""
    axes = [(size, x, y) for size, x, y in zip(shape, a, b) if not known_equal(x, y)]
    axes.sort(key=lambda axis: example(axis[0]) == 1 or example(axis[1]) == example(axis[2]))  # one difference will do
    return not axes or all(size == 1 or x == y for size, x, y in axes) or any(size == 0 for size in shape)


def is_contiguous(shape: Sequence[Int], strides: Sequence[Int]) -> bool:
    """Whether the strides are contiguous on every call."""
    return same_layout(shape, strides, contiguous_strides(shape))


def is_dense(shape: Sequence[Int], strides: Sequence[Int]) -> bool:
    """Whether the elements fill their memory with no gap and no overlap."""
    order = sorted(range(len(shape)), key=lambda axis: example(strides[axis]))
    return same_layout(shape, strides, dense_strides(shape, order))


def memory_order(shape: Sequence[Int], operands: Sequence[Sequence[Int]]) -> list[int]:
    """The axes of a pointwise result, innermost first. The first operand with an opinion on two axes orders them."""
    sizes = [example(size) for size in shape]
    layouts = [[example(stride) for stride in strides] for strides in operands]

    def compare(inner: int, outer: int) -> int:
        for strides in layouts:
            if strides[inner] == 0 or strides[outer] == 0:
                continue
            if strides[inner] != strides[outer]:
                return 1 if strides[inner] > strides[outer] else -1
            if sizes[inner] > sizes[outer]:
                return 1
        return 0

    # An insertion sort, as in eager: the comparison is not transitive, so another sort gives other layouts.
    order = list(range(len(shape) - 1, -1, -1))
    for start in range(1, len(order)):
        moving = start
        for other in range(start - 1, -1, -1):
            verdict = compare(order[other], order[moving])
            if verdict > 0:
                order[other], order[moving] = order[moving], order[other]
                moving = other
            elif verdict < 0:
                break
    return order


def pointwise_strides(shape: Sequence[Int], operands: Sequence[Sequence[Int]]) -> tuple[Int, ...]:
    """The strides that eager gives a pointwise result, from those of its broadcast operands."""
    contiguous = contiguous_strides(shape)
    if all(same_layout(shape, strides, contiguous) for strides in operands):
        return contiguous
    return dense_strides(shape, memory_order(shape, operands))


def preserved_strides(shape: Sequence[Int], strides: Sequence[Int]) -> tuple[Int, ...]:
    """The strides of a copy made with `torch.preserve_format`."""
    return tuple(strides) if is_dense(shape, strides) else dense_strides(shape, memory_order(shape, [strides]))


def overlapping(tensors: Sequence[torch.Tensor]) -> set[int]:
    """The positions of the tensors whose range of addresses meets another's."""
    spans = []
    for position, tensor in enumerate(tensors):
        if (start := tensor.data_ptr()) and tensor.numel():
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
            spans.append((start, start + (last + 1) * tensor.itemsize, position))
    found = set()
    reach = 0
    reacher = -1
    for start, end, position in sorted(spans):
        if start < reach:
            found |= {position, reacher}
        if end > reach:
            reach = end
            reacher = position
    return found


def may_overlap_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two elements may lie at one address."""
    reach = 1
    for stride, size in sorted(zip(strides, shape)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False
