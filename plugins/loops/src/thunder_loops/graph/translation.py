"""From a region's primitives to a graph of values."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_core import BoundSymbol, Decline, IntegerProxy, NumberProxy, Region, Size, Tag, TensorProxy
from thunder_core.ir.sizes import known_equal
from thunder_loops.graph import builders, statistics
from thunder_loops.graph.builders import Shape, apply, cast, constant
from thunder_loops.graph.few_rows import FewRows
from thunder_loops.graph.slice_updates import SliceTranslator
from thunder_loops.graph.values import (
    Gathered,
    Graph,
    MatmulValue,
    Pointwise,
    Rearranged,
    Scanned,
    Scattered,
    Stored,
    Value,
    Walk,
    Write,
)
from thunder_loops.ir.extents import Extent, estimate, numel
from thunder_loops.ir.loops import Access, can_raise
from thunder_loops.signature import Signature
from thunder_loops.target import Target
from thunder_prims.tags import OperatorTag

_RULES: dict[str, Callable[..., Any]] = {}
_SWEEPS = ("cumsum", "index_add", "index_copy", "scatter", "scatter_add")


class Unsupported(Exception):
    """The region cannot be written as loops."""


def can_lower(line: BoundSymbol, *, has_sweeps: bool = False, places: bool = False) -> bool | Decline:
    """Whether a primitive can be written as loops. A pointwise one becomes an instruction of the same name.

    Scatters and scans need a target that has code for a `Sweep`, and writes at an index one that has `place`.
    """
    has_rule = line.sym.name in _RULES and (has_sweeps or line.sym.name not in _SWEEPS)
    if line.sym.name == "index_copy_":  # with one index, no element is written twice
        has_rule = places and line.args[0].ndim > 0 and all(known_equal(size, 1) for size in line.args[2].shape)
    if not str(line.sym.id).startswith("prims.") or not (has_rule or Tag.POINTWISE in line.sym.tags):
        return Decline(f"it has no loop for {line.sym.name}")
    if line.sym.name == "slice_scatter":
        a, source, starts, _, steps = line.args
        for *numbers, step in zip(a.shape, source.shape, starts, steps):
            if not known_equal(step, 1) and not all(isinstance(number, int) for number in (*numbers, step)):
                return Decline("it scatters with a step only along axes of a known size")
    if any(isinstance(arg, complex) or getattr(arg, "python_type", None) is complex for arg in _numbers(line)):
        return Decline("it has no complex numbers")
    return True


def _numbers(line: BoundSymbol) -> list[Any]:
    return [arg for arg in line.args if not isinstance(arg, TensorProxy)]


def translate(region: Region, signature: Signature, target: Target) -> Graph:
    """Build the graph of values for a region."""
    translator = _Translator(region, signature, target)
    for position, tensor in signature.inputs.items():
        translator.values[region.inputs[position].name] = Stored(tensor.shape, tensor.buffer.dtype, (), tensor.access)
    for line in region.primitives:
        translator.add(line)
        made = (translator.values.get(out.name) for out in line.flat_proxy_outs)
        translator.graph.results.append(tuple(value for value in made if value is not None))
    for proxy, tensor in zip(region.outputs, signature.outputs):
        translator.graph.outputs.append((translator.slice_translator.value_of(proxy.name), tensor.access))
    return translator.graph


def _rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register the rule for primitives of these names. It takes their arguments, with values for tensors."""

    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        _RULES.update(dict.fromkeys(names or [rule.__name__], rule))
        return rule

    return register


