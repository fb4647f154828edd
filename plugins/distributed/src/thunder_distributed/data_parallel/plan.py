"""The plan of one data-parallel module: which collectives a call makes, and in what order.

It follows from the module's parameters alone, never from a trace. So ranks stay in step when they take different
branches, compile at different moments, or fall back to Python alone.
"""

from __future__ import annotations

import collections
import copy
import enum
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.distributed import ProcessGroup

from thunder_distributed import private
from thunder_distributed.collectives import prims
from thunder_distributed.data_parallel import local_gradients
from thunder_distributed.data_parallel.buckets import Bucket, Grads, ShardedBucket, fill_buckets
from thunder_distributed.sharding import shardings_in

__all__ = ["FSDPType"]


class FSDPType(enum.Enum):
    """Whether `fsdp` keeps whole parameters from forward until backward."""

    ZERO2 = enum.auto()  # backward uses the parameters that forward gathered
    ZERO3 = enum.auto()  # backward gathers them again


class Plan:
    """The parameters of a data-parallel module, and the buckets in which they are communicated.

    `strategy` is `None` where every rank has whole parameters. `places` are where the modules keep `parameters`, and
    `holders` says which one is in each place. A tied parameter has several places.
    """

    def __init__(
        self, module: torch.nn.Module, group: ProcessGroup, strategy: FSDPType | None, capacity: float
    ) -> None:
        self.module = module
        self.group = group
        self.strategy = strategy
        self.capacity = capacity
        self.names = tuple(name for name, _ in module.named_parameters())
        self.parameters = tuple(module.parameters())
        tables = map(private.parameters_of, module.modules())
        self.places = tuple((table, name) for table in tables for name in table if table[name] is not None)
        positions = {parameter: index for index, parameter in enumerate(self.parameters)}
        self.holders = tuple(positions[table[name]] for table, name in self.places)
        shardings = shardings_in(module) if strategy else {}
        self.shardings = tuple(map(shardings.get, self.parameters))
        self.holds_whole_parameters = False
        self.unreduced: set[int] = set()  # the parameters for which `no_sync` may have left a local gradient
        self._buckets: dict[Any, list[Any]] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Plan:
        """A copy has the same group and no gradients, and its buckets are made again."""
        twin = memo[id(self)] = object.__new__(Plan)
        memo[id(self.group)] = self.group
        vars(twin).update(copy.deepcopy(vars(self) | {"unreduced": set(), "_buckets": {}}, memo))
        return twin

    @property
    def trainable(self) -> tuple[int, ...]:
        """The positions of the parameters that require grad."""
        return tuple(index for index, parameter in enumerate(self.parameters) if parameter.requires_grad)

    def full_shape(self, index: int) -> tuple[int, ...]:
        """The shape of a parameter before sharding."""
        sharding = self.shardings[index]
        return tuple(self.parameters[index].shape) if sharding is None else sharding.shape

    def _tied(self) -> set[int]:
        return {index for index, count in collections.Counter(self.holders).items() if count > 1}

    def _bucketed(self, members: Sequence[int]) -> list[Any]:
        """Fill buckets with these parameters.

        A tied one is needed at two distant times, so it gets a bucket of its own.
        """
        kinds: dict[int, Any] = {i: (self.parameters[i].dtype, self.parameters[i].device) for i in members}
        key = tuple(kinds.items())
        if key not in self._buckets:
            kinds |= {index: index for index in self._tied() if index in kinds and self.strategy}
            sizes = [math.prod(self.full_shape(index)) * p.itemsize for index, p in enumerate(self.parameters)]
            self._buckets[key] = list(map(self._bucket, fill_buckets(kinds, sizes, self.capacity)))
        return self._buckets[key]

    def _bucket(self, members: list[int]) -> Bucket:
        parameters = [self.parameters[index] for index in members]
        if self.strategy is None:
            return Bucket(members, parameters, self.group)
        return ShardedBucket(members, parameters, self.group, [self.shardings[index] for index in members])

    def reductions(self, members: Sequence[int]) -> list[Bucket]:
        """The buckets for these gradients, last parameter first: about the order in which backward makes them."""
        return self._bucketed(members[::-1])

    def gathers(self, for_backward: bool = False) -> list[ShardedBucket]:
        """The buckets of all parameters, in the order in which they are gathered."""
        buckets = self._bucketed(range(len(self.parameters)))
        tied = self._tied()
        if for_backward:  # a tied embedding is also the last layer
            return sorted(buckets, key=lambda bucket: (tied.isdisjoint(bucket.members), -bucket.members[0]))
        return buckets

    def start_gather(self, packed: Any) -> Any:
        """Start gathering a packed row, which may be a tensor or a proxy. Gives a future of every rank's row."""
        return prims.all_gather(packed, self.group, True)

    def unshard(self, shards: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Gather the whole parameters."""
        whole: dict[int, torch.Tensor] = {}
        for bucket in self.gathers():
            future = self.start_gather(bucket.pack_shards([shards[index] for index in bucket.members]))
            whole.update(zip(bucket.members, bucket.unpack_parameters(future.wait())))
        return [whole[index] for index in range(len(shards))]

    def reduce(self, members: Sequence[int], grads: Grads) -> list[torch.Tensor | None]:
        """The mean over the ranks of each gradient, or this rank's shard of it."""
        local = dict(zip(members, grads))
        reduced: dict[int, torch.Tensor | None] = {}
        started = [
            (bucket, bucket.start_reduction(self.pack_gradients(bucket, [local[index] for index in bucket.members])))
            for bucket in self.reductions(members)
        ]
        for bucket, future in started:
            maybe_missing = [position for position, index in enumerate(bucket.members) if local[index] is None]
            reduced.update(zip(bucket.members, bucket.unpack_gradients(future.wait(), maybe_missing)))
        return [reduced[index] for index in members]

    def pack_gradients(self, bucket: Bucket, grads: Grads) -> torch.Tensor:
        """Pack a bucket's gradients, together with what `no_sync` has left of them."""
        if self.unreduced:
            grads = [sum_of(self._take_unreduced(index), grad) for index, grad in zip(bucket.members, grads)]
        return bucket.pack_gradients(grads)

    def _take_unreduced(self, index: int) -> torch.Tensor | None:
        """Remove and return the gradient that `no_sync` has left, if the running backward adds its result to `grad`."""
        parameter = self.parameters[index]
        if index not in self.unreduced or (private.is_in_backward() and not private.will_accumulate(parameter)):
            return None
        self.unreduced.remove(index)
        if self.strategy is not None:
            return local_gradients.take(parameter)
        grad = parameter.grad
        parameter.grad = None
        return grad

    def keep_gradients(self, members: Iterable[int], grads: Grads) -> None:
        """Add whole gradients up on this rank."""
        for index, grad in zip(members, grads):
            if private.will_accumulate(self.parameters[index]):
                self.unreduced.add(index)
                if grad is not None:
                    local_gradients.keep(self.parameters[index], grad)

    @torch.no_grad()
    def reduce_unreduced(self) -> None:
        """Reduce the gradients that `no_sync` has left into each `grad`."""
        members = [index for index in self.trainable if index in self.unreduced]
        for index, grad in zip(members, self.reduce(members, [None] * len(members))):
            self.parameters[index].grad = sum_of(self.parameters[index].grad, grad)
        self.unreduced.clear()


def sum_of(first: torch.Tensor | None, second: torch.Tensor | None) -> torch.Tensor | None:
    """Add two gradients, either of which may be `None`."""
    return second if first is None else first if second is None else first + second
