"""Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"."""

from __future__ import annotations

from thunder_cpu.llvm.builder import Value

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_LOW = 0xFFFFFFFF


def uniform_philox(seed: Value, position: Value) -> Value:
    """A float in [0, 1) for each position, from the first word of Philox.

    The words stay in 64-bit lanes, where a widening multiply needs them. Their high halves are meaningless.
    """
    counter = [position, position >> 32, position.like(0), position.like(0)]
    key = [seed, seed >> 32]
    for _ in range(10):
        first, second = ((word & _LOW) * multiplier for word, multiplier in zip(counter[::2], _MULTIPLIERS))
        counter = [(second >> 32) ^ counter[1] ^ key[0], second, (first >> 32) ^ counter[3] ^ key[1], first]
        key = [word + step for word, step in zip(key, _KEY_STEPS)]
    return (counter[0].convert("trunc", "i32") >> 8).convert("sitofp", "float") * 2.0**-24
