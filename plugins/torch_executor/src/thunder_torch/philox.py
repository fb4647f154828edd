"""Philox4x32-10 in tensor operators. It is slow, and runs only where a fusion's random numbers must be repeated."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

_MASK = 0xFFFFFFFF
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def _halves(value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return value & _MASK, (value >> 32) & _MASK


def first_word(counter: torch.Tensor, seed: torch.Tensor) -> torch.Tensor:
    """The first of Philox's four outputs, for each counter.

    Words are held in int64, whose multiplication wraps around to the bits of the unsigned result.
    """
    c0, c1 = _halves(counter)
    c2 = c3 = torch.zeros_like(counter)
    k0, k1 = _halves(seed)
    for _ in range(10):
        low0, high0 = _halves(c0 * _MULTIPLIERS[0])
        low1, high1 = _halves(c2 * _MULTIPLIERS[1])
        c0 = high1 ^ c1 ^ k0
        c1 = low1
        c2 = high0 ^ c3 ^ k1
        c3 = low0
        k0 = (k0 + _KEY_STEPS[0]) & _MASK
        k1 = (k1 + _KEY_STEPS[1]) & _MASK
    return c0


def uniform_philox(shape: Sequence[int], seed: torch.Tensor) -> torch.Tensor:
    """Run the primitive `uniform_philox`."""
    words = first_word(torch.arange(math.prod(shape), device=seed.device), seed)
    return ((words >> 8).float() * 2.0**-24).reshape(shape)
