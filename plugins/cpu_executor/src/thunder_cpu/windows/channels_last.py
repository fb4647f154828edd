"""Convolutions whose vectors run along the channels. A pixel is a row of a matmul, and the weights are packed.

The result is stored channels-last. Pointwise values take their layout from their operands, so a network stays that way
from its first convolution on, whatever strides eager would have given its activations.
"""

from __future__ import annotations

import itertools
import math

from thunder_cpu.matmul_costs import multiplies_narrow
from thunder_cpu.windows.sliding import Window, covered_sizes, padded_to
from thunder_loops.graph import builders
from thunder_loops.graph.builders import Shape, row_major, widened
from thunder_loops.graph.values import MatmulValue, Stored, Strided, Value, Walk
from thunder_loops.ir.extents import contiguous_strides, estimate, numel

_FEW_CHANNELS = 16  # too few for a loop of their own


def permuted(value: Value, order: list[int]) -> Value:
    """A view whose dimension `n` is the value's dimension `order[n]`."""
    shape = tuple(value.shape[dim] for dim in order)
    return builders.rearranged(value, shape, [Walk(order.index(dim)) for dim in range(len(order))])


def to_channels_last(images: Value) -> Value:
    """A view with the channels as its last dimension."""
    return permuted(images, [0, *range(2, len(images.shape)), 1])


def to_channels_first(images: Value) -> Value:
    """Undo `to_channels_last`."""
    return permuted(images, [0, len(images.shape) - 1, *range(1, len(images.shape) - 1)])


def convolve_channels_last(shape: Shape, x: Value, weight: Value, window: Window, groups: int) -> Value:
    """Convolve as a matmul whose left operand is the padded image itself, moved along by each tap."""
    batch, outputs, *pixels = shape
    channels = estimate(weight.shape[1])
    dtype = widened(x).dtype
    is_narrow = multiplies_narrow(x.dtype, estimate(numel((batch, *pixels))), channels)
    x = x if is_narrow else widened(x)
    sizes = covered_sizes(shape, window.kernel, window.stride, window.dilation)
    if any(window.padding) or any(size > estimate(old) for size, old in zip(sizes, x.shape[2:])):
        x = padded_to(x, window.padding, sizes, 0)
    images = row_major(to_channels_last(x))
    image_stride, *pitches, _ = contiguous_strides(images.shape)

    # The weights are read in place if they are dense. With the channels innermost, a row of the window is one run.
    has_channels_inside = isinstance(weight, Stored) and weight.access.strides[1] == 1
    has_channels_inside |= is_narrow or channels < _FEW_CHANNELS
    weights = row_major(to_channels_last(weight) if has_channels_inside else weight)
    joins_a_row = has_channels_inside and groups == 1 and window.dilation[-1] == 1
    depth = channels * window.kernel[-1] if joins_a_row else channels
    places = itertools.product(*map(range, window.kernel[:-1] if joins_a_row else window.kernel))
    shifts = [sum(map(math.prod, zip(place, window.dilation, pitches))) for place in places]
    tap_stride, depth_stride = (depth, 1) if has_channels_inside else (1, len(shifts))
    taps = tuple((shift, number * tap_stride) for number, shift in enumerate(shifts))

    width = estimate(outputs) // groups
    column_stride = depth * len(taps)
    rows = (groups, batch, *pixels)
    steps = [pitch * step for pitch, step in zip(pitches, window.stride)]
    left = Strided((*rows, depth), x.dtype, (images,), (channels, image_stride, *steps, 1))
    right_strides = (width * column_stride, *[0] * len(pixels), depth_stride, column_stride)
    right = Strided((*rows[:-1], depth, width), weight.dtype, (weights,), right_strides)
    product = MatmulValue((*rows, width), dtype, (left, right), taps, slides_left=True)
    by_pixels = permuted(product, [*range(1, len(rows)), 0, len(rows)])
    return to_channels_first(builders.reshaped(by_pixels, (batch, *pixels, outputs)))
