"""Convolutions, pools and upsampling. They have no decomposition, so these rules take PyTorch's own arguments."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_core import BoundSymbol, Decline
from thunder_core.symbol import tensors_among
from thunder_loops import recipes
from thunder_loops.extents import Extent, dense_strides, estimate, product
from thunder_loops.recipes import Shape, apply, cast, constant
from thunder_loops.values import Kept, Multiplied, Strided, Value, Walk
from thunder_prims.clang.shapes import for_each_axis

MAX_TAPS = 49


def can_lower_window(line: BoundSymbol) -> bool | Decline:
    input, outputs = line.args[0], tensors_among(line.flat_proxy_outs)
    options = [arg for arg in line.flat_args if arg is not None and not tensors_among([arg])]
    sizes = [size for tensor in (input, *outputs) for size in tensor.shape[1:]]
    if not all(isinstance(number, int | float | str) for number in options + sizes) or 0 in sizes:
        return Decline("it slides windows only over images of a known size")
    if len(outputs) != 1 or not input.dtype.is_floating_point:
        return Decline("it slides windows only over floats, and gives no indices")
    shape = tuple(size if isinstance(size, int) else 2 for size in outputs[0].shape)
    stand_ins = [Value(t.shape, t.dtype, ()) if tensors_among([t]) else t for t in line.args]
    return _CHECKS[line.sym.name](shape, *stand_ins, **line.kwargs)


def _widened(x: Value) -> Value:
    return cast(x, torch.promote_types(x.dtype, torch.float32))


def _padded_to(x: Value, before: Sequence[int], sizes: Sequence[int], fill: float) -> Value:
    """Pad the last dimensions in front, and pad or crop them behind."""
    counts: list[tuple[Extent, Extent]] = [(0, 0)] * (len(x.shape) - len(sizes))
    for dim, (count, size) in enumerate(zip(before, sizes), len(counts)):
        x = recipes.narrowed(x, dim, 0, max(min(estimate(x.shape[dim]), size - count), 0))
        counts.append((min(count, size), size - min(count, size) - x.shape[dim]))
    return recipes.padded(x, counts, constant(fill, x.dtype))


def _taps(shape: Shape, x: Value, kernel: Sequence[int], options: Sequence[Any], fill: float) -> list[Value]:
    """For each place in the window, the element there of every window. The options are stride, padding, dilation."""
    stride, padding, dilation = (for_each_axis(option, len(kernel)) for option in options)
    first = len(shape) - len(kernel)
    sizes = [(estimate(n) - 1) * s + (k - 1) * d + 1 for n, k, s, d in zip(shape[first:], kernel, stride, dilation)]
    padded = _padded_to(x, padding, sizes, fill)
    if any(size > estimate(old) or count for size, old, count in zip(sizes, x.shape[first:], padding)):
        padded = Kept(padded.shape, x.dtype, (padded,), is_row_major=False)  # images are too small to cut the loops

    def tap(place: Sequence[int]) -> Value:
        walks = [Walk(first + n, step, index * dilation[n]) for n, (step, index) in enumerate(zip(stride, place))]
        return recipes.rearranged(padded, (*x.shape[:first], *shape[first:]), [*map(Walk, range(first)), *walks])

    return [tap(place) for place in itertools.product(*map(range, kernel))]


def _max_pool(
    rank: int, shape: Shape, x: Value, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1,
    ceil_mode: bool = False, return_indices: bool = False,
) -> Value:  # fmt: skip
    taps = _taps(shape, x, for_each_axis(kernel_size, rank), (stride or kernel_size, padding, dilation), -math.inf)
    return functools.reduce(functools.partial(apply, "maximum"), taps)


def _avg_pool(
    rank: int, shape: Shape, x: Value, kernel_size: Any, stride: Any = None, padding: Any = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, divisor_override: int | None = None,
) -> Value:  # fmt: skip
    taps = _taps(shape, _widened(x), for_each_axis(kernel_size, rank), (stride or kernel_size, padding, 1), 0)
    total = functools.reduce(functools.partial(apply, "add"), taps)
    return cast(apply("div", total, constant(divisor_override or len(taps), total.dtype)), x.dtype)


def _check_pool(rank: int, shape: Shape, x: Value, kernel_size: Any, *options: Any, **named: Any) -> bool | Decline:
    return math.prod(for_each_axis(kernel_size, rank)) <= MAX_TAPS or Decline(
        f"its window has over {MAX_TAPS} elements"
    )


def _check_avg_pool(
    rank: int, shape: Shape, x: Value, kernel_size: Any, stride: Any = None, padding: Any = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, divisor_override: int | None = None,
) -> bool | Decline:  # fmt: skip
    if ceil_mode or (any(for_each_axis(padding, rank)) and not count_include_pad):
        return Decline("it divides every window by the same count")
    return _check_pool(rank, shape, x, kernel_size)


def _convolution(
    shape: Shape, x: Value, weight: Value, bias: Value | None, stride: Any, padding: Any, dilation: Any,
    transposed: bool, output_padding: Any, groups: int,
) -> Value:  # fmt: skip
    convolve = _convolve_all_channels if groups == 1 else _convolve_each_channel
    result = convolve(shape, _widened(x), _widened(weight), (stride, padding, dilation))
    return cast(
        result if bias is None else apply("add", result, recipes.broadcast(_widened(bias), shape, [1])), x.dtype
    )


def _check_convolution(
    shape: Shape, x: Value, weight: Value, bias: Value | None, stride: Any, padding: Any, dilation: Any,
    transposed: bool, output_padding: Any, groups: int,
) -> bool | Decline:  # fmt: skip
    if transposed or not all(isinstance(size, int) for size in weight.shape):
        return Decline("it has no transposed convolution, and none with weights of a symbolic size")
    if groups != 1 and not groups == x.shape[1] == shape[1]:
        return Decline("it convolves all channels together, or each alone")
    kernel = tuple(map(estimate, weight.shape[2:]))
    if math.prod(kernel) > MAX_TAPS and not (groups == 1 and _tiles_the_image(kernel, stride, dilation)):
        return Decline(f"its window has over {MAX_TAPS} elements")
    return True


def _tiles_the_image(kernel: Sequence[int], stride: Any, dilation: Any) -> bool:
    stride, dilation = (for_each_axis(option, len(kernel)) for option in (stride, dilation))
    return all(k <= s and d == 1 for k, s, d in zip(kernel, stride, dilation))


def _convolve_each_channel(shape: Shape, x: Value, weight: Value, options: Sequence[Any]) -> Value:
    kernel = tuple(map(estimate, weight.shape[2:]))
    total = constant(0, x.dtype)
    for place, tap in zip(itertools.product(*map(range, kernel)), _taps(shape, x, kernel, options, 0)):
        factor = recipes.rearranged(weight, shape, [Walk(1), Walk(None), *(Walk(None, 1, index) for index in place)])
        total = apply("multiply_add", tap, factor, total)
    return total


def _convolve_all_channels(shape: Shape, x: Value, weight: Value, options: Sequence[Any]) -> Value:
    """A matrix product over the channels, summed over the taps, each of which shifts the flattened image.

    Rows of the image are longer than rows of the result, so a few columns between those are computed for nothing.
    A stride deals the image out into phases, such as the even and the odd rows, in each of which the stride is 1.
    """
    kernel, counts = (tuple(map(estimate, sizes[2:])) for sizes in (weight.shape, shape))
    rank = len(kernel)
    stride, padding, dilation = (for_each_axis(option, rank) for option in options)
    reaches = [(k - 1) * d for k, d in zip(kernel, dilation)]
    lengths = tuple(count + reach // step for count, reach, step in zip(counts, reaches, stride))
    phases = tuple(min(step, reach + 1) for step, reach in zip(stride, reaches))
    padded = _padded_to(x, padding, [length * step for length, step in zip(lengths, stride)], 0)
    split = recipes.reshaped(padded, (*x.shape[:2], *itertools.chain(*zip(lengths, stride))))
    walks = [Walk(0), Walk(1), *(Walk(2 + dim) for n in range(rank) for dim in (rank + n, n))]
    dealt = recipes.rearranged(split, (*x.shape[:2], *phases, *lengths), walks)

    taps: list[tuple[Extent, Extent]]
    pitches, plane = dense_strides(lengths), product(lengths)
    if _tiles_the_image(kernel, stride, dilation):  # then each phase is one more channel
        depth, taps = product(weight.shape[1:]), [(0, 0)]
    else:
        depth, taps = weight.shape[1], []
        for number, place in enumerate(itertools.product(*map(range, kernel))):
            moves = [divmod(index * d, step) for index, d, step in zip(place, dilation, stride)]
            steps = zip(moves, pitches, dense_strides(phases))
            taps.append((number, sum(shift * pitch + phase * size * plane for (shift, phase), pitch, size in steps)))
    columns = 1 + sum((count - 1) * pitch for count, pitch in zip(counts, pitches))
    left = _row_major(weight, (shape[1], depth, len(taps)))
    right = _row_major(dealt, (shape[0], depth, product(phases) * plane if len(taps) > 1 else plane))
    operands = (
        recipes.rearranged(left, (shape[0], shape[1], depth), [Walk(1), Walk(2), Walk(None)]),
        recipes.narrowed(right, 2, 0, columns),
    )
    flat = Multiplied((*shape[:2], columns), x.dtype, operands, tuple(taps))
    return Strided(shape, x.dtype, (flat,), (shape[1] * columns, columns, *pitches))


def _row_major(value: Value, shape: Shape) -> Value:
    return Kept(shape, value.dtype, (recipes.reshaped(value, shape),), is_row_major=True)


def _upsample(shape: Shape, x: Value, *options: Any, **named: Any) -> Value:
    factors = [estimate(new) // estimate(old) for new, old in zip(shape[2:], x.shape[2:])]
    repeated = (*x.shape[:2], *itertools.chain(*zip(x.shape[2:], factors)))
    return recipes.reshaped(recipes.broadcast(x, repeated, [0, 1, *range(2, len(repeated), 2)]), shape)


def _check_upsample(
    shape: Shape, x: Value, size: Any = None, scale_factor: Any = None, mode: str = "nearest", *rest: Any, **named: Any
) -> bool | Decline:
    # With other factors, eager's rounding of 1 / factor may pick a neighbour.
    factors = [estimate(new) / estimate(old) for new, old in zip(shape[2:], x.shape[2:])]
    is_exact = scale_factor is None or list(for_each_axis(scale_factor, len(factors))) == factors
    if mode != "nearest" or not is_exact or any(factor not in (1, 2, 4, 8, 16) for factor in factors):
        return Decline("it resamples only to the nearest pixel, by a power of two")
    return True


WINDOW_RULES: dict[str, Callable[..., Value]] = {"convolution": _convolution, "interpolate": _upsample}
_CHECKS: dict[str, Callable[..., bool | Decline]] = {"convolution": _check_convolution, "interpolate": _check_upsample}
for _rank in (1, 2, 3):
    for _kind, _rule, _check in (("max", _max_pool, _check_pool), ("avg", _avg_pool, _check_avg_pool)):
        WINDOW_RULES[f"{_kind}_pool{_rank}d"] = functools.partial(_rule, _rank)
        _CHECKS[f"{_kind}_pool{_rank}d"] = functools.partial(_check, _rank)
