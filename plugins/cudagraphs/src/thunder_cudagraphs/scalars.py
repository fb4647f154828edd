"""Turns the numbers that change between calls into tensors on the device, so that one graph serves every value.

A kernel takes a Python number as a parameter, which a capture freezes.
"""

from __future__ import annotations

from typing import Any

import torch

from thunder_core import (
    BoundSymbol,
    NumberProxy,
    Size,
    Symbol,
    Tag,
    TensorProxy,
    Trace,
    names_in,
    tensors_among,
    transform,
)
from thunder_cudagraphs import device
from thunder_cudagraphs.executor import cudagraphs_executor, wants_graphs
from thunder_prims import prims

# With narrower tensors PyTorch does not convert the number to their dtype first.
_DTYPES = (torch.float32, torch.float64, torch.int64)
_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64}


def _put_on_device(number: Any, dtype: torch.dtype, where: torch.device) -> torch.Tensor:
    return torch.full((), number, dtype=dtype, device=where)


device_scalar = Symbol(
    "device_scalar",
    lambda number, dtype, where: TensorProxy(shape=(), dtype=dtype, device=where),
    "cudagraphs.device_scalar",
    is_prim=True,
    executor=cudagraphs_executor,
    python_impl=_put_on_device,
)


@transform(stage="passes", position="last")
def device_scalars(trace: Trace) -> Trace:
    """Have pointwise lines take changing numbers as tensors on the device."""
    if not wants_graphs(trace):
        return trace
    body = trace.body
    rewriter = _Rewriter(trace, body)
    lines = [new for line in body for new in rewriter.rewritten(line)]
    return trace if lines == body else trace.with_body(lines)


class _Rewriter:
    """Rewrites the lines of one trace, with one device scalar for each number."""

    def __init__(self, trace: Trace, body: list[BoundSymbol]) -> None:
        self._trace = trace
        self._scalars: dict[tuple[str, torch.device], TensorProxy] = {}
        tensors = (tensor for line in body for tensor in tensors_among((*line.flat_proxy_args, *line.flat_proxy_outs)))
        self._sizes = names_in([tensor.shape for tensor in tensors])  # each of their values needs a graph anyway

    def rewritten(self, line: BoundSymbol) -> list[BoundSymbol]:
        """The line, taken apart and given tensors if that frees it of all its changing numbers."""
        on_tensors = (leaf for leaf in line.leaves() if tensors_among(leaf.flat_proxy_outs))
        readers = [leaf for leaf in on_tensors if any(map(self._changes, leaf.flat_args))]
        if not readers or Tag.RESTORES_ALIASING in line.marks or not all(map(self._can_take_tensors, readers)):
            return [line]
        return self._opened(line, readers)

    def _opened(self, line: BoundSymbol, readers: list[BoundSymbol]) -> list[BoundSymbol]:
        if line in readers:
            return self._trace.rewrite(line, lambda *args, **kwargs: self._with_tensors(line))
        if not any(leaf in readers for leaf in line.leaves()):
            return [line]
        return [new for part in line.subsymbols for new in self._opened(part, readers)]

    def _changes(self, value: Any) -> bool:
        return isinstance(value, (NumberProxy, Size)) and not names_in(value) <= self._sizes

    def _can_take_tensors(self, leaf: BoundSymbol) -> bool:
        # `pow` has other results for a number than for a tensor: with 0.5 it is a square root.
        is_arithmetic = leaf.sym is prims.full or (Tag.POINTWISE in leaf.sym.tags and leaf.sym is not prims.pow)
        return (
            is_arithmetic
            and leaf.output.device.type == device.DEVICE_TYPE
            and _operand_dtype(leaf) in _DTYPES
            and all(_python_type(arg) in _WIDEST for arg in leaf.args if self._changes(arg))
        )

    def _with_tensors(self, leaf: BoundSymbol) -> Any:
        def operand(arg: Any) -> Any:
            if not self._changes(arg):
                return arg
            scalar = self._scalar(arg, leaf.output.device)
            if scalar.dtype is not _operand_dtype(leaf):
                scalar = prims.convert_element_type(scalar, _operand_dtype(leaf))
            return prims.broadcast_in_dim(scalar, leaf.output.shape, ())

        if leaf.sym is prims.full:
            return prims.restride(operand(leaf.args[1]), leaf.output.strides)
        return leaf.sym(*map(operand, leaf.args))

    def _scalar(self, number: Any, where: torch.device) -> TensorProxy:
        key = number.name if isinstance(number, NumberProxy) else repr(number), where
        if key not in self._scalars:
            self._scalars[key] = device_scalar(number, _WIDEST[_python_type(number)], where)
        return self._scalars[key]


def _python_type(number: NumberProxy | Size) -> type:
    return int if isinstance(number, Size) else number.python_type


def _operand_dtype(leaf: BoundSymbol) -> torch.dtype:
    """The dtype that the numbers among a primitive's operands take. A condition comes first, and does not count."""
    return tensors_among([leaf.output, *leaf.args])[-1].dtype
