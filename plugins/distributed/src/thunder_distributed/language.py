"""Tells the frontend how to trace `torch.distributed` and this package."""

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from thunder_core import Language
from thunder_distributed import private, stand_ins, torch_parallel
from thunder_distributed.collectives import prims
from thunder_distributed.collectives.communication import reduction_name
from thunder_distributed.collectives.groups import resolve_group
from thunder_distributed.data_parallel import forward
from thunder_distributed.data_parallel.plan import Plan

language = Language(
    "distributed",
    functions={
        recorder: recorder for recorder in (*stand_ins.RECORDERS, torch_parallel.require_that_no_rank_falls_back)
    },
    symbols={symbol.id: symbol for symbol in (*prims.ADJOINTS, prims.wait)},
    stand_ins=stand_ins.STAND_INS | torch_parallel.STAND_INS | {forward.run_forward: forward.trace_forward},
    queries=(
        resolve_group,
        reduction_name,
        private.group_named,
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
    handles=(dist.ProcessGroup, dist.ReduceOp.RedOpType, DeviceMesh, Plan),
    values=private.PLACEMENTS,
)
