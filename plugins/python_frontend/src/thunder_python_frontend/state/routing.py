"""Traces `if rows.numel(): ...` as if it always held, where its body does nothing for no rows.

A loop over experts then needs one entry, and not one for each set of experts that the data may choose. The body is
watched while it is traced. If it does anything that would show for no rows, the call is traced again, and that line's
test is a check on data like any other.
"""

from __future__ import annotations

import operator
import types
from typing import Any, NoReturn

import attrs
import torch

from thunder_core import BoundSymbol, Size, SourceLocation, Tag, TensorProxy, tensors_among
from thunder_python_frontend.bytecode.branches import skippable_lines
from thunder_python_frontend.bytecode.sites import Site
from thunder_python_frontend.bytecode.twins import program_frames
from thunder_python_frontend.recording.data_sizes import is_void
from thunder_python_frontend.recording.recorder import Recorder
from thunder_python_frontend.state.cursor import Cursor
from thunder_python_frontend.state.effects import Effects
from thunder_python_frontend.state.externals import Externals
from thunder_python_frontend.state.history import RoutingHistory
from thunder_python_frontend.values import NAMED, RUN_TIME_NUMBERS, has_type, is_atom

MANY_SIZES = 3  # from data in one call, and tests of them

_TESTS_OF_EMPTINESS = {("eq", 0), ("ne", 0), ("gt", 0), ("le", 0), ("ge", 1), ("lt", 1)}
_CHANGING_HOOKS = ("store_cell", "delete_cell", "store_global", "delete_global")
_GENERATOR = 0x20  # among a code object's flags
# The functions that are not traced into, and that change no argument.
_READING = frozenset(
    """
    __getitem__ __getattribute__ __get__ __len__ __contains__ __call__ __bool__ __eq__ __ne__ __add__ __mul__ __new__
    get keys values items copy len isinstance getattr hasattr callable type
    """.split()  # noqa: SIM905
)


@attrs.define
class _Body:
    """The body of a test that has been taken to hold, while it runs."""

    location: SourceLocation | None
    frame: types.FrameType
    source_lines: frozenset[int]
    size: Size | None  # the variable that is 0 when the test does not hold
    mask: TensorProxy | None  # or else the mask that is all false then
    first_line: int
    effects: int
    test_line: int | None  # until the program has left it


