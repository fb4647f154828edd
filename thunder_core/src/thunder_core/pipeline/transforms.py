"""Transforms, and the order in which they run."""

from __future__ import annotations

import graphlib
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from thunder_core.executors.base import Executor
from thunder_core.ir.trace import Trace

STAGES = (
    "early",  # prologue, computation and epilogue, as acquired
    "functionalize",
    "additional",  # the pure computation
    "autodiff",
    "joint",  # forward and backward in one trace, before the split
    "passes",  # from here on, forward and backward separately
    "finishing",  # after the executors have claimed every line
    "late",
)


class Transform:
    """A function from a trace to a new trace, with its place in the pipeline.

    `after` and `before` name other transforms of the same stage. Those that are not installed are ignored.
    """

    stage: str = "additional"
    after: Sequence[str] = ()
    before: Sequence[str] = ()

    @property
    def name(self) -> str:
        return getattr(self, "_name", type(self).__name__)

    @name.setter
    def name(self, name: str) -> None:
        self._name = name

    def transform_trace(self, trace: Trace, *, executors_list: Sequence[Executor] = ()) -> Trace:
        return trace

    def transform_traces(
        self, prologue: Trace, computation: Trace, epilogue: Trace | None, *, executors_list: Sequence[Executor] = ()
    ) -> tuple[Trace, Trace, Trace | None]:
        """What the early stage calls."""
        return prologue, self.transform_trace(computation, executors_list=executors_list), epilogue

    def __repr__(self) -> str:
        return f"<transform {self.name}>"


class EarlyTransform(Transform):
    stage = "early"


class AdditionalTransform(Transform):
    stage = "additional"


class PostOptimizationTransform(Transform):
    stage = "late"


class FunctionTransform(Transform):
    """A plain function as a transform. It can still be called."""

    def __init__(
        self, function: Callable[..., Any], stage: str, after: Sequence[str] = (), before: Sequence[str] = ()
    ) -> None:
        self.function = function
        self.stage = stage
        self.after = after
        self.before = before
        self.name = getattr(function, "__name__", type(function).__name__)
        self.__doc__ = function.__doc__
        self._takes_executors = _takes_keyword(function, "executors_list")

    def __call__(self, *traces: Any, **options: Any) -> Any:
        return self.function(*traces, **options)

    def _call(self, *traces: Any, executors_list: Sequence[Executor]) -> Any:
        options = {"executors_list": executors_list} if self._takes_executors else {}
        return self.function(*traces, **options)

    def transform_trace(self, trace: Trace, *, executors_list: Sequence[Executor] = ()) -> Any:
        return self._call(trace, executors_list=executors_list)

    def transform_traces(self, *traces: Any, executors_list: Sequence[Executor] = ()) -> Any:
        return self._call(*traces, executors_list=executors_list)


def _takes_keyword(function: Callable[..., Any], name: str) -> bool:
    """A decorator's `**kwargs` are passed on, so then what it wraps decides."""
    for follows_wrappers in (False, True):
        try:
            parameters = inspect.signature(function, follow_wrapped=follows_wrappers).parameters
        except (TypeError, ValueError):
            return False
        if name in parameters:
            return True
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return False
    return True


def transform(
    *, stage: str, after: Sequence[str] = (), before: Sequence[str] = ()
) -> Callable[[Callable[..., Any]], FunctionTransform]:
    return lambda function: FunctionTransform(function, stage, after, before)


def schedule(transforms: Iterable[tuple[str, Transform]]) -> dict[str, list[Transform]]:
    """Each stage's transforms in an order that meets their constraints, and is otherwise the order given."""
    stages: dict[str, list[Transform]] = {stage: [] for stage in STAGES}
    for stage, member in transforms:
        if stage not in stages:
            raise ValueError(f"The transform {member.name} names the stage {stage!r}. There are: {', '.join(STAGES)}")
        stages[stage].append(member)
    return {stage: _ordered(members) for stage, members in stages.items()}


def _ordered(members: list[Transform]) -> list[Transform]:
    graph = {
        index: [i for i, other in enumerate(members) if other.name in member.after or member.name in other.before]
        for index, member in enumerate(members)
    }
    sorter = graphlib.TopologicalSorter(graph)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = " -> ".join(members[index].name for index in error.args[1])
        raise ValueError(f"These transforms must each run before the next, which is impossible: {cycle}") from None
    ordered: list[Transform] = []
    ready: list[int] = []
    while sorter.is_active():
        ready = sorted([*ready, *sorter.get_ready()])
        ordered.append(members[ready[0]])
        sorter.done(ready.pop(0))
    return ordered
