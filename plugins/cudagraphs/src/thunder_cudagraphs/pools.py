"""The memory that graphs share, and the rule by which they can.

A graph's buffers and temporaries are scratch memory: it gives them back to the pool when its capture ends. So graphs
replay in any order, and together cost as much as the largest.

Only a graph's *static outputs* outlive a replay, such as the tensors that forward saves. A graph avoids the static
outputs that were allocated while it was captured, and may overwrite any others. So it is replayed only while no others
are in use.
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


class StaticOutputs:
    """The results that one graph leaves where it writes them. They are in use while anyone holds one of them."""

    def __init__(self, results: Sequence[Tensor], recording: device.Recording) -> None:
        self.allocations: Sequence[Tensor] | None = results  # while the allocator knows that the memory is taken
        self._tensors = [unowned(result) for result in results]
        self._storages = [tensor.untyped_storage() for tensor in self._tensors]
        for storage in self._storages:
            vars(storage)["recording"] = recording  # whoever holds it may outlive the jitted function
        self.addresses = {storage.data_ptr() for storage in self._storages}
        self._own_uses = [(key, private.count_users(key)) for key in map(private.storage_id, self._storages)]

    def tensors(self) -> list[Tensor]:
        """New aliases of the results, by which their use is counted."""
        return [tensor.detach() for tensor in self._tensors]

    def is_in_use(self) -> bool:
        """Whether anyone holds one of those aliases."""
        return any(private.count_users(key) > own for key, own in self._own_uses)


class Pool:
    """A memory pool that captures share. It lives as long as one of its graphs does."""

    def __init__(self) -> None:
        self.handle = device.new_pool()
        self.is_open = True  # to further captures
        self._first: device.Recording | None = None  # keeps the handle valid
        self._handed_out: set[StaticOutputs] = set()
        self._allocated: list[StaticOutputs] = []

    def outputs_in_use(self) -> set[StaticOutputs]:
        """The static outputs that someone still holds."""
        if self._handed_out:
            self._handed_out = {outputs for outputs in self._handed_out if outputs.is_in_use()}
        return self._handed_out

    def can_capture(self) -> bool:
        """Whether a new graph could avoid all outputs in use.

        It cannot avoid those that the allocator takes to be free.
        """
        return self.is_open and all(outputs.allocations is not None for outputs in self.outputs_in_use())

    def make_room(self) -> frozenset[StaticOutputs]:
        """Give the memory of unused outputs to the next capture, and return the outputs that it will avoid."""
        in_use = self.outputs_in_use()
        for outputs in self._allocated:
            if outputs not in in_use:
                outputs.allocations = None
        self._allocated = list(in_use)
        return frozenset(in_use)

    def add(self, recording: device.Recording, outputs: StaticOutputs | None) -> None:
        """Note a new graph, and its static outputs."""
        self._first = self._first or recording
        if outputs is not None:
            self._allocated.append(outputs)

    def hand_out(self, outputs: StaticOutputs) -> list[Tensor]:
        """Give a caller a graph's static outputs, and note that they are in use."""
        tensors = outputs.tensors()
        self._handed_out.add(outputs)
        return tensors


class StreamPools:
    """The pools of the graphs that replay on one stream. Graphs on other streams may run at the same time.

    There is usually one. Another is made if a graph must be captured while outputs are in use whose memory the first
    has given to a later capture.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()  # scratch memory is one call's at a time
        self._pools: list[weakref.ref[Pool]] = []

    def _living(self) -> list[Pool]:
        return [pool for reference in self._pools if (pool := reference()) is not None]

    def pool_for_capture(self) -> Pool | None:
        """A pool that can take another capture, or `None` if there are too many already."""
        pools = self._living()
        pool = next((pool for pool in pools if pool.can_capture()), None)
        if pool is None and sum(pool.is_open for pool in pools) < MAX_POOLS:
            pool = Pool()
            self._pools = [weakref.ref(each) for each in (*pools, pool)]
        return pool

    def addresses_in_use(self) -> set[int]:
        """The addresses of the static outputs that are in use."""
        return {
            address for pool in self._living() for outputs in pool.outputs_in_use() for address in outputs.addresses
        }


_by_stream: dict[tuple[torch.device, Hashable], StreamPools] = {}


def pools_of(where: torch.device, stream: Hashable) -> StreamPools:
    """The pools of one stream."""
    return _by_stream.get((where, stream)) or _by_stream.setdefault((where, stream), StreamPools())
