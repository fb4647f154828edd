"""Rules for pools, where a fuser can take them. PyTorch's own backward saves int64s, and fuses with nothing."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch

from thunder_autodiff.rulebook import UsePyTorch
from thunder_autodiff.rules.definition import grad_rule, last_line_fuses
from thunder_autodiff.tape import replay_from
from thunder_core import Symbol, TensorProxy, get_grad, put_grad
from thunder_prims import clang, prims
from thunder_prims.clang.shapes import for_each_axis
from thunder_torch_ops import ops

_MAX_TAPS = 9  # each is written out

Place = tuple[int, ...]


@attrs.frozen
class _Windows:
    """A pool's windows over the last axes of `input`. A *place* is a position within a window."""

    input: TensorProxy
    out: TensorProxy
    kernel: Place
    stride: Place
    padding: Place

    @staticmethod
    def of(rank: int, input: TensorProxy, out: Any, kernel: Any, stride: Any, padding: Any) -> _Windows:
        """The windows of the pool that was just recorded. It raises `UsePyTorch` if they would not fuse well."""
        if not last_line_fuses():
            raise UsePyTorch
        windows = _Windows(input, out, *(for_each_axis(option, rank) for option in (kernel, stride or kernel, padding)))
        if max(math.prod(windows.kernel), math.prod(windows.stride)) > _MAX_TAPS:
            raise UsePyTorch
        return windows

    @property
    def axes(self) -> range:
        return range(self.input.ndim - len(self.kernel), self.input.ndim)

    @property
    def places(self) -> list[Place]:
        return list(itertools.product(*map(range, self.kernel)))

    def taps(self, fill: float) -> Iterator[TensorProxy]:
        """For each place, the element there of every window."""
        counts = self.out.shape[self.axes[0] :]
        spans = [(count - 1) * step + 1 for count, step in zip(counts, self.stride)]
        padded = self._fitted(self.input, self.padding, [span + k - 1 for span, k in zip(spans, self.kernel)], fill)
        return (self._sliced(padded, place, spans, self.stride) for place in self.places)

    def spread(self, values: list[TensorProxy], share: Callable[..., TensorProxy]) -> TensorProxy:
        """Add `share(number of the place, *values)` of each window to its element of the input at that place.

        Scattering would not fuse. So the padded input is dealt into phases, such as the even and the odd columns, and
        each phase gathers from the few windows that reach it.
        """
        reaches = [(k - 1) // step for k, step in zip(self.kernel, self.stride)]
        lengths = [count + reach for count, reach in zip(self.out.shape[self.axes[0] :], reaches)]
        values = [self._fitted(v, reaches, [n + reach for n, reach in zip(lengths, reaches)], 0) for v in values]
        phases: dict[Place, TensorProxy] = {}
        for number, place in enumerate(self.places):
            shifts, phase = zip(*map(divmod, place, self.stride))
            starts = [reach - shift for reach, shift in zip(reaches, shifts)]
            part = share(number, *(self._sliced(value, starts, lengths) for value in values))
            phases[phase] = phases[phase] + part if phase in phases else part
        zeros = clang.zeros_like(part)

        def interleaved(phase: Place) -> TensorProxy:
            if len(phase) == len(self.stride):
                return phases.get(phase, zeros)
            axis = self.axes[len(phase)]
            step = self.stride[len(phase)]
            parts = [interleaved((*phase, index)) for index in range(step)]
            shape = clang.with_item(parts[0].shape, axis, parts[0].shape[axis] * step)
            return clang.reshape(prims.cat([clang.unsqueeze(part, axis + 1) for part in parts], axis + 1), shape)

        return self._fitted(interleaved(()), [-n for n in self.padding], self.input.shape[self.axes[0] :], 0)

    def _sliced(self, a: TensorProxy, starts: Any, spans: Any, steps: Any = None) -> TensorProxy:
        for axis, start, span, step in zip(self.axes, starts, spans, steps or itertools.repeat(1)):
            a = clang.slice_in_dim(a, start, start + span, step, axis)
        return a

    def _fitted(self, a: TensorProxy, shifts: Any, sizes: Any, fill: float) -> TensorProxy:
        """`a`, moved by `shifts` within an image of `sizes`: cropped where it overhangs, filled where it is short."""
        padding = [(0, 0)] * self.axes[0]
        for axis, shift, size in zip(self.axes, shifts, sizes):
            a = clang.slice_in_dim(a, max(-shift, 0), size - shift, 1, axis)
            padding.append((max(shift, 0), size - max(shift, 0) - a.shape[axis]))
        return prims.pad(a, fill, padding) if any(map(any, padding)) else a


def _chosen_places(windows: _Windows) -> TensorProxy:
    """The place of each window's maximum: as in eager the first one, or the last NaN.

    Where all is -inf, it is the first place within the image.
    """
    chosen = clang.full_like(windows.out, 0, dtype=torch.int32)
    for n, (axis, step, padding) in enumerate(zip(windows.axes, windows.stride, windows.padding)):
        if padding:
            overhang = clang.maximum(padding - clang.convert(clang.positions(chosen, axis), torch.int32) * step, 0)
            chosen = chosen + overhang * math.prod(windows.kernel[n + 1 :])
    best: Any = -math.inf
    for number, tap in enumerate(windows.taps(-math.inf)):
        is_better = (tap > best) | (tap != tap)
        best = clang.where(is_better, tap, best)
        chosen = clang.where(is_better, number, chosen)
    return clang.convert(chosen, torch.uint8)


def _at_places(windows: _Windows, chosen: TensorProxy) -> TensorProxy:
    """The chosen element of each window."""
    result, *others = windows.taps(-math.inf)
    for number, tap in enumerate(others, 1):
        result = clang.where(chosen == number, tap, result)
    return clang.clone(result)


def _declare(rank: int, max_pool: Symbol, avg_pool: Symbol) -> None:
    @grad_rule(max_pool)
    def maximum(
        input: TensorProxy, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1,
        ceil_mode: bool = False, return_indices: bool = False,
    ) -> TensorProxy:  # fmt: skip
        if set(for_each_axis(dilation, rank)) != {1}:
            raise UsePyTorch
        out: TensorProxy = max_pool(input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)
        windows = _Windows.of(rank, input, out, kernel_size, stride, padding)
        chosen = _chosen_places(windows)
        replay_from(chosen, functools.partial(_at_places, windows))
        put_grad(input, windows.spread([chosen, get_grad(out)], lambda n, at, grad: clang.where(at == n, grad, 0)))
        return out

    @grad_rule(avg_pool)
    def average(
        input: TensorProxy, kernel_size: Any, stride: Any = None, padding: Any = 0, ceil_mode: bool = False,
        count_include_pad: bool = True, divisor_override: int | None = None,
    ) -> TensorProxy:  # fmt: skip
        last = (divisor_override,) if rank > 1 else ()
        out: TensorProxy = avg_pool(input, kernel_size, stride, padding, ceil_mode, count_include_pad, *last)
        windows = _Windows.of(rank, input, out, kernel_size, stride, padding)
        each = get_grad(out) / (divisor_override or len(windows.places))
        put_grad(input, windows.spread([each], lambda n, grad: grad))
        return out


_declare(1, ops.max_pool1d, ops.avg_pool1d)
_declare(2, ops.max_pool2d, ops.avg_pool2d)
_declare(3, ops.max_pool3d, ops.avg_pool3d)
