"""Contributes the languages `prims` and `clang`."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from thunder_core import Language, Option, hookimpl
from thunder_prims import clang, prims

__all__ = ["operator_methods"]

_OPERATORS = {
    "add": "add", "sub": "sub", "mul": "mul", "mod": "remainder", "pow": "pow", "matmul": "matmul",
    "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift",
    "eq": "eq", "ne": "ne", "lt": "lt", "le": "le", "gt": "gt", "ge": "ge",
    "neg": "neg", "abs": "abs", "invert": "bitwise_not",
}  # fmt: skip


def operator_methods(functions: dict[str, Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
    """The special methods for a table of operators: `__add__` and `__radd__` for `"add"`, and so on."""
    methods = {f"__{name}__": function for name, function in functions.items()}
    return methods | {f"__r{name}__": lambda a, b, f=function: f(b, a) for name, function in functions.items()}


def _language(name: str, module: ModuleType, **divisions: Callable[..., Any]) -> Language:
    functions = {key: value for key, value in vars(module).items() if callable(value) and not isinstance(value, type)}
    operators = {operator: functions[function] for operator, function in _OPERATORS.items()} | divisions
    return Language(name, functions | operator_methods(operators))


@hookimpl
def thunder_languages() -> list[Language]:
    primitives = _language("prims", prims, truediv=prims.div)
    primitives.symbols = dict(prims.PRIMITIVES)
    return [primitives, _language("clang", clang, truediv=clang.true_divide, floordiv=clang.floor_divide)]


@hookimpl
def thunder_options() -> list[Option]:
    return [Option("lossy_casts", "whether a narrowing cast between two wider ones may be dropped", bool)]
