"""A lowered program as Python functions, and what a failure in them means."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from thunder_core.errors import SourceLocation
from thunder_core.executors.base import Executor
from thunder_core.ir.functions import index_of_failed_line
from thunder_core.ir.journal import Journal
from thunder_core.ir.printing import Printer, takes_a_journal
from thunder_core.ir.symbol import UNREPEATABLE, BoundSymbol, Tag, tensors_among
from thunder_core.ir.trace import Trace
from thunder_core.ir.watching import watched
from thunder_core.pipeline.lowering import Lowered

__all__ = ["set_execution_callback_file"]

_callback_file: Path | None = None
_written: set[str] = set()  # so that another program's text in the file is not taken for an edit


def set_execution_callback_file(path: str | Path | None) -> None:
    """Write each computation to `path` before it first runs. If the file is edited, it runs instead."""
    global _callback_file
    _callback_file = None if path is None else Path(path)


class Executable:
    """The functions that the last stage of each trace prints, with nothing wrapped around them."""

    def __init__(
        self,
        prologue: Callable[..., Any],
        computation: Callable[..., Any],
        epilogue: Callable[..., Any] | None,
        takes_a_journal: bool,
        get_lowered: Callable[[], Lowered],  # a saved program loads its traces only if they are asked for
    ) -> None:
        self.prologue = prologue
        self.computation = self.printed_computation = computation
        self.epilogue = epilogue
        self.takes_a_journal = takes_a_journal
        self._get_lowered = get_lowered
        if _callback_file is not None:
            self.computation = _through_file(computation, self._trace, _callback_file)

    @staticmethod
    def of(lowered: Lowered) -> Executable:
        return Executable(
            lowered.prologue[-1].python_callable(),
            lowered.computation[-1].python_callable(),
            lowered.epilogue[-1].python_callable() if lowered.epilogue else None,
            takes_a_journal(lowered.computation[-1]),
            lambda: lowered,
        )

    @property
    def lowered(self) -> Lowered:
        return self._get_lowered()

    @property
    def _trace(self) -> Trace:
        return self.lowered.computation[-1]

    def watched_computation(self) -> Callable[..., Any]:
        """The computation as profilers see it, unless it goes through a file that the user may have edited."""
        is_printed = self.computation is self.printed_computation
        return watched(self.computation, self._trace) if is_printed else self.computation

    def _failed_line(self, error: Exception) -> BoundSymbol | None:
        index = index_of_failed_line(error, self.printed_computation)
        return None if index is None else self._trace.bound_symbols[index]

    def failure(self, error: Exception, journal: Journal | None) -> tuple[bool, SourceLocation | None]:
        """Whether the call can be run again after the computation raised `error`, and the user's line that did."""
        failed = self._failed_line(error)
        if failed is None:
            return False, None
        lines = self._trace.bound_symbols
        begun = lines[: lines.index(failed)]
        if Tag.MAY_RAISE not in failed.tags:
            begun.append(failed)
        done = [line for line in begun if not line.is_repeatable]
        outside = {tensor.storage for tensor in tensors_among(self._trace.args)}
        has_written = any(tensor.storage in outside for line in done for tensor in line.written)
        has_acted = any(line.tags & UNREPEATABLE - {Tag.WRITE} for line in done)
        if journal is not None and {Tag.OPAQUE, Tag.REPEATABLE, Tag.MAY_RAISE} <= failed.tags:
            journal.note_error(error)  # a later attempt skips this write, and has to see it fail
        return not has_written and not has_acted, failed.location

    def culprit(self, error: Exception) -> Executor | None:
        """The executor whose own code raised `error`, unless that is PyTorch's, or the data may be the cause."""
        failed = self._failed_line(error)
        if failed is None or failed.sym.executor is None or failed.sym.executor.always:
            return None
        may_be_the_data = Tag.MAY_RAISE in failed.tags and (failed.sym.is_fusion or isinstance(error, IndexError))
        return None if may_be_the_data else failed.sym.executor


def _through_file(function: Callable[..., Any], trace: Trace, path: Path) -> Callable[..., Any]:
    source = trace.python()
    path.write_text(source, encoding="utf-8")

    def computation(*args: Any, **journal: Journal) -> Any:
        edited = path.read_text(encoding="utf-8") if _callback_file == path and path.exists() else source
        if edited == source or edited in _written:
            return function(*args, **journal)
        return Printer(trace, comments=True).function(edit=lambda _: edited)(*args, **journal)

    _written.add(source)
    return computation
