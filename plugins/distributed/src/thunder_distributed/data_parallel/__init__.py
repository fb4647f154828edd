"""`ddp` and `fsdp`: the plan of collectives for a module, and the transforms that put it into traces."""
