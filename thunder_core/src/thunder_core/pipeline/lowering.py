"""From a frontend's program to a lowered one: every stage, in order."""

from __future__ import annotations

import abc
import functools
import types
from collections.abc import Iterator
from typing import Any

import attrs

from thunder_core.executors.kernels import FusionSpec
from thunder_core.executors.ranking import warn_if_nothing_fuses
from thunder_core.fingerprints import fingerprint
from thunder_core.ir import statements
from thunder_core.ir.functions import bindings
from thunder_core.ir.printing import Printer
from thunder_core.ir.symbol import tensors_among
from thunder_core.ir.trace import Trace
from thunder_core.pipeline.assumptions import with_assumptions_checked
from thunder_core.pipeline.compilation import Compilation
from thunder_core.pipeline.frontends import Program
from thunder_core.pipeline.transforms import Transform
from thunder_core.store import key_of

_DEFINITIONS = (type, types.FunctionType, types.CodeType)


class DeferredTraces(abc.ABC):
    """An annotation of a trace whose program has further traces, which are compiled when they are first needed."""

    @abc.abstractmethod
    def stages(self) -> list[list[Trace]]:
        """Each of those traces at every stage. It compiles the ones that have not been needed yet."""

    @abc.abstractmethod
    def compiled(self) -> list[Trace]:
        """The finished traces that there are so far."""

    @abc.abstractmethod
    def are_compiled(self) -> bool:
        """Whether each has been needed."""


@attrs.frozen(eq=False, slots=False)
class Lowered:
    """A program in which an executor runs every line. Each of its functions is kept at every stage; the last runs."""

    prologue: tuple[Trace, ...]
    computation: tuple[Trace, ...]
    epilogue: tuple[Trace, ...]  # empty, if the computation's result is the call's
    compilation: Compilation

    @property
    def deferred(self) -> DeferredTraces | None:
        return self.computation[-1].annotation(DeferredTraces)  # type: ignore[type-abstract]

    @property
    def backward(self) -> list[list[Trace]]:
        """The stages of each backward function."""
        return [] if self.deferred is None else self.deferred.stages()

    @property
    def compiled_traces(self) -> list[Trace]:
        """Every trace in which executors have claimed lines so far."""
        tail = self.computation[-1].frame.tail
        return [*self.computation, *([tail] if tail else []), *(self.deferred.compiled() if self.deferred else [])]

    @property
    def traces(self) -> list[Trace]:
        """The traces that run."""
        histories = (self.prologue, self.computation, self.epilogue, *self.backward)
        return [stages[-1] for stages in histories if stages]

    @property
    def fusion_specs(self) -> list[FusionSpec]:
        """What the kernels of its fusions are built from, for the executors that say."""
        return list(dict.fromkeys(spec for trace in self.traces for spec in _specs_in(trace)))

    @functools.cached_property
    def key(self) -> str:
        """A digest of its guards, its lines, what they refer to, and its kernels. It is the same in every process."""
        parts: list[Any] = [
            [kernel.source, dict(kernel.options)] for spec in self.fusion_specs for kernel in spec.kernels
        ]
        for trace in (self.prologue[0], *self.traces[1:]):  # the last prologue may have addresses in it
            printer = Printer(trace, comments=True)
            parts.append(printer.source())
            targets = (target for _, target in bindings(printer.globals))
            parts += [fingerprint(target) for target in targets if issubclass(type(target), _DEFINITIONS)]
        return key_of(*parts)

    def as_text(self) -> str:
        """The source of all that runs."""
        return "\n\n".join(trace.python() for trace in self.traces)


def _specs_in(trace: Trace) -> Iterator[FusionSpec]:
    for line in trace.body:
        if line.sym.fusion is not None and line.sym.fusion.spec is not None:
            yield line.sym.fusion.spec


def lower(program: Program, compilation: Compilation) -> Lowered:
    """Take a program through every stage."""
    assert program.computation is not None
    if "executors" not in compilation.data.compile_options:
        for device_type in {arg.device.type for arg in tensors_among(program.computation.args)}:
            warn_if_nothing_fuses(device_type)
    compilation.verify("acquired", program.computation)
    prologue = [program.prologue]
    computation = [program.computation]
    epilogue = [program.epilogue] if program.epilogue else []
    for member in compilation.transforms["early"]:
        _run_early(compilation, member, (prologue, computation, epilogue))
    if len(prologue) == 1:  # no transform has changed it, so the frontend's optimized form still holds
        prologue = list(program.prologue_stages)
    for stage in ("functionalize", "additional", "autodiff"):
        computation += compilation.run_stage(stage, computation[-1])
    computation += compilation.finish(computation[-1], functools.partial(_completed, compilation))
    return Lowered(tuple(prologue), tuple(computation), tuple(epilogue), compilation)


def _run_early(compilation: Compilation, member: Transform, histories: tuple[list[Trace], ...]) -> None:
    prologue, computation, epilogue = (history[-1] if history else None for history in histories)
    assert prologue is not None and computation is not None
    with compilation.running(member, computation):
        results = member.transform_traces(prologue, computation, epilogue, executors_list=compilation.executors)
    for history, old, new in zip(histories, (prologue, computation, epilogue), results, strict=True):
        if new is not old:
            history.append(compilation.accept(new, old, member))
    compilation.verify("early", histories[1][-1])


def _completed(compilation: Compilation, trace: Trace) -> Trace:
    """The computation with a check of what it assumes, and with autocast off: its casts are explicit."""
    trace = with_assumptions_checked(trace)
    if device_types := compilation.autocast_device_types:
        off = [statements.set_autocast.bind(device_type, False, output=None) for device_type in device_types]
        on = [statements.set_autocast.bind(device_type, True, output=None) for device_type in device_types]
        trace = attrs.evolve(trace, frame=trace.frame.inside(off, on))
    return trace
