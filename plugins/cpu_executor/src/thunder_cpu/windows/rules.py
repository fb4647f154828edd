"""The rules for pools and upsampling, and the table of all rules for windows. They take PyTorch's own arguments."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from thunder_core import BoundSymbol, Decline, tensors_among
from thunder_cpu.windows.convolutions import (
    CONVOLUTION,
    CONVOLUTION_BACKWARD,
    can_lower_convolution,
    convolution,
    convolution_backward,
)
from thunder_cpu.windows.sliding import MAX_TAPS, taps
from thunder_loops.graph import builders
from thunder_loops.graph.builders import Shape, apply, cast, constant, widened
from thunder_loops.graph.values import Value
from thunder_loops.ir.extents import estimate
from thunder_prims.clang.shapes import for_each_axis


def is_window(line: BoundSymbol) -> bool:
    """Whether the line is a convolution, its backward, a pool or an upsampling."""
    return line.sym.id in WINDOW_RULES


def can_lower_window(line: BoundSymbol) -> bool | Decline:
    """Whether the rules cover such a line's arguments."""
    input = line.args[0]
    outputs = tensors_among(line.flat_proxy_outs)
    options = [arg for arg in line.flat_args if arg is not None and not tensors_among([arg])]
    sizes = [size for tensor in tensors_among((*line.args, *outputs)) for size in tensor.shape[1:]]
    if not all(isinstance(number, int | float | str) for number in options + sizes) or 0 in sizes:
        return Decline("it slides windows only over images of a known size")
    if not input.dtype.is_floating_point or any(output.dtype != input.dtype for output in outputs):
        return Decline("it slides windows only over floats, and gives no indices")
    if is_convolution(line):
        return can_lower_convolution(line)
    shape = tuple(size if isinstance(size, int) else 2 for size in outputs[0].shape)
    stand_ins = [Value(t.shape, t.dtype, ()) if tensors_among([t]) else t for t in line.args]
    return _CHECKS[line.sym.id](shape, *stand_ins, **line.kwargs)


def is_convolution(line: BoundSymbol) -> bool:
    """Whether the line is a convolution or its backward."""
    return line.sym.id in (CONVOLUTION, CONVOLUTION_BACKWARD)


def _max_pool(
    rank: int, shape: Shape, x: Value, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1,
    ceil_mode: bool = False, return_indices: bool = False,
) -> Value:  # fmt: skip
    elements = taps(shape, x, for_each_axis(kernel_size, rank), (stride or kernel_size, padding, dilation), -math.inf)
    return functools.reduce(functools.partial(apply, "maximum"), elements)


def _avg_pool(
    rank: int, shape: Shape, x: Value, kernel_size: Any, stride: Any = None, padding: Any = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, divisor_override: int | None = None,
) -> Value:  # fmt: skip
    elements = taps(shape, widened(x), for_each_axis(kernel_size, rank), (stride or kernel_size, padding, 1), 0)
    total = functools.reduce(functools.partial(apply, "add"), elements)
    return cast(apply("div", total, constant(divisor_override or len(elements), total.dtype)), x.dtype)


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


def _upsample(shape: Shape, x: Value, *options: Any, **named: Any) -> Value:
    factors = [estimate(new) // estimate(old) for new, old in zip(shape[2:], x.shape[2:])]
    repeated = (*x.shape[:2], *itertools.chain(*zip(x.shape[2:], factors)))
    return builders.reshaped(builders.broadcast(x, repeated, [0, 1, *range(2, len(repeated), 2)]), shape)


def _check_upsample(
    shape: Shape, x: Value, size: Any = None, scale_factor: Any = None, mode: str = "nearest", *rest: Any, **named: Any
) -> bool | Decline:
    # With other factors, eager's rounding of 1 / factor may pick a neighbour.
    factors = [estimate(new) / estimate(old) for new, old in zip(shape[2:], x.shape[2:])]
    is_exact = scale_factor is None or list(for_each_axis(scale_factor, len(factors))) == factors
    if mode != "nearest" or not is_exact or any(factor not in (1, 2, 4, 8, 16) for factor in factors):
        return Decline("it resamples only to the nearest pixel, by a power of two")
    return True


def _or_zeros(rule: Callable[..., Any], shapes: Sequence[Shape], x: Value, *options: Any, **named: Any) -> Any:
    if 0 in x.shape:
        return tuple(builders.filled(shape, constant(0, x.dtype)) for shape in shapes)
    return rule(shapes[0], x, *options, **named)


_FUNCTIONAL = "torch.nn.functional"
_RULES: dict[str, Callable[..., Any]] = {
    CONVOLUTION: convolution,
    CONVOLUTION_BACKWARD: convolution_backward,
    f"{_FUNCTIONAL}.interpolate": _upsample,
}
_CHECKS: dict[str, Callable[..., bool | Decline]] = {f"{_FUNCTIONAL}.interpolate": _check_upsample}
for _rank in (1, 2, 3):
    for _kind, _rule, _check in (("max", _max_pool, _check_pool), ("avg", _avg_pool, _check_avg_pool)):
        _RULES[f"{_FUNCTIONAL}.{_kind}_pool{_rank}d"] = functools.partial(_rule, _rank)
        _CHECKS[f"{_FUNCTIONAL}.{_kind}_pool{_rank}d"] = functools.partial(_check, _rank)

WINDOW_RULES = {id: functools.partial(_or_zeros, rule) for id, rule in _RULES.items()}
"""The rule of each of these operators, by the id of its symbol."""

RULES_FOR_PLANES = WINDOW_RULES | {CONVOLUTION: functools.partial(WINDOW_RULES[CONVOLUTION], prefers_planes=True)}
"""The same, for a region that has to give its images with the channels first."""
