"""Buckets: several parameters, or their gradients, in the one buffer of one collective.

A bucket of gradients ends in a flag for each, which says whether it exists. So a parameter that no rank has used
keeps `grad=None`, as in one process, at the price of no further collective.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed import ProcessGroup

from thunder_distributed.collectives import prims
from thunder_distributed.sharding import Sharding

Grads = Sequence[torch.Tensor | None]


class Bucket:
    """A bucket of parameters that every rank has whole. `members` are their positions in the plan."""

    rows = 1

    def __init__(self, members: Sequence[int], parameters: Sequence[torch.Tensor], group: ProcessGroup) -> None:
        self.members, self.parameters, self.group = tuple(members), tuple(parameters), group
        self.ranks = group.size()
        self.widths = [parameter.numel() for parameter in parameters]

    @property
    def width(self) -> int:
        """The elements in a row of gradients."""
        return sum(self.widths) + len(self.members)

    def pack_gradients(self, grads: Grads) -> torch.Tensor:
        """Copy gradients into a new buffer, divided by the number of ranks so that their sum is the mean."""
        buffer = self.parameters[0].new_empty((self.rows, self.width))
        *slots, flags = buffer.split([*self.widths, len(self.members)], 1)
        flags.fill_(1)
        for position, (slot, grad) in enumerate(zip(slots, grads)):
            if grad is None:
                slot.zero_()
                flags[:, position] = 0
            else:
                self._store(position, grad.to_dense() if grad.is_sparse else grad, slot)
        return buffer

    def _store(self, position: int, grad: torch.Tensor, slot: torch.Tensor) -> None:
        torch.div(grad, self.ranks, out=slot.view(grad.shape))

    def start_reduction(self, packed: Any) -> Any:
        """Start reducing packed gradients, which may be a tensor or a proxy. Gives a future of one row."""
        return prims.all_reduce(packed, "sum", self.group, True, True)

    def unpack_gradients(self, row: torch.Tensor, maybe_missing: Sequence[int]) -> list[torch.Tensor | None]:
        """The gradients as views of a reduced row. One at a `maybe_missing` position is `None` if no rank had it."""
        *slots, flags = row[0].split([*self.widths, len(self.members)])
        grads: list[torch.Tensor | None] = [
            (slot if len(slot) == parameter.numel() else slot[: parameter.numel()]).view(parameter.shape)
            for slot, parameter in zip(slots, self.parameters)
        ]
        exists = flags.tolist() if maybe_missing else []  # reading them waits for the device
        for position in maybe_missing:
            if not exists[position]:
                grads[position] = None
        return grads


class ShardedBucket(Bucket):
    """A bucket with a row for each rank, which holds its shards and their padding. A 0-d parameter is in every row."""

    def __init__(
        self,
        members: Sequence[int],
        parameters: Sequence[torch.Tensor],
        group: ProcessGroup,
        shardings: Sequence[Sharding | None],
    ) -> None:
        super().__init__(members, parameters, group)
        self.rows = self.ranks
        self.shapes = [() if sharding is None else sharding.shape for sharding in shardings]
        # The axes before the sharded one have size 1, so each shard is a run of the whole's elements.
        self.widths = [1 if s is None else s.chunk * math.prod(s.shape[s.dim + 1 :]) for s in shardings]

    def _store(self, position: int, grad: torch.Tensor, slot: torch.Tensor) -> None:
        if grad.ndim and grad.numel() != slot.numel():
            grad = torch.nn.functional.pad(grad.reshape(-1), (0, slot.numel() - grad.numel()))
        torch.div(grad.reshape(slot.shape) if grad.ndim else grad.expand(slot.shape), self.ranks, out=slot)

    def start_reduction(self, packed: Any) -> Any:
        return prims.reduce_scatter(packed, "sum", self.group, True)

    def pack_shards(self, shards: Sequence[torch.Tensor]) -> torch.Tensor:
        """Copy this rank's shards into one padded row."""
        pieces = []
        for shard, width in zip(shards, self.widths):
            pieces.append(shard.reshape(-1))
            if shard.numel() < width:
                pieces.append(shard.new_zeros(width - shard.numel()))
        return torch.cat(pieces).unsqueeze(0)

    def pack_own_shards(self) -> torch.Tensor:
        """`pack_shards` for the shards that the module has now."""
        return self.pack_shards([shard.detach() for shard in self.parameters])

    def unpack_parameters(self, rows: torch.Tensor) -> list[torch.Tensor]:
        """The whole parameters from all ranks' rows. They are copies, so that each is freed after its own last use."""
        return [
            slot.clone(memory_format=torch.contiguous_format).view(-1)[: math.prod(shape)].view(shape)
            for slot, shape in zip(rows.split(self.widths, 1), self.shapes)
        ]


def fill_buckets(kinds: dict[int, Any], sizes: Sequence[int], capacity: float) -> list[list[int]]:
    """Group the keys of `kinds` in their order. Members of a bucket have one kind, and only one alone may overflow."""
    buckets: list[list[int]] = []
    filling: dict[Any, tuple[list[int], int]] = {}
    for index, kind in kinds.items():
        members, used = filling.get(kind, ([], 0))
        if not members or used + sizes[index] > capacity:
            members = []
            used = 0
            buckets.append(members)
        members.append(index)
        filling[kind] = members, used + sizes[index]
    return buckets
