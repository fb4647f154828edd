"""From a region's primitives to calls of nvFuser's operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_core import BoundSymbol, IntegerProxy, NumberProxy, Region, Size, TensorProxy, names_in, tensors_among
from thunder_core.ir import layout
from thunder_core.ir.sizes import Int, known_equal, known_same_shape
from thunder_nvfuser import philox, pointwise
from thunder_nvfuser.program import SYMBOLIC, Builder, Input, Value
from thunder_prims.dtypes import accumulation_dtype, can_skip_cast

RULES: dict[str, Callable[..., Any]] = {}

_SCALAR_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_REDUCTIONS = {"sum": "sum", "prod": "prod", "amax": "max", "amin": "min"}
_COMPARING = pointwise.PREDICATES | {"amax", "amin"}


def _rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register the rule for primitives of these names. It takes their own arguments."""

    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names or [rule.__name__], rule))
        return rule

    return register


def _leading_to_comparisons(lines: Sequence[BoundSymbol]) -> set[BoundSymbol]:
    """The lines whose results are compared. They keep every rounding, so that a recomputed `x` still has `x.amax()`."""
    found: set[BoundSymbol] = set()
    compared: set[str] = set()
    for line in reversed(lines):
        floats = [tensor.name for tensor in tensors_among(line.flat_proxy_args) if tensor.dtype.is_floating_point]
        if floats and (line.sym.name in _COMPARING or not compared.isdisjoint(names_in(line.flat_proxy_outs))):
            found.add(line)
            compared.update(floats)
    return found


