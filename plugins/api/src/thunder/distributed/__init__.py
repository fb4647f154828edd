"""Training on several processes. It needs the package `thunder-distributed`."""

import importlib.util

if importlib.util.find_spec("thunder_distributed") is None:
    raise ImportError("thunder.distributed needs the package thunder-distributed, which is not installed")

from thunder.distributed import prims
from thunder_distributed.checkpoints.saving import load_checkpoint, save_checkpoint
from thunder_distributed.checkpoints.state_dicts import (
    full_state_dict,
    load_full_state_dict,
    load_sharded_state_dict,
    sharded_state_dict,
)
from thunder_distributed.data_parallel.accumulation import get_skip_data_parallel_grad_sync
from thunder_distributed.data_parallel.clipping import clip_grad_norm_
from thunder_distributed.data_parallel.plan import FSDPType
from thunder_distributed.data_parallel.wrappers import ddp, fsdp
from thunder_distributed.tensor_parallel import column_parallel, row_parallel

__all__ = [
    "FSDPType", "clip_grad_norm_", "column_parallel", "ddp", "fsdp", "full_state_dict",
    "get_skip_data_parallel_grad_sync", "load_checkpoint", "load_full_state_dict", "load_sharded_state_dict", "prims",
    "row_parallel", "save_checkpoint", "sharded_state_dict",
]  # fmt: skip
