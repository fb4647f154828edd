"""Transforms, and the order in which they run."""

from __future__ import annotations

import graphlib
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from thunder_core.config import suggestion
from thunder_core.errors import PluginWarning
from thunder_core.executors.base import Executor
from thunder_core.ir.trace import Trace
from thunder_core.options import CompileData

if TYPE_CHECKING:
    from thunder_core.pipeline.compilation import Compilation

__all__ = ["own_transforms"]

STAGES = (
    "early",  # prologue, computation and epilogue, as acquired
    "functionalize",
    "additional",  # the pure computation
    "autodiff",
    "passes",  # from here on, forward and backward separately
    "finishing",  # after the executors have claimed every line
    "late",
)
_STAGE_OF_OPTION = {
    "early_transforms": "early",
    "additional_transforms": "additional",
    "transforms": None,  # each at the stage that it names
    "post_optimization_transforms": "late",
}

Position = Literal["first", "middle", "last"]
_RANKS = {"first": 0, "middle": 1, "last": 2}


class Transform:
    """A function from a trace to a new trace, with its place in the pipeline.

    `position` is its rough place in its stage. `after` and `before` name other transforms there, and come first.
    """

    stage: str = "additional"
    position: Position = "middle"
    after: Sequence[str] = ()
    before: Sequence[str] = ()
    inner_stages: Sequence[str] = ()  # further stages, which this transform runs itself
    takes_imperative: bool = False  # whether, in the stage "passes", it is also right for an imperative trace

    @property
    def name(self) -> str:
        return getattr(self, "_name", type(self).__name__)

    @name.setter
    def name(self, name: str) -> None:
        self._name = name

    def transform_trace(self, trace: Trace, *, executors_list: Sequence[Executor] = ()) -> Trace:
        """The new trace, or `trace` itself if there is nothing to do."""
        return trace

    def transform_traces(
        self, prologue: Trace, computation: Trace, epilogue: Trace | None, *, executors_list: Sequence[Executor] = ()
    ) -> tuple[Trace, Trace, Trace | None]:
        """What the early stage calls."""
        return prologue, self.transform_trace(computation, executors_list=executors_list), epilogue

    def apply(self, trace: Trace, compilation: Compilation) -> Trace:
        """What the other stages call. Override it in place of `transform_trace` to be given the compilation."""
        return self.transform_trace(trace, executors_list=compilation.executors)

    def cache_key(self) -> Any:
        """What its result depends on besides the trace, the options and its plugin's source, as data for JSON.

        It may raise `CannotSave`.
        """
        return None

    def applies_to(self, trace: Trace, stage: str) -> bool:
        return stage != "passes" or self.takes_imperative or not trace.is_imperative

    def __repr__(self) -> str:
        return f"<transform {self.name}>"


class FunctionTransform(Transform):
    """A plain function as a transform. It can still be called."""

    def __init__(self, function: Callable[..., Any], stage: str, **place: Any) -> None:
        self.function = function
        self.stage = stage
        vars(self).update(place)
        self.name = getattr(function, "__name__", type(function).__name__)
        self.__doc__ = function.__doc__
        self._takes_executors = _takes_keyword(function, "executors_list")
        self._takes_compilation = "compilation" in _parameters(function, follows_wrappers=True)

    def __call__(self, *traces: Any, **options: Any) -> Any:
        return self.function(*traces, **options)

    def _call(self, *traces: Any, executors_list: Sequence[Executor], **options: Any) -> Any:
        if self._takes_executors:
            options["executors_list"] = executors_list
        return self.function(*traces, **options)

    def transform_trace(self, trace: Trace, *, executors_list: Sequence[Executor] = ()) -> Any:
        return self._call(trace, executors_list=executors_list)

    def transform_traces(self, *traces: Any, executors_list: Sequence[Executor] = ()) -> Any:
        return self._call(*traces, executors_list=executors_list)

    def apply(self, trace: Trace, compilation: Compilation) -> Any:
        options = {"compilation": compilation} if self._takes_compilation else {}
        return self._call(trace, executors_list=compilation.executors, **options)


def _parameters(function: Callable[..., Any], follows_wrappers: bool) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function, follow_wrapped=follows_wrappers).parameters
    except (TypeError, ValueError):
        return {}


def _takes_keyword(function: Callable[..., Any], name: str) -> bool:
    """Whether a function accepts this keyword. A decorator's `**kwargs` are passed on, so what it wraps decides."""
    for follows_wrappers in (False, True):
        parameters = _parameters(function, follows_wrappers)
        if name in parameters:
            return True
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return False
    return True


def transform(
    *,
    stage: str,
    position: Position = "middle",
    after: Sequence[str] = (),
    before: Sequence[str] = (),
    inner_stages: Sequence[str] = (),
    takes_imperative: bool = False,
    cache_key: Callable[[], Any] = lambda: None,
) -> Callable[[Callable[..., Any]], FunctionTransform]:
    """Make a function of a trace into a `Transform`. It may also take `executors_list` or `compilation`."""
    return lambda function: FunctionTransform(
        function,
        stage,
        position=position,
        after=after,
        before=before,
        inner_stages=inner_stages,
        takes_imperative=takes_imperative,
        cache_key=cache_key,
    )


def own_transforms(data: CompileData) -> Iterator[tuple[str, Transform]]:
    """The transforms that were passed to `jit`, with their stages."""
    for option, stage in _STAGE_OF_OPTION.items():
        for member in data.compile_options.get(option, ()):
            if not isinstance(member, Transform):
                if not callable(member):
                    raise TypeError(f"{option} takes transforms and functions, not {member!r}")
                member = FunctionTransform(member, stage or "additional")
            yield stage or member.stage, member


def schedule(transforms: Iterable[tuple[str, Transform]]) -> dict[str, list[Transform]]:
    """Each stage's transforms in an order that meets their constraints, and is otherwise the order given."""
    transforms = list(transforms)
    inner = (stage for _, member in transforms for stage in member.inner_stages)
    stages: dict[str, list[Transform]] = {stage: [] for stage in (*STAGES, *inner)}
    for stage, member in transforms:
        if stage not in stages:
            raise ValueError(f"The transform {member.name} names the stage {stage!r}. There are: {', '.join(stages)}")
        if member.position not in _RANKS:
            raise ValueError(f"The position of the transform {member.name} must be one of {', '.join(_RANKS)}")
        stages[stage].append(member)
    for stage, members in stages.items():
        _warn_about_neighbours(stage, members)
    return {stage: _ordered(members) for stage, members in stages.items()}


def _warn_about_neighbours(stage: str, members: list[Transform]) -> None:
    names = {member.name for member in members}
    for member in members:
        for name in sorted({*member.after, *member.before} - names):
            message = f"The transform {member.name} is ordered against {name!r}, which is not in the stage {stage!r}."
            warnings.warn(message + suggestion(name, names - {member.name}), PluginWarning, stacklevel=2)


def _ordered(members: list[Transform]) -> list[Transform]:
    members = sorted(members, key=lambda member: _RANKS[member.position])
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
