"""Contributes the executors that are always on."""

from collections.abc import Callable
from typing import Any

from thunder_core import Executor, hookimpl
from thunder_torch.evaluation import evaluate
from thunder_torch.executors import python_executor, torch_executor


@hookimpl
def thunder_executors() -> list[Executor]:
    return [torch_executor, python_executor]


@hookimpl
def thunder_evaluators() -> list[Callable[..., Any]]:
    return [evaluate]
