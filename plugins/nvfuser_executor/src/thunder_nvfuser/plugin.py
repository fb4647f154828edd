"""What this package contributes to Thunder."""

from thunder_core import Executor, hookimpl
from thunder_nvfuser.executor import nvfuser_executor

THUNDER_HOOK_VERSION = 1


@hookimpl
def thunder_executors() -> list[Executor]:
    return [nvfuser_executor]
