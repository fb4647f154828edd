"""An entry of a function's cache: one compiled program, ready to call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch

from thunder_core.errors import SourceLocation
from thunder_core.executors.base import Executor
from thunder_core.ir.journal import Journal, Stopped, current_journal
from thunder_core.ir.printing import Printer, line_that_raised
from thunder_core.ir.symbol import UNREPEATABLE, Tag, tensors_among
from thunder_core.ir.trace import Trace
from thunder_core.pipeline.compilation import Pipeline, Stages
from thunder_core.pipeline.frontends import Program

__all__ = [
    "AUTOCAST_DEVICE_TYPES", "Entry", "set_execution_callback_file",
]  # fmt: skip

AUTOCAST_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")

_callback_file: Path | None = None


def set_execution_callback_file(path: str | Path | None) -> None:
    """Write each computation to `path` before it first runs. If the file is edited, it runs instead."""
    global _callback_file
    _callback_file = None if path is None else Path(path)


@attrs.define(eq=False)
class Entry:
    program: Program
    stages: Stages
    prologue: Callable[..., Any]
    computation: Callable[..., Any] | None = None  # none for a fallback
    epilogue: Callable[..., Any] | None = None
    pipeline: Pipeline | None = None
    _generated: Callable[..., Any] | None = None  # the computation without its wrappers
    _resume: Callable[..., Any] | None = None  # the computation on a given journal, if it needs one

    @staticmethod
    def of_fallback(program: Program) -> Entry:
        prologue = program.faster_prologue or program.prologue.python_callable()
        return Entry(program, Stages([program.prologue], [], []), prologue)

    @staticmethod
    def compile(program: Program, pipeline: Pipeline, new_journal: Callable[[], Journal]) -> Entry:
        stages = pipeline.compile(program)
        trace = stages.computation[-1]
        function = generated = trace.python_callable()
        if _callback_file is not None:
            function = _through_file(function, trace, _callback_file)
        if trace.runner is not None:
            function = trace.runner.wrap(function, pipeline.finish)
        epilogue = stages.epilogue[-1].python_callable() if stages.epilogue else None
        computation = _without_autocast(function)
        resume = None
        if any(Tag.JOURNALED in line.tags for line in trace.body):
            resume = _on_a_journal(computation, new_journal)
            computation = functools.partial(resume, None)
        prologue = program.faster_prologue if len(stages.prologue) == 1 else None
        prologue = prologue or stages.prologue[-1].python_callable()
        return Entry(program, stages, prologue, computation, epilogue, pipeline, generated, resume)

    def resume(self, journal: Journal | None, arguments: Sequence[Any]) -> Any:
        """Run the computation, after other attempts at the same call."""
        assert self.computation is not None
        return self.computation(*arguments) if self._resume is None else self._resume(journal, *arguments)

    def failure(self, error: Exception, journal: Journal | None) -> tuple[bool, SourceLocation | None]:
        """Whether the call can be run again after the computation raised `error`, and the user's line that did."""
        failed = line_that_raised(error, self._generated)
        if failed is None:
            return False, None
        lines = self.stages.computation[-1].bound_symbols
        index = lines.index(failed)
        done = lines[:index] + [line for line in lines[index : index + 1] if Tag.MAY_RAISE not in line.tags]
        done = [line for line in done if not line.is_repeatable]
        outside = {tensor.storage for tensor in tensors_among(self.stages.computation[-1].args)}
        has_written = any(tensor.storage in outside for line in done for tensor in line.written)
        has_acted = any(line.tags & UNREPEATABLE - {Tag.WRITE} for line in done)
        if journal is not None and {Tag.OPAQUE, Tag.REPEATABLE} <= failed.tags and Tag.MAY_RAISE in failed.tags:
            journal.note_error(error)  # a later attempt skips this write, and has to see it fail
        return not has_written and not has_acted, lines[index].location

    def culprit(self, error: Exception) -> Executor | None:
        """The executor whose own code raised `error`, unless that is PyTorch's, or the data may be the cause."""
        failed = line_that_raised(error, self._generated)
        if failed is None or failed.sym.executor is None or failed.sym.executor.always:
            return None
        is_datas = Tag.MAY_RAISE in failed.tags and (failed.sym.is_fusion or isinstance(error, IndexError))
        return None if is_datas else failed.sym.executor


def _without_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    """The trace has autocast's casts in it already. An entry is guarded on autocast, so now is as good as any call."""
    for device_type in AUTOCAST_DEVICE_TYPES:
        if torch.is_autocast_enabled(device_type):
            function = _disabling_autocast(function, device_type)
    return function


def _disabling_autocast(function: Callable[..., Any], device_type: str) -> Callable[..., Any]:
    def computation(*args: Any) -> Any:
        torch.set_autocast_enabled(device_type, False)
        try:
            return function(*args)
        finally:
            torch.set_autocast_enabled(device_type, True)

    return computation


def _on_a_journal(function: Callable[..., Any], new_journal: Callable[[], Journal]) -> Callable[..., Any]:
    def computation(journal: Journal | None, *args: Any) -> Any:
        journal = new_journal() if journal is None else journal
        journal.start(args)
        token = current_journal.set(journal)
        try:
            return function(*args)
        except Exception as error:
            raise Stopped(error, journal) from None
        finally:
            current_journal.reset(token)

    return computation


def _through_file(function: Callable[..., Any], trace: Trace, path: Path) -> Callable[..., Any]:
    source = trace.python()
    path.write_text(source, encoding="utf-8")

    def computation(*args: Any) -> Any:
        edited = path.read_text(encoding="utf-8") if _callback_file == path and path.exists() else source
        if edited == source or edited in _written - {source}:
            return function(*args)
        return Printer(trace, comments=True).function(edit=lambda _: edited)(*args)

    _written.add(source)
    return computation


_written: set[str] = set()  # so that another program's text in the file is not taken for an edit
