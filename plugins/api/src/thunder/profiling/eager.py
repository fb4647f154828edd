"""Runs a call as eager PyTorch would, and times its source lines."""

from __future__ import annotations

import collections
import os
import sys
import types
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from thunder.profiling.machine import now
from thunder.profiling.sources import is_users_file
from thunder_core.ir.watching import Watcher
from thunder_core.pytree import tree_leaves

_BACKWARDS = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_HERE = os.path.dirname(__file__)


class Eager(Watcher):
    """Has every jitted function run as its original."""

    has_met_one = False

    def bypasses(self) -> bool:
        self.has_met_one = True
        return True


class LineTimer(TorchFunctionMode):
    """Gives the time of each operator, and of its nodes in autograd's graph, to the line that called it."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: dict[tuple[str, int], float] = collections.defaultdict(float)
        self._node_started = 0.0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        line = None if torch.compiler.is_compiling() else _calling_line()
        if line is None or function in _BACKWARDS:
            return function(*args, **kwargs or {})
        started = now()
        result = function(*args, **kwargs or {})
        self.seconds[line] += now() - started
        self._hook([value.grad_fn for value in tree_leaves(result) if isinstance(value, torch.Tensor)], line)
        return result

    def _hook(self, nodes: list[Any], line: tuple[str, int]) -> None:
        def start(*_: Any) -> None:
            self._node_started = now()

        def stop(*_: Any) -> None:
            self.seconds[line] += now() - self._node_started

        while nodes:
            node = nodes.pop()
            if (
                node is not None and node.next_functions and LineTimer not in node.metadata
            ):  # a leaf's outlives the call
                node.metadata[LineTimer] = True
                node.register_prehook(start)
                node.register_hook(stop)
                nodes += (earlier for earlier, _ in node.next_functions)


def _calling_line() -> tuple[str, int]:
    """The innermost line of the user's. A model that is all PyTorch's has its own lines, as it has in a trace."""
    caller = sys._getframe(2)
    frame: types.FrameType | None = caller
    while frame is not None and not frame.f_code.co_filename.startswith(_HERE):
        if is_users_file(frame.f_code.co_filename):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return caller.f_code.co_filename, caller.f_lineno
