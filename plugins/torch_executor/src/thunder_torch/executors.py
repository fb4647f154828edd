"""The executors that are always on. `torch` calls PyTorch, and `python` calls any other symbol's `python_impl`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from thunder_core import BoundSymbol, OperatorExecutor, Symbol, Tag
from thunder_core.executors.base import Implementation
from thunder_core.ir.printing import Printer
from thunder_torch.primitives import IMPLEMENTATIONS

__all__ = ["python_executor", "torch_executor"]

_NAMESPACES = ("torch", "torch.Tensor", "torch.nn.functional", "torch.special", "torch.linalg", "torch.fft")


def _public_module(function: Any) -> str | None:
    name = getattr(function, "__name__", "")
    for path in _NAMESPACES:
        if getattr(functools.reduce(getattr, path.split(".")[1:], torch), name, None) is function:
            return path
    return None


class _CallingExecutor(OperatorExecutor):
    """Claims a line by calling the function that `function_for` finds, so that no operator needs registering."""

    def __init__(self, name: str, version: str, priority: int) -> None:
        super().__init__(name, version, priority=priority, always=True)
        self._shared: dict[tuple[Any, int], Implementation] = {}

    def function_for(self, line: BoundSymbol) -> Callable[..., Any] | None:
        """The function that runs a line, or `None` to decline it."""
        return line.sym.python_impl

    def implementation(self, line: BoundSymbol) -> Implementation | None:
        if line.sym.id in self.implementations:
            return self.implementations[line.sym.id]
        function = self.function_for(line)
        if function is None:
            return None
        if Tag.OPAQUE in line.sym.tags or line.sym.module is None:  # made for one call, and not worth keeping
            return self._implement(line.sym, function)
        key = line.sym.id, id(function)
        if key not in self._shared:
            self._shared[key] = self._implement(line.sym, function)
        return self._shared[key]

    def _implement(self, symbol: Symbol, function: Callable[..., Any]) -> Implementation:
        module = _public_module(function)
        name = function.__name__ if module else symbol.name
        operator = Symbol(name, symbol.meta, symbol.id, executor=self, module=module, python_impl=function)
        operator.tags = symbol.tags
        operator.writes = symbol.writes
        operator.python_printer = symbol.python_printer or _PRINTERS.get(name if module else "")
        return Implementation(operator)


class TorchExecutor(_CallingExecutor):
    """Runs each primitive, and each symbol that stands for a function of PyTorch, by calling PyTorch."""

    def function_for(self, line: BoundSymbol) -> Callable[..., Any] | None:
        if line.sym.module == "prims":
            return IMPLEMENTATIONS.get(line.sym.name) if line.sym.is_prim else None
        return (line.spelling or line.sym.python_impl) if line.sym.calls_pytorch else None


def _print_subscript(line: BoundSymbol, printer: Printer) -> str:
    def part(index: Any) -> str:
        if not isinstance(index, slice):
            return printer.value(index)
        start, stop, step = (
            "" if bound is None else printer.value(bound) for bound in (index.start, index.stop, index.step)
        )
        return f"{start}:{stop}:{step}" if step else f"{start}:{stop}"

    tensor, index = line.args
    indexes = index if type(index) is tuple and len(index) > 1 else (index,)
    return printer.assignment(line, f"{tensor.name}[{', '.join(map(part, indexes))}]")


_PRINTERS = {"__getitem__": _print_subscript}

torch_executor = TorchExecutor("torch", torch.__version__, priority=10)
"""The executor that runs lines by calling PyTorch."""

python_executor = _CallingExecutor("python", "3", priority=0)
"""The executor of last resort, which calls a symbol's `python_impl`."""

python_executor.is_capturable = False
