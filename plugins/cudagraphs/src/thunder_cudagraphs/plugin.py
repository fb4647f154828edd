"""What this package contributes to Thunder."""

from thunder_core import Executor, Option, Transform, hookimpl
from thunder_cudagraphs.executor import cudagraphs_executor
from thunder_cudagraphs.regions import cudagraphs
from thunder_cudagraphs.scalars import device_scalars

THUNDER_HOOK_VERSION = 1


@hookimpl
def thunder_executors() -> list[Executor]:
    return [cudagraphs_executor]


@hookimpl
def thunder_transforms() -> list[Transform]:
    return [device_scalars, cudagraphs]


@hookimpl
def thunder_options() -> list[Option]:
    return [Option("use_cudagraphs", "whether finished traces are replayed as CUDA graphs", bool)]