class Translation:
    """The calls for a region's primitives. Each method that is named after a primitive is its rule."""

    line: BoundSymbol  # the one being translated

    def __init__(self, region: Region, lossy_casts: bool) -> None:
        self.builder = Builder()
        self.values: dict[str, Value] = {}
        self.writes: list[tuple[Value, TensorProxy]] = []
        self.index_checks: dict[Value, None] = {}  # each is 0 if an index was out of range
        self.exact_lines = _leading_to_comparisons(region.primitives)
        self._scalars: dict[str, Value] = {}
        self._axes: dict[str, tuple[Value, int]] = {}  # where an input has each symbolic size
        for tensor in tensors_among(region.inputs):
            value = self.values[tensor.name] = Value(tensor.dtype, tensor.ndim)
            shape = tuple(SYMBOLIC if isinstance(size, Size) else size for size in tensor.shape)
            self.builder.inputs.append(Input(value, tensor.name, shape))
            for axis, size in enumerate(tensor.shape):
                self._axes.setdefault(str(size), (value, axis))
        for self.line in region.primitives:
            self._lossy_casts = lossy_casts and self.line not in self.exact_lines
            result = RULES.get(self.line.sym.name, Translation.pointwise)(self, *self.line.args, **self.line.kwargs)
            names = (out.name for out in tensors_among(self.line.flat_outs))
            self.values.update(zip(names, result if isinstance(result, tuple) else [result], strict=True))

    def tensor(self, proxy: TensorProxy, dtype: torch.dtype | None = None, exact: bool = False) -> Value:
        """A proxy's value as `dtype`, by the shortest chain of casts. An `exact` one keeps every rounding."""
        return self._shortest_cast(self.values[proxy.name], dtype or proxy.dtype, self._lossy_casts and not exact)

    def _shortest_cast(self, value: Value, dtype: torch.dtype, lossy: bool) -> Value:
        maker = self.builder.makers.get(value)
        if maker is None or maker.name != "cast":
            return self.builder.cast(value, dtype)
        source = maker.args[0]
        if can_skip_cast(source.dtype, value.dtype, dtype, lossy):
            return self._shortest_cast(source, dtype, lossy)
        return self.builder.cast(value, dtype)

    def size(self, size: Int) -> int | Value:
        """A size as a constant or a scalar.

        One that an input has is read from it, so that nvFuser knows them to be equal.
        """
        if not isinstance(size, (Size, IntegerProxy)):
            return int(size)
        text = size.name if isinstance(size, IntegerProxy) else size.text
        if text in self._axes:
            return self.builder.call("size", torch.int64, None, *self._axes[text])
        return self._scalar_input(text, torch.int64)

    def sizes(self, sizes: Sequence[Int]) -> list[int | Value]:
        """`size` for each of a shape."""
        return list(map(self.size, sizes))

    def number(self, number: Any, dtype: torch.dtype) -> Value:
        """A constant or a run-time number, as a scalar of this dtype."""
        if isinstance(number, Size):
            return self.builder.cast(self._scalar_input(number.text, torch.int64), dtype)
        if isinstance(number, NumberProxy):
            return self.builder.cast(self._scalar_input(number.name, _SCALAR_DTYPES[number.python_type]), dtype)
        return self.builder.constant(number, dtype)

    def _scalar_input(self, expression: str, dtype: torch.dtype) -> Value:
        if expression not in self._scalars:
            self._scalars[expression] = Value(dtype, None)
            self.builder.inputs.append(Input(self._scalars[expression], expression))
        return self._scalars[expression]

    def result(self, name: str, /, *args: Any, **kwargs: Any) -> Value:
        """A call that has the dtype and the rank of the line's result."""
        return self.builder.call(name, self.line.output.dtype, self.line.output.ndim, *args, **kwargs)

    def pointwise(self, *operands: Any) -> Value:
        """The rule for every pointwise primitive. It computes 16-bit floats in float32."""
        name = self.line.sym.name
        dtype = tensors_among(operands)[-1].dtype
        wide = accumulation_dtype(dtype)
        compares = name in pointwise.PREDICATES

        def prepared(operand: Any) -> Any:
            if isinstance(operand, TensorProxy):
                return self.tensor(operand, wide if operand.dtype == dtype else None)
            if isinstance(operand, (Size, NumberProxy)):
                return self.builder.cast(self.number(operand, dtype if compares else wide), wide)
            return torch.tensor(operand, dtype=dtype, device="cpu").item() if compares and wide != dtype else operand

        result = pointwise.apply(self.builder, name, wide, *map(prepared, operands))
        return self.builder.cast(result, self.line.output.dtype)

    @_rule()
    def convert_element_type(self, a: TensorProxy, dtype: torch.dtype) -> Value:
        """Each reader shortens the chain for itself, since one may need a rounding that another does not."""
        return self.tensor(a, dtype, exact=True)

    @_rule("detach", "restride", "with_history")
    def same_elements(self, a: TensorProxy, *rest: Any, **named: Any) -> Value:
        return self.values[a.name]

    @_rule()
    def full(self, shape: Sequence[Int], value: Any, *, device: torch.device, dtype: torch.dtype) -> Value:
        wide = accumulation_dtype(dtype)
        filled = self.builder.call("full", wide, len(shape), self.sizes(shape), self.number(value, wide), wide)
        return self.builder.cast(filled, dtype)

    @_rule()
    def iota(self, length: Int, *, start: Int, step: Int, device: torch.device, dtype: torch.dtype) -> Value:
        return self.builder.cast(self._iota(length, start, step), dtype)

    def _iota(self, length: Int, start: Int = 0, step: Int = 1) -> Value:
        first = self.number(start, torch.int64)
        stride = self.number(step, torch.int64)
        return self.builder.call("iota", torch.int64, 1, self.size(length), first, stride, torch.int64)

    def _along(self, axis: int, shape: Sequence[Int], step: Int = 1) -> Value:
        """Each element's index on one axis, times `step`."""
        indices = self._iota(shape[axis], 0, step)
        return self.builder.call("broadcast_in_dim", torch.int64, len(shape), indices, self.sizes(shape), [axis])

    @_rule()
    def uniform(self, shape: Sequence[Int], low: Any, high: Any, *, device: torch.device, dtype: torch.dtype) -> Value:
        return self._random("uniform", low, high, shape, dtype)

    @_rule()
    def randn(self, shape: Sequence[Int], *, device: torch.device, dtype: torch.dtype) -> Value:
        return self._random("normal", 0.0, 1.0, shape, dtype)

    def _random(self, name: str, first: Any, second: Any, shape: Sequence[Int], dtype: torch.dtype) -> Value:
        """With no seed, nvFuser draws on PyTorch's generator, also under a CUDA graph."""
        numbers = (self.number(x, torch.float64) for x in (first, second))
        result = Value(dtype, len(shape))
        self.builder.fresh_call(name, [result], *numbers, self.sizes(shape), dtype=dtype)
        return result

    @_rule()
    def uniform_philox(self, shape: Sequence[Int], seed: TensorProxy) -> Value:
        spread = self.builder.call(
            "broadcast_in_dim", torch.int64, len(shape), self.tensor(seed), self.sizes(shape), []
        )
        positions = self.builder.pointwise("bitwise_and", spread, 0)
        for axis, step in enumerate(layout.contiguous_strides(shape)):
            positions = self.builder.pointwise("add", positions, self._along(axis, shape, step))
        return philox.uniform(self.builder, positions, spread)

    @_rule()
    def broadcast_in_dim(self, a: TensorProxy, shape: Sequence[Int], broadcast_dimensions: Sequence[int]) -> Value:
        if known_same_shape(a.shape, shape):
            return self.values[a.name]
        return self.result("broadcast_in_dim", self.tensor(a), self.sizes(shape), list(broadcast_dimensions))

    @_rule()
    def reshape(self, a: TensorProxy, shape: Sequence[Int]) -> Value:
        return self._reshaped(self.values[a.name], a.shape, shape)

    def _reshaped(self, value: Value, old: Sequence[Int], new: Sequence[Int]) -> Value:
        """Adding or dropping axes of size 1 is not written as a reshape, which would limit nvFuser's schedules."""
        call = self.builder.call
        dtype = value.dtype
        if known_same_shape(old, new):
            return value
        before, after = ([axis for axis, size in enumerate(s) if not known_equal(size, 1)] for s in (old, new))
        if not known_same_shape([old[axis] for axis in before], [new[axis] for axis in after]):
            return call("reshape", dtype, len(new), value, self.sizes(new))
        if len(before) < len(old):
            value = call("squeeze", dtype, len(before), value, [axis for axis in range(len(old)) if axis not in before])
        if len(after) < len(new):
            value = call("broadcast_in_dim", dtype, len(new), value, self.sizes(new), after)
        return value

    @_rule()
    def squeeze(self, a: TensorProxy, dims: Sequence[int]) -> Value:
        return self.result("squeeze", self.tensor(a), list(dims)) if dims else self.values[a.name]

    @_rule()
    def transpose(self, a: TensorProxy, permutation: Sequence[int]) -> Value:
        if list(permutation) == sorted(permutation):
            return self.values[a.name]
        return self.result("permute", self.tensor(a), list(permutation))

    @_rule()
    def slice(self, a: TensorProxy, starts: Sequence[Int], ends: Sequence[Int], steps: Sequence[Int]) -> Value:
        if known_same_shape(a.shape, self.line.output.shape):
            return self.values[a.name]
        return self.result("slice", self.tensor(a), self.sizes(starts), self.sizes(ends))

    @_rule()
    def cat(self, tensors: Sequence[TensorProxy], dim: int) -> Value:
        return self.result("cat", list(map(self.tensor, tensors)), dim)

    @_rule()
    def pad(self, a: TensorProxy, value: Any, padding: Sequence[tuple[Int, Int]]) -> Value:
        if a.ndim == 0:
            return self.values[a.name]
        widths = self.sizes([width for pair in reversed(padding) for width in pair])
        return self.result("pad", self.tensor(a), widths, self.number(value, accumulation_dtype(a.dtype)))

    @_rule()
    def slice_scatter(
        self, a: TensorProxy, source: TensorProxy, starts: Sequence[Int], ends: Sequence[Int], steps: Sequence[Int]
    ) -> Value:
        op = self.builder.pointwise
        inside = None
        for axis, (start, count) in enumerate(zip(starts, source.shape)):
            if not known_equal(count, a.shape[axis]):
                here = self._within(self._along(axis, a.shape), start, start + count)
                inside = here if inside is None else op("logical_and", inside, here)
        if inside is None:
            return self.values[source.name]
        padding = [(start, size - start - count) for start, size, count in zip(starts, a.shape, source.shape)]
        return op("where", inside, self.pad(source, 0, padding), self.tensor(a))

    def _within(self, index: Value, start: Int, end: Int) -> Value:
        op = self.builder.pointwise
        low = self.number(start, torch.int64)
        high = self.number(end, torch.int64)
        return op("logical_and", op("ge", index, low, dtype=torch.bool), op("lt", index, high, dtype=torch.bool))

    def _checked(self, index: TensorProxy, length: Int) -> Value:
        """An index with bad entries replaced by 0. They are reported after the kernel, since nvFuser checks none."""
        value = self.tensor(index, torch.int64)
        is_valid = self._within(value, 0, length)
        flag = self.builder.cast(is_valid, torch.int32)
        if index.ndim:
            flag = self.builder.call("min", torch.int32, 0, flag, list(range(index.ndim)))
        self.index_checks[flag] = None
        return self.builder.pointwise("where", is_valid, value, 0)

    @_rule()
    def take(self, a: TensorProxy, index: TensorProxy, dim: int) -> Value:
        flat = self._reshaped(self._checked(index, a.shape[dim]), index.shape, [index.numel()])
        taken = self.builder.call("index_select", a.dtype, a.ndim, self.tensor(a), flat, dim)
        return self._reshaped(taken, (*a.shape[:dim], index.numel(), *a.shape[dim + 1 :]), self.line.output.shape)

    @_rule()
    def take_along_axis(self, a: TensorProxy, index: TensorProxy, dim: int) -> Value:
        is_whole = all(axis == dim or known_equal(*sizes) for axis, sizes in enumerate(zip(a.shape, index.shape)))
        name = "take_along_axis" if is_whole else "gather"
        return self.result(name, self.tensor(a), self._checked(index, a.shape[dim]), dim)

    @_rule()
    def scatter(self, a: TensorProxy, dim: int, index: TensorProxy, source: TensorProxy) -> Value:
        return self.result("scatter", self.tensor(a), self._checked(index, a.shape[dim]), self.tensor(source), dim)

    @_rule(*_REDUCTIONS)
    def reduction(self, a: TensorProxy, dims: Sequence[int]) -> Value:
        if not dims:
            return self.values[a.name]
        name = self.line.sym.name
        wide = accumulation_dtype(a.dtype) if a.dtype.is_floating_point else torch.int64
        operand = self.tensor(a, wide)
        reduced = self.builder.call(_REDUCTIONS[name], wide, self.line.output.ndim, operand, sorted(dims))
        return self.builder.cast(reduced, a.dtype)

    @_rule()
    def var_mean(self, a: TensorProxy, dims: Sequence[int], *, correction: float) -> tuple[Value, ...]:
        wide = accumulation_dtype(a.dtype)
        arguments = self.tensor(a, wide), sorted(dims), int(correction)
        results = self.builder.call_for_pair("var_mean", wide, a.ndim - len(dims), *arguments)
        return tuple(self.builder.cast(result, a.dtype) for result in results)

    @_rule("matmul", "linear")
    def matmul(self, *operands: TensorProxy | None) -> Value:
        return self.result(self.line.sym.name, *map(self.tensor, tensors_among(operands)))

    @_rule("nv_sdpfa_fwd")
    def attention(self, *args: Any) -> tuple[Value, ...]:
        *tensors, dropout_p, is_causal, scale = args
        return self._attention("sdpfa_fwd", tensors, dropout_p=dropout_p, is_causal=is_causal, scale=scale)

    @_rule("nv_sdpfa_bwd")
    def attention_backward(self, *args: Any) -> tuple[Value, ...]:
        *tensors, seed, offset, dropout_p, is_causal, scale = args
        state = {"philox_seed": self.tensor(seed), "philox_offset": self.tensor(offset)}
        return self._attention("sdpfa_bwd", tensors, dropout_p=dropout_p, is_causal=is_causal, scale=scale, **state)

    def _attention(self, name: str, tensors: Sequence[TensorProxy], **options: Any) -> tuple[Value, ...]:
        results = [Value(out.dtype, out.ndim) for out in self.line.output]
        return self.builder.fresh_call(name, results, *map(self.tensor, tensors), **options).results

    @_rule()
    def copy_(self, source: TensorProxy, destination: TensorProxy) -> tuple[()]:
        self.writes.append((self.tensor(source), destination))
        return ()