class _Translator:
    """Applies the rule of each primitive in turn."""

    shapes: list[Shape]  # of the current line's results
    name: str  # of its primitive

    def __init__(self, region: Region, signature: Signature, target: Target) -> None:
        self.values: dict[str, Value] = {}
        self.slice_translator = SliceTranslator(region.primitives, self.values)
        self.graph = Graph()
        self._signature = signature
        self._target = target
        self._few_rows = FewRows(target.repeats_norms)

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    def add(self, line: BoundSymbol) -> None:
        outputs = [output for output in line.flat_outs if isinstance(output, TensorProxy)]
        self.name = line.sym.name
        self.shapes = [self._signature.shape(output.shape) for output in outputs]
        if self.slice_translator.translate(line):
            return
        is_approximated = OperatorTag.HALF_PRECISION in line.marks and self.name in self._target.approximated
        if is_approximated and outputs[0].dtype.is_floating_point and outputs[0].dtype is not torch.float64:
            self.name = f"approximate_{self.name}"
        keywords = {name: self._argument(value) for name, value in line.kwargs.items()}
        if line.sym.id in self._target.rules:
            result = self._target.rules[line.sym.id](self.shapes, *self._argument(line.args), **keywords)
        else:
            result = _RULES.get(self.name, _Translator.pointwise)(self, *self._argument(line.args), **keywords)
        self.values.update(zip((output.name for output in outputs), result if isinstance(result, tuple) else [result]))

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, TensorProxy):
            return self.slice_translator.value_of(argument.name)
        if isinstance(argument, Size | IntegerProxy):
            return self._signature.extent(argument)
        return tuple(map(self._argument, argument)) if isinstance(argument, list | tuple) else argument

    def _operand(self, operand: Any, dtype: torch.dtype) -> Value:
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, NumberProxy):
            number = self._signature.number(operand)
            return cast(
                Pointwise((), torch.float64 if number.is_float else torch.int64, (), "parameter", number.name), dtype
            )
        return constant(operand, dtype) if isinstance(operand, float) else builders.scalar(operand, dtype)

    def pointwise(self, *operands: Any) -> Value:
        dtype = [operand.dtype for operand in operands if isinstance(operand, Value)][-1]
        if self.name == "pow" and isinstance(operands[1], int | float):
            return builders.power(*operands)
        if self.name == "add" and (folded := _added_in_place(*operands) or _added_in_place(*operands[::-1])):
            return folded
        result = apply(self.name, *(self._operand(operand, dtype) for operand in operands))
        if can_raise(self.name, result.dtype):
            self.graph.checks.append(result)
        return result

    @_rule()
    def polygamma(self, n: int, a: Value) -> Value:
        return apply("polygamma", a, attribute=n)

    @_rule()
    def convert_element_type(self, a: Value, dtype: torch.dtype) -> Value:
        return cast(a, dtype)

    @_rule("detach", "restride", "with_history")
    def same_elements(self, a: Value, *layout: Any, **named_layout: Any) -> Value:
        return a

    @_rule()
    def full(self, shape: Shape, value: Any, *, device: torch.device, dtype: torch.dtype) -> Value:
        return builders.filled(self.shape, self._operand(value, dtype))

    @_rule()
    def iota(self, length: Extent, *, start: Extent, step: Extent, device: torch.device, dtype: torch.dtype) -> Value:
        return cast(builders.positions(self.shape, [step], start), dtype)

    @_rule()
    def uniform_philox(self, shape: Shape, seed: Value) -> Value:
        return apply("uniform_philox", seed, builders.row_major_positions(self.shape), dtype=torch.float32)

    @_rule()
    def broadcast_in_dim(self, a: Value, shape: Shape, broadcast_dimensions: Sequence[int]) -> Value:
        return builders.broadcast(a, self.shape, broadcast_dimensions)

    @_rule()
    def reshape(self, a: Value, shape: Shape) -> Value:
        return builders.reshaped(a, self.shape)

    @_rule()
    def squeeze(self, a: Value, dims: Sequence[int]) -> Value:
        kept = [dim for dim in range(len(a.shape)) if dim not in dims]
        walks = [Walk(None if dim in dims else kept.index(dim)) for dim in range(len(a.shape))]
        return builders.rearranged(a, self.shape, walks)

    @_rule()
    def transpose(self, a: Value, permutation: Sequence[int]) -> Value:
        return builders.rearranged(a, self.shape, [Walk(permutation.index(dim)) for dim in range(len(a.shape))])

    @_rule()
    def slice(self, a: Value, starts: Shape, ends: Shape, steps: Shape) -> Value:
        return builders.rearranged(a, self.shape, list(map(Walk, range(len(a.shape)), steps, starts)))

    @_rule()
    def flip(self, a: Value, dims: Sequence[int]) -> Value:
        walks = [Walk(dim, -1, size - 1) if dim in dims else Walk(dim) for dim, size in enumerate(a.shape)]
        return builders.rearranged(a, self.shape, walks)

    @_rule()
    def cat(self, tensors: Sequence[Value], dim: int) -> Value:
        return builders.joined(tensors, dim)

    @_rule()
    def pad(self, a: Value, value: Any, padding: Sequence[tuple[Extent, Extent]]) -> Value:
        return builders.padded(a, padding, self._operand(value, a.dtype))

    @_rule()
    def slice_scatter(self, a: Value, source: Value, starts: Shape, ends: Shape, steps: Shape) -> Value:
        def replaced(part: Value, dim: int) -> Value:
            if dim == len(starts):
                return source
            walks = [Walk(d, steps[d], starts[d]) if d == dim else Walk(d) for d in range(len(starts))]
            sliced = builders.rearranged(part, builders.resized(part.shape, dim, source.shape[dim]), walks)
            return builders.scattered(part, replaced(sliced, dim + 1), dim, starts[dim], steps[dim])

        return replaced(a, 0)

    @_rule()
    def take(self, a: Value, index: Value, dim: int) -> Value:
        after = range(dim + len(index.shape), len(self.shape))
        spread = builders.broadcast(self._checked(index, a.shape[dim]), self.shape, range(dim, after.start))
        return self._gathered(a, spread, [*map(Walk, range(dim)), None, *map(Walk, after)])

    @_rule()
    def take_along_axis(self, a: Value, index: Value, dim: int) -> Value:
        if not a.shape:
            a = builders.reshaped(a, (1,))
        walks = [None if other == dim else Walk(other) for other in range(len(a.shape))]
        return self._gathered(a, self._checked(index, a.shape[dim]), walks)

    @_rule()
    def cumsum(self, a: Value, dim: int) -> Value:
        return Scanned(a.shape, a.dtype, (a,), dim)

    @_rule("index_add", "index_copy")
    def index_update(self, a: Value, dim: int, index: Value, source: Value) -> Value:
        return self._scattered(
            a, dim, builders.broadcast(self._checked(index, a.shape[dim]), source.shape, [dim]), source
        )

    @_rule("scatter", "scatter_add")
    def scatter(self, a: Value, dim: int, index: Value, source: Value) -> Value:
        used = builders.rearranged(source, index.shape, [*map(Walk, range(len(index.shape)))])
        return self._scattered(a, dim, self._checked(index, a.shape[dim]), used)

    def _scattered(self, a: Value, dim: int, index: Value, source: Value) -> Value:
        if 0 in source.shape:
            return a
        if 0 in a.shape:
            raise IndexError("index out of range: the tensor is empty")
        return Scattered(a.shape, a.dtype, (a, source, index), dim, adds=self.name.endswith("add"))

    def _checked(self, index: Value, extent: Extent) -> Value:
        checked = apply("checked_index", cast(index, torch.int64), attribute=extent)
        self.graph.checks.append(checked)
        return checked

    def _gathered(self, a: Value, index: Value, walks: Sequence[Walk | None]) -> Value:
        if 0 in a.shape and 0 not in self.shape:
            raise IndexError("index out of range: the tensor is empty")
        return Gathered(self.shape, a.dtype, (a, index), tuple(walks))

    @_rule("sum", "prod", "amax", "amin")
    def reduction(self, a: Value, dims: Sequence[int]) -> Value:
        online = statistics.online_exp_sum(a, dims, self._target) if self.name == "sum" else None
        return online or builders.reduced(self.name, a, dims)

    @_rule("argmax", "argmin")
    def position_of_extreme(self, a: Value, dim: int) -> Value:
        extreme = builders.reduced(self.name.replace("arg", "a"), a, [dim])
        is_extreme = apply("eq", a, builders.unreduced(extreme, a.shape, [dim]))
        if a.dtype.is_floating_point:
            is_extreme = apply("bitwise_or", is_extreme, apply("ne", a, a))
        length = a.shape[dim]
        dtype = torch.int32 if isinstance(length, int) and length < 2**31 else torch.int64  # twice the lanes
        index = cast(builders.positions(a.shape, [int(other == dim) for other in range(len(a.shape))]), dtype)
        candidates = apply("where", is_extreme, index, builders.scalar(length - 1, dtype))
        return cast(builders.reduced("amin", candidates, [dim]), torch.int64)

    @_rule()
    def var_mean(self, a: Value, dims: Sequence[int], *, correction: Any) -> tuple[Value, Value]:
        x = builders.widened(a)
        count = builders.scalar(numel(a.shape[dim] for dim in dims), x.dtype)
        mean, squares = statistics.mean_and_squared_deviations(x, dims, self._target)
        freedom = apply("maximum", apply("sub", count, self._operand(correction, x.dtype)), constant(0, x.dtype))
        return cast(apply("div", squares, freedom), a.dtype), cast(mean, a.dtype)

    @_rule()
    def matmul(self, a: Value, b: Value) -> Value:
        return cast(self._matmul(a, b), a.dtype)

    @_rule()
    def linear(self, a: Value, weight: Value, bias: Value | None) -> Value:
        transposed = builders.rearranged(weight, weight.shape[::-1], [Walk(1), Walk(0)])
        result = self._matmul(a, transposed)
        if bias is not None:
            result = apply(
                "add", result, builders.broadcast(cast(bias, result.dtype), self.shape, [len(self.shape) - 1])
            )
        return cast(result, a.dtype)

    def _matmul(self, a: Value, b: Value) -> Value:
        rows = numel(a.shape[:-1])
        if (
            len(b.shape) == 2
            and isinstance(rows, int)
            and 0 not in (rows, *b.shape)
            and self._target.is_reduction(rows, b)
        ):
            return builders.reshaped(self._few_rows.matmul(a, b), self.shape)
        return _matmul(a, b, self.shape, self._target)

    @_rule()
    def copy_(self, source: Value, destination: Value) -> tuple[()]:
        self.graph.writes.append(Write(source, _place_of(destination)))
        return ()

    @_rule()
    def index_copy_(self, a: Value, dim: int, index: Value, source: Value) -> tuple[()]:
        whole = _place_of(a)
        strides = builders.resized(whole.strides, dim, 0)
        destination = whole._replace(strides=strides, gathered=((whole.strides[dim], a.shape[dim]),))
        self.graph.writes.append(Write(source, destination, builders.reshaped(index, ())))
        return ()


