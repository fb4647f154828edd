"""What this package contributes to Thunder."""

from thunder_core import Executor, hookimpl
from thunder_triton.executor import triton_executor

THUNDER_HOOK_VERSION = 1


@hookimpl
def thunder_executors() -> list[Executor]:
    return [triton_executor]
