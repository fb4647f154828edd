"""Convolutions and their gradients, as values. The rules take PyTorch's own arguments.

They convolve directly. Winograd's method would spread an infinity or a huge value to its neighbours.
"""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from thunder_core import BoundSymbol, Decline
from thunder_cpu.processor import host
from thunder_cpu.windows.channels_last import convolve_channels_last, permuted, to_channels_first, to_channels_last
from thunder_cpu.windows.sliding import MAX_TAPS, Window, covered_sizes, padded_to, taps
from thunder_loops.graph import builders
from thunder_loops.graph.builders import Shape, apply, cast, constant, row_major, widened
from thunder_loops.graph.values import MatmulValue, Strided, Value, Walk
from thunder_loops.ir.extents import Extent, contiguous_strides, estimate, numel

CONVOLUTION = "torch.convolution"
CONVOLUTION_BACKWARD = "torch.convolution_backward"
FEW_WEIGHTS = 10_000
SMALL_CONVOLUTION = 100_000_000  # multiply-adds
SHORT_IMAGE = 256  # pixels, too few for the depth of a product


class Convolution(NamedTuple):
    """The proxies and options of a convolution, or of its backward."""

    input: Any
    weight: Any
    result: Any  # or its gradient
    window: Window
    groups: int
    is_transposed: bool
    is_gradient: bool

    @staticmethod
    def of(line: BoundSymbol) -> Convolution:
        """Read the line's arguments by the names of its rule's parameters."""
        is_gradient = line.sym.id == CONVOLUTION_BACKWARD
        signature = _BACKWARD_SIGNATURE if is_gradient else _FORWARD_SIGNATURE
        named = signature.bind(None, *line.args, **line.kwargs).arguments
        window = Window.of(named["weight"].shape, named["stride"], named["padding"], named["dilation"])
        result = named["grad"] if is_gradient else line.output
        return Convolution(
            named["x"], named["weight"], result, window, named["groups"], named["transposed"], is_gradient
        )


def can_lower_convolution(line: BoundSymbol) -> bool | Decline:
    """Whether the rules here cover a convolution, or its backward."""
    input, weight, result, window, groups, is_transposed, is_gradient = Convolution.of(line)
    if not all(isinstance(size, int) for size in weight.shape):
        return Decline("it has no convolution with weights of a symbolic size")
    if is_transposed and is_gradient:
        return Decline("it does not differentiate a transposed convolution")
    if (is_gradient or is_transposed) and groups != 1 and not groups == input.shape[1] == result.shape[1]:
        return Decline("it convolves backwards all channels together, or each alone")
    if math.prod(window.kernel) > MAX_TAPS and (is_gradient or weight.shape[1] == 1 < groups):
        return Decline(f"its window has over {MAX_TAPS} elements")
    most_phases = 16 if is_transposed else 4
    has_both = min(max(window.stride), max(window.dilation)) > 1
    if (is_gradient or is_transposed) and (math.prod(window.stride) > most_phases or has_both):
        return Decline("it convolves backwards only with small strides, and with none beside a dilation")
    return True


