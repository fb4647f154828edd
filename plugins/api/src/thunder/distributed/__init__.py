"""Training on several processes. It needs the package `thunder-distributed`."""

import importlib.util

if importlib.util.find_spec("thunder_distributed") is None:
    raise ImportError("thunder.distributed needs the package thunder-distributed, which is not installed")

from thunder.distributed import prims
from thunder_distributed.accumulation import get_skip_data_parallel_grad_sync
from thunder_distributed.checkpoints import load_checkpoint, save_checkpoint
from thunder_distributed.clipping import clip_grad_norm_
from thunder_distributed.data_parallel import ddp, fsdp
from thunder_distributed.plan import FSDPType
from thunder_distributed.state_dicts import (
    full_state_dict,
    load_full_state_dict,
    load_sharded_state_dict,
    sharded_state_dict,
)
from thunder_distributed.tensor_parallel import column_parallel, row_parallel

__all__ = [
    "FSDPType", "clip_grad_norm_", "column_parallel", "ddp", "fsdp", "full_state_dict",
    "get_skip_data_parallel_grad_sync", "load_checkpoint", "load_full_state_dict", "load_sharded_state_dict", "prims",
    "row_parallel", "save_checkpoint", "sharded_state_dict",
]  # fmt: skip
