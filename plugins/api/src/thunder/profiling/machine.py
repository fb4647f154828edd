"""Measures, once in a process, the bandwidth and the arithmetic that a device reaches."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable

import torch

from thunder_core.runtime.jit import jit

_STREAMED_BYTES = 128 << 20  # in each of two tensors, which is more than most caches hold
_LONG_ENOUGH = 0.01
_LARGEST_SIDE = 8192


def now() -> float:
    """The time, once the GPU has finished what it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds_of(work: Callable[[], object]) -> float:
    """How long one call takes."""
    started = now()
    work()
    return now() - started


def _best(work: Callable[[], object]) -> float:
    times = [seconds_of(work) for _ in range(4)]
    while sum(times) < 2 * _LONG_ENOUGH:  # on a busy machine, only some of many short runs go undisturbed
        times.append(seconds_of(work))
    return min(times)


@functools.cache
def bytes_per_second(device: torch.device, threads: int) -> float:
    """The rate of a large copy or a large sum, whichever is higher. `threads` is the number that PyTorch has now."""
    source, target = (torch.ones(_STREAMED_BYTES // 4, dtype=torch.float32, device=device) for _ in range(2))
    return _STREAMED_BYTES * max(2 / _best(lambda: target.copy_(source)), 1 / _best(source.sum))


@functools.cache
def flops_per_second(device: torch.device, dtype: torch.dtype, threads: int) -> float:
    """The best rate of a matmul. A narrow type has at least that of float32, which a kernel may compute in."""
    if not dtype.is_floating_point or dtype.itemsize < 2:
        return flops_per_second(device, torch.float32, threads)
    rate = flops_per_second(device, torch.float32, threads) if dtype.itemsize < 4 else 0.0
    side = 128
    seconds = 0.0
    while seconds < _LONG_ENOUGH and side <= _LARGEST_SIDE:
        matrix, result = (torch.ones(side, side, dtype=dtype, device=device) for _ in range(2))
        seconds = _best(functools.partial(torch.mm, matrix, matrix, out=result))
        rate = max(rate, 2 * side**3 / seconds)
        side *= 2
    return max(rate, _rate_of_a_fusion(dtype)) if device.type == "cpu" else rate


def _rate_of_a_fusion(dtype: torch.dtype) -> float:
    """On some processors PyTorch's library leaves the widest instructions unused, and a fused matmul is faster."""
    rows, inner, columns = 192, 256, 768
    left, right = (torch.ones(shape, dtype=dtype, device="cpu") for shape in ((rows, inner), (inner, columns)))
    product = functools.partial(jit(lambda left, right: (left @ right).relu(), fallback="eager"), left, right)
    product()
    return 2 * rows * inner * columns / _best(product)
