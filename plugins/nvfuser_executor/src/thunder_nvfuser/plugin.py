"""What this package contributes to Thunder."""

from thunder_core import Executor, Option, Transform, hookimpl
from thunder_nvfuser.attention import nvfuser_attention
from thunder_nvfuser.executor import nvfuser_executor
from thunder_nvfuser.options import OPTIONS

THUNDER_HOOK_VERSION = 1


@hookimpl
def thunder_executors() -> list[Executor]:
    return [nvfuser_executor]


@hookimpl
def thunder_transforms() -> list[Transform]:
    return [nvfuser_attention]


@hookimpl
def thunder_options() -> list[Option]:
    return OPTIONS
