"""What this package contributes to Thunder."""

from thunder_core import Executor, hookimpl
from thunder_sdpa.executor import sdpa_ex

THUNDER_HOOK_VERSION = 1


@hookimpl
def thunder_executors() -> list[Executor]:
    return [sdpa_ex]
