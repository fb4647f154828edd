"""Finds the code that an `if` skips, where skipping it leaves the function's variables as running it does."""

from __future__ import annotations

import dis
import functools
import itertools
import types
from collections.abc import Iterable

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_ALWAYS_JUMPING = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_LEAVING = ("RETURN_VALUE", "RETURN_CONST", "RERAISE", "RAISE_VARARGS")
_WITHOUT_EFFECT = ("NOP", "NOT_TAKEN", "EXTENDED_ARG", "TO_BOOL")
_IDLE = _ALWAYS_JUMPING + _WITHOUT_EFFECT


class _Flow:
    """The instructions of some code, by offset, and where each may go on. Exceptions are left out."""

    def __init__(self, code: types.CodeType) -> None:
        listed = list(dis.get_instructions(code))
        self.instructions = {instruction.offset: instruction for instruction in listed}
        self.following = {first.offset: second.offset for first, second in itertools.pairwise(listed)}

    def successors(self, offset: int) -> list[int]:
        instruction = self.instructions[offset]
        goes_on = instruction.opname not in _ALWAYS_JUMPING + _LEAVING and offset in self.following
        successors = [self.following[offset]] if goes_on else []
        return [*successors, instruction.argval] if instruction.opcode in _JUMPS else successors

    def first_work(self, offset: int) -> int:
        """Where the code at an offset first does something other than jump."""
        while self.instructions[offset].opname in _IDLE:
            offset = self.successors(offset)[-1]
        return offset

    def reachable(self, start: int, stops: Iterable[int]) -> set[int]:
        found = set(stops)
        pending = [start]
        reached = set()
        while pending:
            if (offset := pending.pop()) not in found:
                found.add(offset)
                reached.add(offset)
                pending += self.successors(offset)
        return reached

    def accesses(self, offset: int) -> list[tuple[str, str]]:
        """The loads, stores and deletions of variables that an instruction makes, in order."""
        instruction = self.instructions[offset]
        if "_FAST" not in instruction.opname:
            return []
        kinds = [word for word in instruction.opname.split("_") if word in ("LOAD", "STORE", "DELETE")]
        return list(zip(kinds, instruction.argval if len(kinds) > 1 else [instruction.argval]))

    def is_live(self, name: str, start: int) -> bool:
        """Whether the code from `start` on may need the value that a variable has there."""
        first_access = {}
        for offset in self.instructions:
            kinds = [kind for kind, accessed in self.accesses(offset) if accessed == name]
            if kinds:
                first_access[offset] = kinds[0]
        stores = [offset for offset, kind in first_access.items() if kind == "STORE"]
        return not first_access.keys().isdisjoint(self.reachable(start, stores))

    def line_of(self, offset: int) -> int | None:
        positions = self.instructions[offset].positions
        return positions and positions.lineno


@functools.lru_cache(256)
def skippable_lines(code: types.CodeType, lineno: int, is_comparison: bool, outcome: bool) -> frozenset[int] | None:
    """The source lines that the test on a line runs if it has this outcome, and else only skips.

    The test is the line's one comparison, or else its one truth value. The answer is `None` unless both outcomes
    meet again, with no variable set in between that is read afterwards.
    """
    flow = _Flow(code)
    on_line = [each for offset, each in flow.instructions.items() if flow.line_of(offset) == lineno]
    on_line = [each for each in on_line if each.opname not in _WITHOUT_EFFECT]
    names = [each.opname for each in on_line]
    tests = [each for each in on_line if each.opcode in _JUMPS and each.opname not in _ALWAYS_JUMPING]
    if len(tests) != 1 or not tests[0].opname.endswith(("IF_TRUE", "IF_FALSE")) or "UNARY_NOT" in names:
        return None
    (test,) = tests
    if is_comparison and (names.count("COMPARE_OP") != 1 or names[on_line.index(test) - 1] != "COMPARE_OP"):
        return None
    taken, skipping = flow.successors(test.offset)
    if test.opname.endswith("IF_TRUE") == outcome:
        taken, skipping = skipping, taken
    meeting = flow.first_work(skipping)
    body = flow.reachable(taken, [meeting])
    work = {offset for offset in body if flow.instructions[offset].opname not in _IDLE}
    if test.offset in body or any(flow.instructions[offset].opname.startswith(("RETURN", "YIELD")) for offset in body):
        return None
    lines = {flow.line_of(offset) for offset in work}
    outside = flow.reachable(0, work) | flow.reachable(meeting, work)
    if any(flow.line_of(offset) in lines for offset in outside if flow.instructions[offset].opname not in _IDLE):
        return None
    assigned = {name for offset in body for kind, name in flow.accesses(offset) if kind != "LOAD"}
    if not {"locals", "vars"}.isdisjoint(code.co_names) or any(flow.is_live(name, meeting) for name in assigned):
        return None
    return frozenset(line for line in lines if line is not None)