def suits_planes(shape: Shape, weight_shape: Shape, window: Window, dtype: torch.dtype) -> bool:
    """Whether a convolution of this result's shape does well with its vectors along each channel's plane."""
    batch, _, *pixels = map(estimate, shape)
    weights = estimate(numel(weight_shape))
    if dtype.itemsize < 4 or (math.prod(window.kernel) > MAX_TAPS and not window.tiles_the_image):
        return False
    if weights > FEW_WEIGHTS and weights * batch * math.prod(pixels) > SMALL_CONVOLUTION:
        return False
    # The vectors also run over the edges that the window overhangs.
    later = list(zip(pixels, window.kernel, window.stride))[1:]
    computed = pixels[0] * math.prod(n + (k - 1) // s for n, k, s in later)
    lanes = host().vector_bytes // dtype.itemsize
    return math.prod(pixels) >= 0.85 * lanes * math.ceil(computed / lanes)


def convolution(
    shape: Shape, x: Value, weight: Value, bias: Value | None, stride: Any, padding: Any, dilation: Any,
    transposed: bool, output_padding: Any, groups: int, prefers_planes: bool = False,
) -> Value:  # fmt: skip
    """The rule for `torch.convolution`. `shape` is the result's."""
    window = Window.of(weight.shape, stride, padding, dilation)
    is_depthwise = groups != 1 and groups == x.shape[1] == shape[1]
    if transposed:
        result = _transposed(shape, x, weight, window, groups, has_planes=is_depthwise and prefers_planes)
    elif is_depthwise:
        weight = weight if prefers_planes else _with_channels_inside(weight)
        result = _convolve_each_channel(shape, widened(x), widened(weight), window)
    elif prefers_planes and groups == 1 and suits_planes(shape, weight.shape, window, x.dtype):
        result = _convolve_planes(shape, x, weight, window)
    else:
        result = convolve_channels_last(shape, x, weight, window, groups)
    if bias is not None:
        result = apply("add", result, builders.broadcast(widened(bias), shape, [1]))
    return cast(result, x.dtype)


def _with_channels_inside(weight: Value) -> Value:
    """A depthwise convolution's weights, stored so that a vector of channels is one load."""
    rank = len(weight.shape)
    stored = row_major(widened(permuted(weight, [*range(1, rank), 0])))
    return permuted(stored, [rank - 1, *range(rank - 1)])


def convolution_backward(
    shape: Shape, grad: Value, x: Value, weight: Value, bias_sizes: Any, stride: Any, padding: Any, dilation: Any,
    transposed: bool, output_padding: Any, groups: int, wanted: Sequence[bool],
) -> tuple[Value, ...]:  # fmt: skip
    """The rule for the gradients of a convolution. It gives those that are `wanted`."""
    dtype = x.dtype
    window = Window.of(weight.shape, stride, padding, dilation)
    grad, x, weight = map(widened, (grad, x, weight))
    grads = (
        _transposed(x.shape, grad, weight, window, groups, has_planes=True),
        _weight_gradient(weight.shape, grad, x, window, groups),
        builders.reduced("sum", grad, _all_but_channels(grad)),
    )
    return tuple(cast(value, dtype) for value, is_wanted in zip(grads, wanted) if is_wanted)


_FORWARD_SIGNATURE = inspect.signature(convolution)
_BACKWARD_SIGNATURE = inspect.signature(convolution_backward)


def _convolve_each_channel(shape: Shape, x: Value, weight: Value, window: Window) -> Value:
    total = constant(0, x.dtype)
    places = itertools.product(*map(range, window.kernel))
    for place, tap in zip(places, taps(shape, x, window.kernel, window[1:], 0)):
        factor = builders.rearranged(weight, shape, [Walk(1), Walk(None), *(Walk(None, 1, index) for index in place)])
        total = apply("multiply_add", tap, factor, total)
    return total


def _convolve_planes(shape: Shape, x: Value, weight: Value, window: Window) -> Value:
    """A matrix product over the channels, summed over the taps, each of which shifts the flattened image.

    Rows of the image are longer than rows of the result, so a few columns between those are computed for nothing.
    A stride deals the image out into phases, such as the even and the odd rows, in each of which the stride is 1.
    """
    kernel, stride, padding, dilation = window
    counts = tuple(map(estimate, shape[2:]))
    rank = len(kernel)
    reaches = [(k - 1) * d for k, d in zip(kernel, dilation)]
    lengths = tuple(count + reach // step for count, reach, step in zip(counts, reaches, stride))
    phases = tuple(min(step, reach + 1) for step, reach in zip(stride, reaches))
    padded = padded_to(x, padding, [length * step for length, step in zip(lengths, stride)], 0)
    split = builders.reshaped(padded, (*x.shape[:2], *itertools.chain(*zip(lengths, stride))))
    walks = [Walk(0), Walk(1), *(Walk(2 + dim) for n in range(rank) for dim in (rank + n, n))]
    dealt = builders.rearranged(split, (*x.shape[:2], *phases, *lengths), walks)

    shifts: list[tuple[Extent, Extent]]
    pitches = contiguous_strides(lengths)
    plane = numel(lengths)
    if window.tiles_the_image:  # then each phase is one more channel
        depth = numel(weight.shape[1:])
        shifts = [(0, 0)]
    else:
        depth = weight.shape[1]
        shifts = []
        for number, place in enumerate(itertools.product(*map(range, kernel))):
            moves = [divmod(index * d, step) for index, d, step in zip(place, dilation, stride)]
            steps = zip(moves, pitches, contiguous_strides(phases))
            shifts.append((number, sum(shift * pitch + phase * size * plane for (shift, phase), pitch, size in steps)))
    columns = 1 + sum((count - 1) * pitch for count, pitch in zip(counts, pitches))
    left = row_major(builders.reshaped(weight, (shape[1], depth, len(shifts))))
    right = row_major(builders.reshaped(dealt, (shape[0], depth, numel(phases) * plane if len(shifts) > 1 else plane)))
    operands = (
        builders.rearranged(left, (shape[0], shape[1], depth), [Walk(1), Walk(2), Walk(None)]),
        builders.narrowed(right, 2, 0, columns),
    )
    flat = MatmulValue((*shape[:2], columns), x.dtype, operands, tuple(shifts))
    return Strided(shape, x.dtype, (flat,), (shape[1] * columns, columns, *pitches))


def _transposed(shape: Shape, x: Value, weight: Value, window: Window, groups: int, has_planes: bool) -> Value:
    """A transposed convolution, which is also the gradient of a convolution's input.

    Each phase of the result, such as the even columns, is a convolution with mirrored taps.
    """
    rank = len(window.kernel)
    counts = tuple(-(-estimate(size) // step) for size, step in zip(shape[2:], window.stride))
    channels = (weight.shape[:2], (Walk(0), Walk(1))) if groups != 1 else (weight.shape[1::-1], (Walk(1), Walk(0)))

    def phase(offsets: tuple[int, ...]) -> Value:
        kernel = []
        padding = []
        walks = []
        for axis, (offset, size, step, before, gap) in enumerate(zip(offsets, *window), 2):
            shift, first = divmod(offset + before, step)
            reaching = range(first, size, step)
            if not reaching:
                return builders.filled((*shape[:2], *counts), constant(0, widened(x).dtype))
            kernel.append(len(reaching))
            padding.append((len(reaching) - 1) * gap - shift)
            walks.append(Walk(axis, -step, reaching[-1]))
        mirrored = builders.rearranged(weight, (*channels[0], *kernel), [*channels[1], *walks])
        plain = Window(tuple(kernel), (1,) * rank, tuple(padding), window.dilation)
        if groups != 1:
            return _convolve_each_channel((*shape[:2], *counts), widened(x), widened(mirrored), plain)
        if has_planes:
            return _convolve_planes((*shape[:2], *counts), x, mirrored, plain)
        return convolve_channels_last((*shape[:2], *counts), x, mirrored, plain, 1)

    def interleaved(offsets: tuple[int, ...]) -> Value:
        if len(offsets) == rank:
            return phase(offsets) if has_planes else to_channels_last(phase(offsets))
        dim = (2 if has_planes else 1) + len(offsets)
        step = window.stride[len(offsets)]
        parts = [interleaved((*offsets, offset)) for offset in range(step)]
        sizes = parts[0].shape
        columns = [builders.reshaped(part, (*sizes[: dim + 1], 1, *sizes[dim + 1 :])) for part in parts]
        return builders.reshaped(builders.joined(columns, dim + 1), builders.resized(sizes, dim, sizes[dim] * step))

    whole = interleaved(()) if has_planes else to_channels_first(interleaved(()))
    return builders.rearranged(whole, shape, [*map(Walk, range(len(shape)))])


def _weight_gradient(shape: Shape, grad: Value, x: Value, window: Window, groups: int) -> Value:
    if groups != 1:
        under = taps(grad.shape, x, window.kernel, window[1:], 0)
        sums = (builders.reduced("sum", apply("mul", tap, grad), _all_but_channels(grad)) for tap in under)
        return builders.reshaped(builders.joined([builders.reshaped(s, (shape[0], 1)) for s in sums], 1), shape)
    return _gradient_times_patches(shape, grad, x, window)


def _gradient_times_patches(shape: Shape, grad: Value, x: Value, window: Window) -> Value:
    """The weight's gradient, as a matmul of the result's gradient with the pixels under each window (im2col)."""
    batch, outputs, *pixels = grad.shape
    together = math.gcd(batch, 16) if isinstance(batch, int) and estimate(numel(pixels)) < SHORT_IMAGE else 1
    count = batch if together == 1 else estimate(batch) // together
    depth = together * numel(pixels)

    def by_groups(images: Value, middle: Shape, strides: Sequence[Extent]) -> Value:
        """From row-major images to [group, *middle, pixels of the group]. The strides are for `middle` and a pixel."""
        size = numel(images.shape[1:])
        last = len(middle)
        steps = (together * size, *strides[:last], size, *strides[last:])
        view = Strided((count, *middle, together, *pixels), x.dtype, (row_major(images),), steps)
        return row_major(builders.reshaped(view, (count, numel(middle), depth)))

    padded = padded_to(x, window.padding, covered_sizes(grad.shape, window.kernel, window.stride, window.dilation), 0)
    _, plane, *pitches = contiguous_strides(padded.shape)
    steps = [pitch * step for option in (window.dilation, window.stride) for pitch, step in zip(pitches, option)]
    patches = by_groups(padded, shape[1:], [plane, *steps])
    left = by_groups(grad, (outputs,), contiguous_strides(grad.shape)[1:])
    right = builders.rearranged(patches, (count, depth, patches.shape[1]), [Walk(0), Walk(2), Walk(1)])
    products = MatmulValue((count, outputs, patches.shape[1]), x.dtype, (left, right))
    return builders.reshaped(builders.reduced("sum", products, [0]), shape)


def _all_but_channels(images: Value) -> list[int]:
    return [0, *range(2, len(images.shape))]
