"""Contributes the executors that are always on."""

from thunder_core import Executor, hookimpl
from thunder_torch.executors import python_executor, torch_executor


@hookimpl
def thunder_executors() -> list[Executor]:
    return [torch_executor, python_executor]
