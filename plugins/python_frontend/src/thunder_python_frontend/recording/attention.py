"""Adds eager's choice of kernel to the line of a recorded call of attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from thunder_core import BoundSymbol, Tag, TensorProxy, tracectx
from thunder_python_frontend.recording.examples import Examples
from thunder_torch_ops.attention.choice import ATTENTION, Kernel, Switches, eager_choice, under_switches


def with_choice(
    line: BoundSymbol, examples: Examples, args: Sequence[Any], kwargs: dict[str, Any], outer: Switches
) -> BoundSymbol:
    """Mark a line of attention with the kernel that eager would choose for `args` and `kwargs`.

    `outer` are the switches that the program began with. PyTorch itself may run the line later: outside the program's
    own `sdpa_kernel` block, or again for a second derivative, which only the math kernel has. In both cases the line
    brings its switches along.
    """
    if line.sym.id != ATTENTION:
        is_opaque_call = Tag.OPAQUE in line.tags and line.sym.python_impl is not None
        return _keeping_switches(line) if is_opaque_call else line

    def as_cast(value: object, traced: Any) -> Any:
        real = examples.real(value)
        return real.to(traced.dtype) if isinstance(traced, TensorProxy) else real

    with tracectx(None):
        real_args = list(map(as_cast, args, line.args))
        choice = eager_choice(*real_args, **{name: as_cast(kwargs[name], line.kwargs[name]) for name in kwargs})
    if choice.kernel is Kernel.MATH or choice.switches != outer:
        line = _keeping_switches(line)
    return line.replace(marks=line.marks | {choice})


def _keeping_switches(line: BoundSymbol) -> BoundSymbol:
    function = line.spelling or line.sym.python_impl
    assert function is not None
    return line.replace(spelling=under_switches(function, Switches.current()))
