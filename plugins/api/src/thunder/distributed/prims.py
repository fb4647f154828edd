"""The collectives as primitives."""

from thunder_distributed.collectives.prims import (
    DistributedReduceOps,
    FutureProxy,
    all_gather,
    all_reduce,
    broadcast,
    reduce_scatter,
    wait,
)

__all__ = ["DistributedReduceOps", "FutureProxy", "all_gather", "all_reduce", "broadcast", "reduce_scatter", "wait"]
