"""Pads the odd sizes of large 16-bit products, such as a vocabulary of 50,257.

cuBLAS has its fast kernels only for rows that start at multiples of 16 bytes. Zeros change no sum, and the padding
fuses with what makes an operand, as the cut does with what reads the result.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from thunder_core import BoundSymbol, Executor, TensorProxy, Trace, transform
from thunder_core.ir.sizes import example
from thunder_prims import clang, prims
from thunder_triton.transforms import devices_among

MULTIPLE = 8
LEAST_SIZE = 512  # of all three. In a smaller product, copying an operand takes as long as multiplying it


@transform(stage="passes", position="first")
def pad_odd_products(trace: Trace, *, executors_list: Sequence[Executor]) -> Trace:
    """Give each large product of 16-bit matrices a depth and a width that are multiples of 8."""
    devices = devices_among(executors_list)
    chosen = {id(line) for line in trace.body if devices and any(_is_odd(leaf, devices) for leaf in line.leaves())}
    if not chosen:
        return trace
    padder = _Padder(trace)
    lines: list[BoundSymbol] = []
    for line in trace.body:
        leaves = list(line.leaves()) if id(line) in chosen else []
        for part in leaves if all(leaf.sym.is_prim for leaf in leaves) and leaves else [line]:
            is_padded = not part.subsymbols and _is_odd(part, devices)
            lines += trace.rewrite(part, functools.partial(padder.product, part)) if is_padded else [part]
    return trace.with_body(lines)


def _is_odd(line: BoundSymbol, devices: set[str]) -> bool:
    if line.sym not in (prims.linear, prims.matmul) or line.output.device.type not in devices:
        return False
    left, right = line.args[:2]
    if left.dtype not in (torch.float16, torch.bfloat16) or right.ndim != 2:
        return False
    sizes = math.prod(map(example, left.shape[:-1])), *map(example, right.shape)
    is_transposed = left.ndim == 2 and example(left.strides[0]) == 1
    return min(sizes) >= LEAST_SIZE and any(map(_missing, (*right.shape, *left.shape[:is_transposed])))


def _missing(size: object) -> int:
    return -size % MULTIPLE if isinstance(size, int) else 0


class _Padder:
    """Pads the operands of one trace's products. What several of them read through views is padded once."""

    def __init__(self, trace: Trace) -> None:
        leaves = (leaf for line in trace.body for leaf in line.leaves())
        self._views = {leaf.output.name: leaf for leaf in leaves if leaf.sym in (prims.transpose, prims.reshape)}
        self._visible = {proxy.name for line in trace.body for proxy in (*line.flat_proxy_args, *line.flat_proxy_outs)}
        self._done: dict[tuple[str, tuple[int, ...]], TensorProxy] = {}

    def product(
        self, line: BoundSymbol, left: TensorProxy, right: TensorProxy, *biases: TensorProxy | None
    ) -> TensorProxy:
        is_transposed = left.ndim == 2 and example(left.strides[0]) == 1  # then its rows are neighbours in memory
        counts = [
            _missing(size) if is_transposed or axis == left.ndim - 1 else 0 for axis, size in enumerate(left.shape)
        ]
        rest = (None if t is None else self._padded(t, tuple(map(_missing, t.shape))) for t in (right, *biases))
        result = line.sym(self._padded(left, tuple(counts)), *rest)
        shape = line.output.shape
        return clang.with_strides(prims.slice(result, (0,) * len(shape), shape, (1,) * len(shape)), line.output.strides)

    def _padded(self, tensor: TensorProxy, counts: tuple[int, ...]) -> TensorProxy:
        if not any(counts):
            return tensor
        if (tensor.name, counts) not in self._done:
            view = self._through_view(tensor, counts)
            padding = tuple((0, count) for count in counts)
            self._done[tensor.name, counts] = prims.pad(tensor, 0.0, padding) if view is None else view
        return self._done[tensor.name, counts]

    def _through_view(self, tensor: TensorProxy, counts: tuple[int, ...]) -> TensorProxy | None:
        view = self._views.get(tensor.name)
        if view is None or view.args[0].name not in self._visible:
            return None
        base, arrangement = view.args
        if view.sym is prims.transpose:
            of_base = tuple(counts[arrangement.index(axis)] for axis in range(base.ndim))
            return prims.transpose(self._padded(base, of_base), arrangement)
        if (
            any(counts[:-1])
            or not base.ndim
            or not isinstance(base.shape[-1], int)
            or base.shape[-1] != tensor.shape[-1]
        ):
            return None
        padded = self._padded(base, (*[0] * (base.ndim - 1), counts[-1]))
        return prims.reshape(padded, (*tensor.shape[:-1], padded.shape[-1]))
