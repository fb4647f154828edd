"""Shows symbolic sizes to PyTorch's own code as `SymInt`s, so that what it decides about them becomes a guard."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from thunder_core import FloatProxy, Size
from thunder_core.ir.proxies import BoolProxy
from thunder_core.ir.sizes import size_max, size_min
from thunder_python_frontend import private


class SizeNode:
    """The node of a `SymInt`, with the methods that PyTorch calls. A comparison is decided at once."""

    shape_env = None

    def __init__(self, value: Any) -> None:
        self.value = bool(value) if isinstance(value, BoolProxy) else value

    def is_int(self) -> bool:
        return type(self.value) in (int, Size)

    def is_float(self) -> bool:
        return type(self.value) in (float, FloatProxy)

    def is_bool(self) -> bool:
        return type(self.value) is bool

    def is_nested_int(self) -> bool:
        return False

    def is_symbolic(self) -> bool:
        return type(self.value) in (Size, FloatProxy)

    def is_constant(self) -> bool:
        return not self.is_symbolic()

    def has_hint(self) -> bool:
        return True

    def maybe_as_int(self) -> int | None:
        return self.value if type(self.value) is int else None

    def guard_int(self, *where: Any) -> int:
        return operator.index(self.value)

    def guard_float(self, *where: Any) -> float:
        return float(self.value)

    def guard_bool(self, *where: Any) -> bool:
        return bool(self.value)

    int_ = constant_int = guard_int
    bool_ = expect_true = guard_size_oblivious = guard_or_false = guard_or_true = statically_known_true = guard_bool

    def wrap_int(self, value: Any) -> SizeNode:
        return SizeNode(value)

    wrap_float = wrap_bool = wrap_int

    def sym_ite(self, if_true: SizeNode, if_false: SizeNode) -> SizeNode:
        return if_true if self.value else if_false

    def __repr__(self) -> str:
        return repr(self.value)

    str = _graph_repr = __repr__


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(*nodes: Any) -> Any:
        if any(node.is_nested_int() for node in nodes):  # a jagged size, which equals no other kind
            if function not in (operator.eq, operator.ne):
                return getattr(nodes[1], function.__name__)(SizeNode(nodes[0].guard_int()))
            return SizeNode(function is operator.ne)
        return SizeNode(function(*(node.value if type(node) is SizeNode else node.constant_int() for node in nodes)))

    return method


def _on_floats(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: function(*map(float, values))


_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "mod", "neg", "pos", "abs")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **dict.fromkeys(("floordiv", "int_floordiv"), operator.floordiv),
    **dict.fromkeys(("truediv", "int_truediv", "float_truediv"), _on_floats(operator.truediv)),
    **dict.fromkeys(("pow", "pow_by_natural", "float_pow"), operator.pow),
    "sym_min": size_min,
    "sym_max": size_max,
    "sym_and": operator.and_,
    "sym_or": operator.or_,
    "sym_not": operator.not_,
    "sym_float": float,
    "ceil": _on_floats(math.ceil),
    "floor": _on_floats(math.floor),
    "clone": lambda value: value,
}
for _name, _function in _OPERATIONS.items():
    setattr(SizeNode, _name, _method(_function))


def to_torch(value: Any) -> Any:
    """Give a `SymInt` or a `SymFloat` for a run-time number, and any other value as it is."""
    return private.symbolic_number(SizeNode(value)) if type(value) in (Size, FloatProxy) else value


def from_torch(value: Any) -> Any:
    """Give the number that one of these nodes stands for, and any other value as it is."""
    is_ours = type(value) in (torch.SymInt, torch.SymFloat, torch.SymBool) and type(value.node) is SizeNode
    return value.node.value if is_ours else value
