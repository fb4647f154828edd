"""`prims.uniform_philox` in integer arithmetic.

nvFuser's own generator has another stream, and takes its seed from the host. This primitive must give the same bits
in every executor, since another one may compute them again in backward.
"""

from __future__ import annotations

import torch

from thunder_nvfuser.program import Builder, Value

_WORD = 2**32
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_ROUNDS = 10


def uniform(builder: Builder, positions: Value, seed: Value) -> Value:
    """A float in [0, 1) for each position. Both operands are int64 tensors of one shape, and so is each 32-bit word."""
    op = builder.pointwise

    def low(value: Value) -> Value:
        return op("bitwise_and", value, _WORD - 1)

    def multiplied(word: Value, multiplier: int) -> tuple[Value, Value]:
        product = op("mul", word, multiplier - _WORD)  # the whole multiplier would overflow an int64
        return low(product), op("add", op("bitwise_right_shift", product, 32), word)

    c0 = low(positions)
    c1 = op("bitwise_right_shift", positions, 32)
    c2 = c3 = op("bitwise_and", positions, 0)
    k0 = low(seed)
    k1 = low(op("bitwise_right_shift", seed, 32))
    for _ in range(_ROUNDS):
        (low0, high0) = multiplied(c0, _MULTIPLIERS[0])
        (low1, high1) = multiplied(c2, _MULTIPLIERS[1])
        c0 = op("bitwise_xor", op("bitwise_xor", high1, c1), k0)
        c2 = op("bitwise_xor", op("bitwise_xor", high0, c3), k1)
        c1 = low1
        c3 = low0
        k0 = low(op("add", k0, _KEY_STEPS[0]))
        k1 = low(op("add", k1, _KEY_STEPS[1]))
    return op("mul", builder.cast(op("bitwise_right_shift", c0, 8), torch.float32), 2.0**-24)
