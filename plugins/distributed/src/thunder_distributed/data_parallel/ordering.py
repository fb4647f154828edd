"""The order in which a ZeRO-3 backward pass mixes its gathers and its reductions.

Each kind has its order from the plan. How they mix depends on the trace, which may differ between ranks, and a group
needs one order on all. So each rank says how many gathers it has to start before each reduction, and all wait for the
largest number. Any rank can: a gather may always start early.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence

import torch

from thunder_distributed.collectives.communication import Future, start_all_gather
from thunder_distributed.data_parallel.buckets import Bucket
from thunder_distributed.data_parallel.plan import Plan


class Order:
    """Starts the gathers and the reductions of one backward pass in the order that the ranks agree on.

    `needs` has, for each reduction, how many gathers this rank starts before it. Making an `Order` starts a collective.
    """

    def __init__(self, plan: Plan, needs: Sequence[int]) -> None:
        self._plan, self._buckets = plan, plan.gathers(for_backward=True)
        self._proposals = propose(plan, needs)
        self._needs = None if self._proposals else collections.deque(needs)
        self._started = 0
        self._early: collections.deque[Future] = collections.deque()

    def start_gather(self, packed: torch.Tensor) -> Future:
        """Start the next gather, unless it has been started early."""
        return self._early.popleft() if self._early else self._start(packed)

    def start_reduction(self, packed: torch.Tensor, bucket: Bucket) -> Future:
        """Start a bucket's reduction, after all the gathers that any rank needs before it."""
        if self._needs is None:
            assert self._proposals is not None
            self._needs = collections.deque(self._proposals.wait().amax(0).tolist())
        for early in self._buckets[self._started : self._needs.popleft()]:
            self._early.append(self._start(early.pack_own_shards()))
        future: Future = bucket.start_reduction(packed)
        return future

    def _start(self, packed: torch.Tensor) -> Future:
        self._started += 1
        return start_all_gather(packed, self._plan.group, 0)


def propose(plan: Plan, needs: Sequence[int]) -> Future | None:
    """Start gathering every rank's `needs`, unless only one order is possible. The first gather always comes first."""
    if len(plan.gathers()) < 2 or not needs:
        return None
    return start_all_gather(torch.tensor([needs], dtype=torch.int32, device=plan.parameters[0].device), plan.group, 0)
