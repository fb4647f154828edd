"""Keeps the fully rewritten twin of each code object, and sends its hooks to the tracing of the current thread."""

from __future__ import annotations

import sys
import threading
import types
from typing import Any

from thunder_python_frontend import polyfills
from thunder_python_frontend.bytecode.rewriter import rewrite_everything
from thunder_python_frontend.bytecode.sites import HookFinder, Site


class _Active(threading.local):
    """The tracing that each thread is running, if any."""

    find_hooks: HookFinder | None = None


active = _Active()
"""`active.find_hooks` is set while this thread traces."""

_twins: dict[int, types.CodeType] = {}  # by the id of the original
_originals: dict[int, types.CodeType] = {}  # by the id of the twin; they stay alive, since ids are reused


def _find_hooks(site: Site) -> Any:
    find_hooks = active.find_hooks
    if find_hooks is None:
        raise GeneratorExit  # only a generator outlives its tracing, and it must have no effect
    return find_hooks(site)


def twin_code(code: types.CodeType) -> types.CodeType:
    """Give the rewritten form of `code`, which is made on first use."""
    if id(code) not in _twins:
        twin = _twins[id(code)] = rewrite_everything(code, _find_hooks)
        _originals[id(twin)] = code
    return _twins[id(code)]


def original_code(twin: types.CodeType) -> types.CodeType:
    """Give the code that `twin` was made from."""
    return _originals[id(twin)]


def depth_in(code: types.CodeType) -> int:
    """Count the running calls of the twin of `code`."""
    twin = _twins.get(id(code))
    depth = 0
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        depth += frame.f_code is twin
        frame = frame.f_back
    return depth


def program_frames() -> list[types.FrameType]:
    """List the frames of the traced program, innermost first. Those of polyfills are left out."""
    frames = []
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        if id(frame.f_code) in _originals and frame.f_globals is not vars(polyfills):
            frames.append(frame)
        frame = frame.f_back
    return frames
