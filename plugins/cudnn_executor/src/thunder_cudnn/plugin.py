"""What this package contributes to Thunder."""

from thunder_core import Executor, hookimpl
from thunder_cudnn.executor import cudnn_ex

THUNDER_HOOK_VERSION = 1


@hookimpl
def thunder_executors() -> list[Executor]:
    return [cudnn_ex]
