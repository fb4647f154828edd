"""The memory that graphs share, and the rule by which they can.

A graph's buffers and temporaries are scratch memory: it gives them back to the pool when its capture ends. So graphs
replay in any order, and together cost as much as the largest.

Only what a graph *lends* outlives a replay, such as the tensors that forward saves. A graph keeps clear of the loans
that were allocated while it was captured, and may overwrite any other. So it is replayed only while no other is in use.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from thunder_cudagraphs import device, private
from thunder_cudagraphs.copying import unowned

MAX_POOLS = 4


class Loan:
    """The results that one graph leaves where it writes them. It is in use while anyone has one of them."""

    def __init__(self, results: Sequence[Tensor], recording: device.Recording) -> None:
        self.allocations: Sequence[Tensor] | None = results  # while the allocator knows that the memory is taken
        self._tensors = [unowned(result) for result in results]
        self._storages = [tensor.untyped_storage() for tensor in self._tensors]
        for storage in self._storages:
            vars(storage)["recording"] = recording  # a borrower may outlive the jitted function
        self.addresses = {storage.data_ptr() for storage in self._storages}
        self._own_uses = [(key, private.count_users(key)) for key in map(private.storage_id, self._storages)]

    def tensors(self) -> list[Tensor]:
        return [tensor.detach() for tensor in self._tensors]

    def is_in_use(self) -> bool:
        return any(private.count_users(key) > own for key, own in self._own_uses)


class Pool:
    """It lives as long as one of its graphs does."""

    def __init__(self) -> None:
        self.handle = device.new_pool()
        self.is_open = True  # to further captures
        self._first: device.Recording | None = None  # keeps the handle valid
        self._lent: set[Loan] = set()
        self._allocated: list[Loan] = []

    def loans_in_use(self) -> set[Loan]:
        if self._lent:
            self._lent = {loan for loan in self._lent if loan.is_in_use()}
        return self._lent

    def can_capture(self) -> bool:
        """A new graph could not keep clear of a loan that the allocator takes for free memory."""
        return self.is_open and all(loan.allocations is not None for loan in self.loans_in_use())

    def make_room(self) -> frozenset[Loan]:
        """Give the memory of idle loans to the next capture, and return the loans that it will keep clear of."""
        in_use = self.loans_in_use()
        for loan in self._allocated:
            if loan not in in_use:
                loan.allocations = None
        self._allocated = list(in_use)
        return frozenset(in_use)

    def add(self, recording: device.Recording, loan: Loan | None) -> None:
        self._first = self._first or recording
        if loan is not None:
            self._allocated.append(loan)

    def lend(self, loan: Loan) -> list[Tensor]:
        tensors = loan.tensors()
        self._lent.add(loan)
        return tensors


class StreamPools:
    """The pools of the graphs that replay on one stream. Graphs on other streams may run at the same time.

    There is one, unless a graph has had to be captured while a loan that the first had given up was in use again.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()  # scratch memory is one call's at a time
        self._pools: list[weakref.ref[Pool]] = []

    def _living(self) -> list[Pool]:
        return [pool for reference in self._pools if (pool := reference()) is not None]

    def pool_for_capture(self) -> Pool | None:
        pools = self._living()
        pool = next((pool for pool in pools if pool.can_capture()), None)
        if pool is None and sum(pool.is_open for pool in pools) < MAX_POOLS:
            pool = Pool()
            self._pools = [weakref.ref(each) for each in (*pools, pool)]
        return pool

    def lent_addresses(self) -> set[int]:
        """Those of the storages that are on loan."""
        return {address for pool in self._living() for loan in pool.loans_in_use() for address in loan.addresses}


_by_stream: dict[tuple[torch.device, Hashable], StreamPools] = {}


def pools_of(where: torch.device, stream: Hashable) -> StreamPools:
    return _by_stream.get((where, stream)) or _by_stream.setdefault((where, stream), StreamPools())
