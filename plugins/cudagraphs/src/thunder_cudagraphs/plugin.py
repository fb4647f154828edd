"""What this package contributes to Thunder."""

from thunder_core import Executor, Transform, hookimpl
from thunder_cudagraphs.regions import cudagraphs, cudagraphs_executor

THUNDER_HOOK_VERSION = 1


@hookimpl
def thunder_executors() -> list[Executor]:
    return [cudagraphs_executor]


@hookimpl
def thunder_transforms() -> list[Transform]:
    return [cudagraphs]