class Routing:
    """The tests of emptiness of one tracing."""

    def __init__(
        self, history: RoutingHistory, cursor: Cursor, recorder: Recorder, externals: Externals, effects: Effects
    ) -> None:
        self.history = history
        self.body: _Body | None = None
        self._cursor = cursor
        self._recorder = recorder
        self._externals = externals
        self._effects = effects
        self._sizes = recorder.examples.data_sizes
        self._sizes.are_wide = bool(history.has_many_sizes)
        self._tests = 0

    @property
    def has_many_sizes(self) -> bool:
        """Whether this call's data could go too many ways for an entry each."""
        return self._sizes.count + self._tests >= MANY_SIZES

    def comparison(self, size: object, name: str, bound: object) -> bool | None:
        """The outcome to take for a comparison of a size with a number, or `None` if the data is to decide."""
        if type(size) is not Size or type(bound) is not int or (name, bound) not in _TESTS_OF_EMPTINESS:
            return None
        return self._test_of_size(size, getattr(operator, name)(1, bound), is_comparison=True)

    def truth(self, value: Any) -> bool | None:
        """The truth value to take for a size, `mask.any()` or `mask.sum() > 0`, or `None` if the data is to decide."""
        if type(value) is Size:
            return self._test_of_size(value, True, is_comparison=False)
        if type(value) is not torch.Tensor or self._externals.find(value) or not self._recorder.knows(value):
            return None
        mask, outcome = _tested_mask(self._recorder.builder.lines[-2:], self._recorder.proxy_of(value))
        if mask is None:
            return None
        self._tests += 1
        self._sizes.forget(mask)
        return self._take(outcome, False, None, mask)

    def _test_of_size(self, size: Size, outcome: bool, is_comparison: bool) -> bool | None:
        (atoms, coefficient), *other_terms = size.terms.items()
        wide = [atom for atom in atoms if not (atom.minimum or 0) > 0]
        if other_terms or coefficient < 1 or len(wide) != 1 or wide[0].text not in self._sizes.wide:
            return None
        return self._take(outcome, is_comparison, self._sizes.wide[wide[0].text], None)

    def _take(self, outcome: bool, is_comparison: bool, size: Size | None, mask: TensorProxy | None) -> bool | None:
        site = self._cursor.site
        location = self._cursor.location
        hook = "compare" if is_comparison else "truth"
        if not self._sizes.are_wide or self.body or location in self.history.kept_tests:
            return None
        if site is None or site.hook != hook:
            return None
        source_lines = skippable_lines(site.code, site.lineno, is_comparison, outcome)
        if source_lines is None:
            return None
        first_line = len(self._recorder.builder.lines)
        frame = program_frames()[0]
        self.body = _Body(location, frame, source_lines, size, mask, first_line, self._effects.count, site.lineno)
        return outcome

    def arrive_at(self, site: Site) -> None:
        """Follow the program while a body runs."""
        assert self.body is not None
        line = self.body.frame.f_lineno
        if line == self.body.test_line and site.hook == "truth":  # of the comparison's outcome
            return
        self.body.test_line = None
        if line not in self.body.source_lines:
            self.end_body()
        elif site.hook in _CHANGING_HOOKS or site.code.co_flags & _GENERATOR:
            self.keep_the_test()

    def note_untraced_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Give up on a body that may change one of the call's own objects. Changes to the others are logged."""
        name = getattr(function, "__name__", "")
        is_iterating = name in ("iter", "__iter__") and not any(hasattr(type(arg), "__next__") for arg in args)
        if name not in _READING and not is_iterating and not self._is_immutable((*args, *kwargs.values())):
            self.keep_the_test()

    def _is_immutable(self, value: object) -> bool:
        if has_type(value, tuple):
            return all(map(self._is_immutable, tuple.__iter__(value)))  # type: ignore[arg-type]
        is_fixed = is_atom(value) or has_type(value, (torch.Tensor, *NAMED, *RUN_TIME_NUMBERS))
        return is_fixed or self._externals.find(value) is not None

    def end_body(self) -> None:
        """Check the body that has just ended, if there is one."""
        body = self.body
        if body is None:
            return
        lines = self._recorder.builder.lines[body.first_line :]
        zero = body.size if body.mask is None else self._sizes.count_of(body.mask)
        arguments = {tensor.storage for tensor in tensors_among(self._recorder.trace.args)}
        for line in lines:
            # Eager leaves the gradient of a weight that is not used at `None`, and the version of an argument as it is.
            is_tracked = Tag.NO_GRAD not in line.marks and any(
                tensor.requires_grad for tensor in tensors_among(line.flat_proxy_args)
            )
            writes_argument = any(tensor.storage in arguments for tensor in line.written)
            if is_tracked or writes_argument or not is_void(line, zero, body.mask):
                self.keep_the_test()
        if self._effects.count != body.effects:
            self.keep_the_test()
        self.body = None

    def keep_the_test(self) -> NoReturn:
        """Stop tracing, since the body that is running would show even for no rows."""
        self._cursor.fall_back("it does more for some rows than for none")


def _tested_mask(lines: list[BoundSymbol], result: TensorProxy) -> tuple[TensorProxy | None, bool]:
    """The mask whose emptiness the last lines test, and the test's outcome if it has a true element."""
    if not lines or lines[-1].output is not result or lines[-1].kwargs:
        return None, False
    test = lines[-1]
    reduction = test
    outcome = True
    if test.sym.name != "any":
        reduction = lines[0]
        if (
            len(test.args) != 2
            or type(test.args[1]) is not int
            or (test.sym.name, test.args[1]) not in _TESTS_OF_EMPTINESS
        ):
            return None, False
        if reduction.sym.name != "sum" or reduction.output is not test.args[0]:
            return None, False
        outcome = getattr(operator, test.sym.name)(1, test.args[1])
    is_of_a_mask = len(reduction.args) == 1 and not reduction.kwargs and reduction.args[0].dtype is torch.bool
    return reduction.args[0] if is_of_a_mask else None, outcome
