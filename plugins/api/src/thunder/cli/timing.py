"""Times several ways to run one step, in turns, so that a noisy machine slows them alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch

_SECONDS_PER_TURN = 0.05


def seconds(step: Callable[[], object], repeats: int = 1) -> float:
    """The mean time of one call of `step`, including the GPU's work."""
    started = time.perf_counter()
    for _ in range(repeats):
        step()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - started) / repeats


def median_seconds(steps: dict[str, Callable[[], object]], rounds: int = 9) -> dict[str, float]:
    """Each step's median time over several rounds."""
    repeats = {name: max(1, int(_SECONDS_PER_TURN / seconds(step, 2))) for name, step in steps.items()}
    turns = [{name: seconds(step, repeats[name]) for name, step in steps.items()} for _ in range(rounds)]
    return {name: statistics.median(times[name] for times in turns) for name in steps}


def largest_error(actual: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """The largest difference, relative to the largest expected value: some gradients are zero but for rounding."""
    pairs = [
        (got.detach().double(), want.detach().double())
        for got, want in zip(actual, expected, strict=True)
        if want.numel()
    ]
    scale = max((want.nan_to_num(0, 0, 0).abs().max().item() for _, want in pairs), default=0.0) or 1.0
    errors = ((got - want).abs().masked_fill((got == want) | (got.isnan() & want.isnan()), 0) for got, want in pairs)
    return max((error.nan_to_num(torch.inf).max().item() for error in errors), default=0.0) / scale