def _place_of(destination: Value) -> Access:
    if not (isinstance(destination, Stored) and destination.access.buffer.is_input):
        raise Unsupported("it writes to a tensor that is no plain view of an input")
    return destination.access


def _added_in_place(scattered: Any, other: Any) -> Value | None:
    """`scattered + other` as one scatter into `other`, if the first adds to zeros, as an embedding's gradient does."""
    if not (isinstance(scattered, Scattered) and scattered.adds and isinstance(other, Value)):
        return None
    base, *rest = scattered.operands
    while isinstance(base, Rearranged):
        (base,) = base.operands
    is_zero = isinstance(base, Pointwise) and base.op == "constant" and base.attribute == 0
    is_wide = other.dtype.itemsize >= 4  # in 16 bits, each small term would be rounded away by itself
    if not is_zero or not is_wide or (other.shape, other.dtype) != (scattered.shape, scattered.dtype):
        return None
    return dataclasses.replace(scattered, operands=(other, *rest))


def _matmul(a: Value, b: Value, shape: Shape, target: Target) -> Value:
    """Multiply matrices. The result for 16-bit floats is a float32, and the right operand is widened as it is read."""
    dtype = builders.widened(a).dtype
    if 0 in a.shape + b.shape:
        return builders.filled(shape, constant(0, dtype))
    depth = a.shape[-1]
    if len(b.shape) == 1:
        b = builders.reshaped(b, (depth, 1))
    if len(b.shape) == 2 or len(a.shape) == 1:
        a = builders.reshaped(a, (numel(a.shape[:-1]), depth))  # the same matrix for every batch: they are just rows
    batch = shape[: max(len(a.shape), len(b.shape)) - 2]
    rank = len(batch) + 2
    a, b = (builders.broadcast(x, (*batch, *x.shape[-2:]), range(rank - len(x.shape), rank)) for x in (a, b))
    matmul_shape = (*batch, a.shape[-2], b.shape[-1])
    if all(isinstance(size, int) and size <= target.tiny_matrix for size in b.shape[-2:]):
        terms = (*matmul_shape, depth)
        a = builders.broadcast(cast(a, dtype), terms, [*range(rank - 1), rank])
        b = builders.rearranged(cast(b, a.dtype), terms, [*map(Walk, range(rank - 2)), Walk(rank), Walk(rank - 1)])
        return builders.reshaped(builders.reduced("sum", apply("mul", a, b), [rank]), shape)
    if not target.multiplies_narrow(a.dtype, estimate(a.shape[-2]), depth):
        a = cast(a, dtype)
    return builders.reshaped(MatmulValue(matmul_shape, dtype, (a, b)), shape)
