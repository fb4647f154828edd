"""The lines that are Python's own statements and arithmetic, rather than operators on tensors."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from thunder_core.errors import CheckFailed
from thunder_core.ir.proxies import IntegerProxy, NumberProxy, number_proxy
from thunder_core.ir.sizes import Size, example
from thunder_core.ir.symbol import BoundSymbol, Symbol, Tag
from thunder_core.private import set_grad_enabled

if TYPE_CHECKING:
    from thunder_core.ir.printing import Printer

__all__ = [
    "STATEMENTS", "assign", "check", "compute_number", "integer", "number", "python_del", "python_return",
    "set_grad_mode", "unpack",
]  # fmt: skip


def _statement(name: str, printer: Callable[[BoundSymbol, Printer], str], *tags: Tag) -> Symbol:
    return Symbol(name, lambda *args, **kwargs: None, f"core.{name}", is_prim=True, tags=tags, python_printer=printer)


def _print_unpack(line: BoundSymbol, printer: Printer) -> str:
    return "\n".join(f"# {proxy.name}: {printer.describe(proxy, device=True)}" for proxy in line.flat_proxy_outs)


def _print_check(line: BoundSymbol, printer: Printer) -> str:
    value, expected = line.args
    actual = printer.value(value)
    if expected is True or expected is False:
        failed = f"not ({actual})" if expected else actual
    elif isinstance(expected, (float, complex)):  # == cannot tell the zeros apart, and fails for NaN
        failed = f"repr({actual}) != {repr(expected)!r}"
    else:
        failed = f"{actual} != {printer.value(expected)}"
    return f"if {failed}: raise {printer.reference(CheckFailed, 'CheckFailed')}"


def _print_call(function: Callable[..., Any], name: str) -> Callable[[BoundSymbol, Printer], str]:
    return lambda line, printer: f"{printer.reference(function, name)}({printer.arguments(line.args, {})})"


unpack = _statement("unpack_trivial", _print_unpack)
"""Stands for one argument at the start of a trace."""

python_return = _statement("return", lambda line, printer: f"return {printer.value(line.args[0])}", Tag.EFFECT)
"""The last line of a trace."""

python_del = _statement("del", lambda line, printer: f"del {', '.join(proxy.name for proxy in line.args)}")
"""Deletes variables, so that their tensors are freed."""

assign = _statement("assign", lambda line, printer: printer.assignment(line, printer.value(line.args[0])), Tag.VIEW)
"""Gives a value another name."""

check = _statement("check", _print_check, Tag.CHECK, Tag.BARRIER)
"""Ends the attempt with `CheckFailed` unless a value is as expected."""

set_grad_mode = _statement("set_grad_mode", _print_call(set_grad_enabled, "torch.set_grad_enabled"), Tag.EFFECT)
"""Turns grad mode on or off. It is for a trace's frame."""

set_autocast = _statement(
    "set_autocast", _print_call(torch.set_autocast_enabled, "torch.set_autocast_enabled"), Tag.EFFECT
)

_INFIX = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_TOTAL = frozenset({*_INFIX, "neg", "pos", "abs", "truth", "min", "max", "float", "isnan", "isinf", "isfinite"}) - {
    "pow"
}
_BUILTINS: dict[str, Callable[..., Any]] = {"int": int, "float": float, "min": min, "max": max, "round": round}


def _number_function(name: str) -> Callable[..., Any]:
    return _BUILTINS.get(name) or getattr(operator, name, None) or getattr(math, name)


def _number_meta(name: str, *operands: Any) -> NumberProxy:
    values = (x.value if isinstance(x, NumberProxy) else example(x) for x in operands)
    return number_proxy(_number_function(name)(*values))


def _print_number(line: BoundSymbol, printer: Printer) -> str:
    name, *operands = line.args
    texts = [printer.value(operand) for operand in operands]
    if name in _INFIX:
        return printer.assignment(line, f" {_INFIX[name]} ".join(t if t.isalnum() else f"({t})" for t in texts))
    return printer.assignment(line, f"{printer.reference(_number_function(name), name)}({', '.join(texts)})")


number = Symbol("number", _number_meta, "core.number", is_prim=True, python_printer=_print_number)
"""Arithmetic on numbers that are known only at run time."""

fallible_number = Symbol(
    "fallible_number",
    _number_meta,
    "core.fallible_number",
    is_prim=True,
    tags={Tag.MAY_RAISE},
    python_printer=_print_number,
)
# A new variable of symbolic sizes may appear in any later shape, where dataflow does not see it.
integer = Symbol(
    "integer", _number_meta, "core.integer", is_prim=True, tags={Tag.BARRIER}, python_printer=_print_number
)
"""As `number`, for a result that is a new variable of symbolic sizes."""


def compute_number(name: str, *operands: Any) -> Any:
    """Record a function of run-time numbers, named as in `operator`, `math` or the builtins."""
    values = (x.value if isinstance(x, NumberProxy) else example(x) for x in operands)
    try:
        value = _number_function(name)(*values)
    except (ArithmeticError, ValueError):  # the program may catch it, and then holds for these numbers only
        for operand in (operand for operand in operands if isinstance(operand, (NumberProxy, Size))):
            operand.specialize() if isinstance(operand, NumberProxy) else operator.index(operand)
        raise
    if type(value) is not int:
        return (number if _always_succeeds(name, operands) else fallible_number)(name, *operands)
    result: IntegerProxy = integer(name, *operands)
    return result.as_size()


def _always_succeeds(name: str, operands: tuple[Any, ...]) -> bool:
    if name in ("truediv", "floordiv", "mod"):
        return isinstance(operands[1], (int, float))
    return name in _TOTAL


STATEMENTS = frozenset(
    {unpack, python_return, python_del, assign, check, set_grad_mode, set_autocast, number, fallible_number, integer}
)
"""The symbols that print as Python's own statements, and need no executor."""
