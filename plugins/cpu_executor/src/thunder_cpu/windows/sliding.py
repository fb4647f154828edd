"""What pools and convolutions share: an image's padding, and its elements under a sliding window."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from thunder_loops.graph import builders
from thunder_loops.graph.builders import Shape, constant
from thunder_loops.graph.values import Joined, Kept, Value, Walk
from thunder_loops.ir.extents import Extent, estimate
from thunder_prims.clang.shapes import for_each_axis

MAX_TAPS = 49


class Window(NamedTuple):
    """The size, stride, padding and dilation of a convolution, each with a number for each axis of the image."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @staticmethod
    def of(weight_shape: Sequence[Any], *options: Any) -> Window:
        """The window for a weight's shape, and PyTorch's `stride`, `padding` and `dilation`."""
        kernel = tuple(weight_shape[2:])
        return Window(kernel, *(for_each_axis(option, len(kernel)) for option in options))

    @property
    def tiles_the_image(self) -> bool:
        """Whether no two windows overlap."""
        return all(k <= s and d == 1 for k, s, d in zip(self.kernel, self.stride, self.dilation))


def padded_to(x: Value, before: Sequence[int], sizes: Sequence[int], fill: float) -> Value:
    """Shift the last dimensions by `before`, and pad or crop them to `sizes`."""
    counts: list[tuple[Extent, Extent]] = [(0, 0)] * (len(x.shape) - len(sizes))
    for dim, (shift, size) in enumerate(zip(before, sizes), len(counts)):
        skipped = max(-shift, 0)
        count = min(max(shift, 0), size)
        x = builders.narrowed(x, dim, skipped, max(min(estimate(x.shape[dim]) - skipped, size - count), 0))
        counts.append((count, size - count - x.shape[dim]))
    return builders.padded(x, counts, constant(fill, x.dtype))


def covered_sizes(shape: Shape, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]) -> list[int]:
    """The sizes of the padded image that the windows cover, for a result of this shape."""
    axes = zip(shape[len(shape) - len(kernel) :], kernel, stride, dilation)
    return [(estimate(count) - 1) * step + (size - 1) * gap + 1 for count, size, step, gap in axes]


def taps(shape: Shape, x: Value, kernel: Sequence[int], options: Sequence[Any], fill: float) -> list[Value]:
    """For each place in the window, the element there of every window. The options are stride, padding, dilation."""
    stride, padding, dilation = (for_each_axis(option, len(kernel)) for option in options)
    first = len(shape) - len(kernel)
    sizes = covered_sizes(shape, kernel, stride, dilation)
    padded = padded_to(x, padding, sizes, fill)
    if isinstance(x, Joined) or any(
        size > estimate(old) or count for size, old, count in zip(sizes, x.shape[first:], padding)
    ):
        padded = Kept(padded.shape, x.dtype, (padded,), is_row_major=False)  # images are too small to cut the loops

    def tap(place: Sequence[int]) -> Value:
        walks = [Walk(first + n, step, index * dilation[n]) for n, (step, index) in enumerate(zip(stride, place))]
        return builders.rearranged(padded, (*x.shape[:first], *shape[first:]), [*map(Walk, range(first)), *walks])

    return [tap(place) for place in itertools.product(*map(range, kernel))]
