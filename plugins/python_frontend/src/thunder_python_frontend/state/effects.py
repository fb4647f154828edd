"""Logs the program's side effects in order, for the epilogue to repeat."""

from __future__ import annotations

import random

import torch

from thunder_core import SourceLocation
from thunder_core.pytree import tree_leaves
from thunder_python_frontend.codegen.operands import ExternalObject
from thunder_python_frontend.codegen.statements import Statement
from thunder_python_frontend.state.cursor import Cursor
from thunder_python_frontend.state.scopes import Scopes
from thunder_python_frontend.values import NAMED, has_type


class Effects:
    """The side effects of one tracing, and the sharp edges that `sharp_edges=` reports."""

    def __init__(self, cursor: Cursor, scopes: Scopes) -> None:
        self._cursor = cursor
        self._scopes = scopes
        self.log: list[tuple[Statement, SourceLocation | None]] = []
        self.sharp_edges: dict[str, SourceLocation | None] = {}
        self.has_changed_warning_filters = False
        self.generator_copies: dict[ExternalObject, random.Random] = {}  # tracing draws from these
        self.precede_autograd = False  # whether autograd has recorded an operator after a write
        self._has_written = False
        self._draws = 0

    @property
    def count(self) -> int:
        """How many writes and draws from Python's `random` the program has made so far."""
        return len(self.log) + self._draws

    def log_write(self, target: str, statement: Statement) -> None:
        """Have the epilogue run a statement, which changes what `target` names."""
        self._scopes.note_store(None)
        self._note_sharp_edge(f"changes {target}")
        self.log.append((statement, self._cursor.location))
        self._has_written = True

    def note_result(self, result: object) -> None:
        """Note the result of an operator or a custom function."""
        if self._has_written and not self.precede_autograd and torch.is_grad_enabled():
            tensors = (leaf for leaf in tree_leaves(result) if has_type(leaf, torch.Tensor))
            self.precede_autograd = any(tensor.requires_grad for tensor in tensors)

    def note_draw(self, generator: ExternalObject) -> None:
        """Note a draw from a `random.Random`, which is a line of the computation and not of the epilogue."""
        self._note_sharp_edge(f"changes {generator.path}")
        self._draws += 1

    def note_global_read(self, name: str, value: object) -> None:
        """Note a sharp edge if the user's code reads a global that is data, and not a function, class or module."""
        is_data = not has_type(value, NAMED) and (not callable(value) or has_type(value, torch.nn.Module))
        if is_data and self._cursor.is_in_users_code:
            self._note_sharp_edge(f"reads the global {name}")

    def _note_sharp_edge(self, edge: str) -> None:
        self.sharp_edges.setdefault(edge, self._cursor.location)
