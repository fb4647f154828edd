"""What an executor's author needs."""

from thunder_core import (
    FUEL_LEVEL,
    Decline,
    Executor,
    FusionExecutor,
    FusionSpec,
    KernelExecutor,
    KernelSpec,
    OperatorExecutor,
    Region,
)
from thunder_core.executors.ranking import (
    add_always_executor,
    add_default_executor,
    add_executor_lists,
    deregister_executor,
    get_all_executors,
    get_always_executors,
    get_default_executors,
    get_executor,
    register_executor,
    resolve_executors,
)

__all__ = [
    "FUEL_LEVEL",
    "Decline",
    "Executor",
    "FusionExecutor",
    "FusionSpec",
    "KernelExecutor",
    "KernelSpec",
    "OperatorExecutor",
    "Region",
    "add_always_executor",
    "add_default_executor",
    "add_executor_lists",
    "deregister_executor",
    "get_all_executors",
    "get_always_executors",
    "get_default_executors",
    "get_executor",
    "register_executor",
    "resolve_executors",
]
