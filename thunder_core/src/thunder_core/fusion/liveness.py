"""How much memory is live at each step of a schedule, at the sizes that were traced."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from thunder_core.ir.proxies import Proxy, Storage, size_in_bytes
from thunder_core.ir.symbol import tensors_among

__all__ = ["Liveness", "Step"]


class Step(NamedTuple):
    """A line or a fusion."""

    reads: Iterable[Proxy]
    makes: Iterable[Proxy]


class Liveness:
    """The bytes that are live before each step of a schedule.

    A tensor is freed after its last use, unless it is `kept`. Of the inputs, only the `owned` ones count.
    """

    def __init__(self, steps: Sequence[Step], owned: Iterable[Proxy], kept: Collection[Storage]) -> None:
        sizes: dict[Storage, int] = collections.defaultdict(int)
        for tensor in tensors_among(owned):
            sizes[tensor.storage] = max(sizes[tensor.storage], size_in_bytes(tensor))
        initial = sum(sizes.values())
        last_use = dict.fromkeys(sizes, 0)
        self.allocated: list[dict[Storage, int]] = []  # by each step
        for number, (reads, makes) in enumerate(steps):
            last_use.update((tensor.storage, number) for tensor in tensors_among(reads))
            self.allocated.append(
                {t.storage: size_in_bytes(t) for t in tensors_among(makes) if t.storage not in last_use}
            )
            sizes.update(self.allocated[-1])
            last_use.update(dict.fromkeys(self.allocated[-1], number))
        changes = [sum(new.values()) for new in self.allocated]
        for storage, size in sizes.items():
            if storage not in kept and steps:
                changes[last_use[storage]] -= size
        self.before = list(itertools.accumulate(changes, initial=initial))  # each step, and after the last

    @property
    def peak(self) -> int:
        return max((live + sum(new.values()) for live, new in zip(self.before, self.allocated)), default=0)


def cuts_within_peak(eager: Liveness, in_memory: Collection[Storage]) -> list[int]:
    """Where to cut a program so that no piece, in whatever order it runs, needs more than the eager peak.

    Only tensors that are `in_memory` count, since fusion removes the others. A cut goes where least is live.
    """
    cuts = []
    peak = eager.peak
    needed = eager.before[0]
    quietest = 0
    has_allocated = False
    for number, new in enumerate(eager.allocated):
        if eager.before[number] <= eager.before[quietest]:
            quietest = number
        if size := sum(size for storage, size in new.items() if storage in in_memory):
            if has_allocated and needed + size > peak:
                cuts.append(quietest)
                needed = eager.before[quietest]
            needed = needed + size
            quietest = number + 1
            has_allocated = True
    return cuts
