"""The inputs, outputs and run-time numbers of a region's loops.

The caller's arguments are named `a0`, `a1` and so on.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from thunder_core import IntegerProxy, NumberProxy, Proxy, Region, Size, TensorProxy
from thunder_core.ir.sizes import Atom, substitute
from thunder_loops.ir.extents import Extent, Unknown, extent_of
from thunder_loops.ir.loops import Access, Buffer
from thunder_prims.tags import OperatorTag

__all__ = ["Tensor"]


@dataclass(frozen=True)
class Number:
    """A run-time number, and the Python expression that computes it from the arguments."""

    name: str
    expression: str
    is_float: bool = False


@dataclass(frozen=True)
class Tensor:
    """An input or an output: a buffer, with a shape and strides."""

    buffer: Buffer
    shape: tuple[Extent, ...]
    strides: tuple[Extent, ...]

    @property
    def access(self) -> Access:
        """The access to its elements, with an axis for each dimension."""
        return Access(self.buffer, tuple(0 if n == 1 else stride for n, stride in zip(self.shape, self.strides)))


class Signature:
    """The tensors and the run-time numbers that a region's loops take and give.

    With `arguments`, it is specialized for their integers and strides, in place of those of the proxies. `examples`
    gives run-time integers, by name, other values than the traced ones to estimate with.
    """

    def __init__(
        self, region: Region, arguments: Sequence[Any] | None = None, examples: Mapping[str, int] | None = None
    ) -> None:
        self._examples = examples or {}
        self.numbers: dict[str, Number] = {}  # by expression
        self.positive: dict[Extent, None] = {}  # the symbolic sizes; the loops are right only if none is 0
        self._names = _argument_names(region)
        given = list(zip(region.inputs, arguments or ()))
        self._integers = {proxy.name: value for proxy, value in given if isinstance(proxy, IntegerProxy)}
        self._whole_sizes = {
            size.text
            for line in region.primitives
            for proxy in (*line.flat_proxy_args, *line.flat_proxy_outs)
            if isinstance(proxy, TensorProxy)
            for size in proxy.shape
            if isinstance(size, Size)
        }
        strides = {proxy.name: value.stride() for proxy, value in given if isinstance(value, torch.Tensor)}
        self.inputs: dict[int, Tensor] = {}  # by position
        for position, proxy in enumerate(region.inputs):
            if isinstance(proxy, TensorProxy):
                buffer = Buffer(self._names[proxy.name], proxy.dtype, 0, "input", proxy.storage)
                self.inputs[position] = self._tensor(buffer, proxy, strides.get(proxy.name, proxy.strides))
        self.outputs: list[Tensor] = []
        for number, proxy in enumerate(region.outputs):
            assert isinstance(proxy, TensorProxy)
            self.outputs.append(self._tensor(Buffer(f"out{number}", proxy.dtype, 0, "output"), proxy, proxy.strides))

    def extent(self, size: int | Size | IntegerProxy) -> Extent:
        """Convert a traced size to an extent, and note the run-time numbers that it needs."""
        size = substitute(size.as_size() if isinstance(size, IntegerProxy) else size, self._integers)
        if not isinstance(size, Size):
            return int(size)
        return sum(count * math.prod(map(self._unknown, atoms)) for atoms, count in size.terms.items())

    def shape(self, sizes: Sequence[int | Size]) -> tuple[Extent, ...]:
        """Convert a traced shape to extents, and note the symbolic ones in `positive`."""
        shape = tuple(map(self.extent, sizes))
        self.positive.update((extent, None) for extent in shape if not isinstance(extent, int))
        return shape

    def number(self, proxy: NumberProxy) -> Number:
        """The run-time number for a proxy among the region's inputs."""
        return self._number(self._names[proxy.name], proxy.python_type is float)

    def _number(self, expression: str, is_float: bool = False) -> Number:
        return self.numbers.setdefault(expression, Number(f"n{len(self.numbers)}", expression, is_float))

    def _unknown(self, atom: Atom) -> Extent:
        is_positive = atom.text in self._whole_sizes or (atom.minimum or 0) > 0
        name = self._number(_spell_atom(atom, self._names)).name
        return extent_of(Unknown(name, self._examples.get(name, atom.example), is_positive))

    def _tensor(self, buffer: Buffer, proxy: TensorProxy, strides: Sequence[int | Size]) -> Tensor:
        tensor = Tensor(buffer, self.shape(proxy.shape), tuple(map(self.extent, strides)))
        buffer.size = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.strides))
        return tensor


def structure_of(region: Region) -> Hashable:
    """A key that is equal for regions which differ only in their names, and so can run the same code."""
    names = _argument_names(region)
    storages: dict[object, int] = {}

    def describe(value: Any) -> Hashable:
        if isinstance(value, Proxy):
            return names[value.name]
        if isinstance(value, list | tuple):
            return tuple(map(describe, value))
        return (_spell(value, names), value.example == 1) if isinstance(value, Size) else repr(value)

    def declare(proxy: Proxy) -> Hashable:
        names.setdefault(proxy.name, f"t{len(names)}")
        if not isinstance(proxy, TensorProxy):
            return type(proxy).__name__, getattr(proxy, "minimum", None)
        storage = storages.setdefault(proxy.storage, len(storages))
        return proxy.dtype, describe(proxy.shape), describe(proxy.strides), storage

    inputs = tuple(map(declare, region.inputs))
    lines = tuple(
        (
            line.sym.id,
            OperatorTag.HALF_PRECISION in line.marks,
            describe((line.args, tuple(line.kwargs.items()))),
            *map(declare, line.flat_proxy_outs),
        )
        for line in region.primitives
    )
    return inputs, lines, describe(region.outputs)


def _argument_names(region: Region) -> dict[str, str]:
    return {proxy.name: f"a{position}" for position, proxy in enumerate(region.inputs)}


def _spell(size: int | Size, names: dict[str, str]) -> str:
    if not isinstance(size, Size):
        return str(size)
    terms = ([str(count), *(_spell_atom(atom, names) for atom in atoms)] for atoms, count in size.terms.items())
    return " + ".join(" * ".join(factors).removeprefix("1 * ") for factors in terms)


def _spell_atom(atom: Atom, names: dict[str, str]) -> str:
    if atom.operation is None:
        return names[atom.text]
    left, right = (_spell(operand, names) for operand in atom.operands)
    return (
        f"{atom.operation}({left}, {right})" if atom.operation.isalpha() else f"(({left}) {atom.operation} ({right}))"
    )
