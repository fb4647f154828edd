"""Tells the frontend how to trace `torch.distributed` and this package."""

import torch.distributed as dist

from thunder_core import Language
from thunder_distributed import stand_ins
from thunder_distributed.collectives import prims
from thunder_distributed.collectives.communication import reduction_name
from thunder_distributed.collectives.groups import resolve_group
from thunder_distributed.data_parallel import forward
from thunder_distributed.data_parallel.plan import Plan

language = Language(
    "distributed",
    functions={recorder: recorder for recorder in stand_ins.RECORDERS},
    symbols={symbol.id: symbol for symbol in (*prims.ADJOINTS, prims.wait)},
    stand_ins=stand_ins.STAND_INS | {forward.run_forward: forward.trace_forward},
    queries=(
        resolve_group,
        reduction_name,
        dist.is_available,
        dist.is_initialized,
        dist.get_rank,
        dist.get_world_size,
        dist.get_backend,
        dist.get_global_rank,
        dist.get_group_rank,
        vars(dist.ProcessGroup)["rank"],
        vars(dist.ProcessGroup)["size"],
    ),
    handles=(dist.ProcessGroup, dist.ReduceOp.RedOpType, Plan),
)
