"""Writes the subprogram that computes some of a trace's values for a chunk of their rows.

A value is seen as a matrix. Its *width* is the size of its last axis or else 1, and its other axes are its rows. A
reshape therefore changes nothing. A slice of the rows is applied to the narrow operands, outside the subprogram.
"""

from __future__ import annotations

import inspect
from collections.abc import Container, Mapping
from typing import Any, cast

from thunder_core import (
    BoundSymbol,
    IntegerProxy,
    NumberProxy,
    Proxy,
    Size,
    SourceLocation,
    Tag,
    TensorProxy,
    Trace,
    current_builder,
)
from thunder_core.ir.proxies import number_proxy
from thunder_core.ir.sizes import Int, known_equal, known_same_shape
from thunder_core.pytree import tree_leaves, tree_map
from thunder_prims import clang, prims
from thunder_torch_ops import ops

Slices = tuple[BoundSymbol, ...]
"""The primitives that select a value's rows on the way to a result, in the order in which they apply."""

_ALONG_ROWS = ("softmax", "log_softmax", "sum", "mean", "amax", "amin", "argmax", "argmin", "logsumexp")
_PICKING = ("gather", "take_along_dim")
_BESIDE_POINTWISE = (prims.broadcast_in_dim, prims.detach, prims.restride, prims.full)


class NotByRows(Exception):
    """A line mixes rows, or is not known to keep them apart."""


def require(condition: object) -> None:
    if not condition:
        raise NotByRows


def arguments_of(line: BoundSymbol) -> dict[str, Any]:
    """A line's arguments by the names of its operator's parameters, with the defaults."""
    bound = inspect.signature(line.sym.meta).bind(*line.args, **line.kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def is_last_axis(dim: Any, tensor: TensorProxy) -> bool:
    dims = list(dim) if isinstance(dim, (tuple, list)) else [dim]
    return dims in ([-1], [tensor.ndim - 1])


def product_operands(line: BoundSymbol) -> tuple[Any, ...] | None:
    """The left operand and the others, if the line is rows times one matrix."""
    product, *others = line.leaves()
    if others and product.sym is prims.transpose:  # as `addmm` has it
        product, *others = others
    is_product = not others and product.sym in (prims.linear, prims.matmul) and product.args[1].ndim == 2
    return product.args if is_product and product.args[0].ndim > 1 else None


class RowProgram:
    """A subprogram under construction. What it needs of the outer trace is recorded there as it is asked for.

    `makers` has the lines of the outer values that are to be computed inside.
    """

    def __init__(self, makers: Mapping[str, BoundSymbol], wide: Container[str], example_rows: int) -> None:
        self.trace = Trace("for_rows")
        self.lines: list[BoundSymbol] = []
        self.rows: dict[Any, tuple[TensorProxy, TensorProxy]] = {}  # each outer matrix, with the argument for its chunk
        self.shared: dict[str, tuple[Proxy, Proxy]] = {}
        self._makers = makers
        self._wide = wide
        self._location: SourceLocation | None = None  # of the outer line that is being computed inside
        self._values: dict[tuple[str, Slices], TensorProxy] = {}
        with self.trace.recording():
            self.count = IntegerProxy("rows", example_rows, minimum=1)
        self.trace.args = (self.count,)

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Record a call in the subprogram."""
        with self.trace.recording() as lines:
            current_builder().location = self._location
            result = function(*args, **kwargs)
        self.lines += lines
        return result

    def finish(self, results: list[TensorProxy]) -> Trace:
        arguments = (inner for _, inner in (*self.rows.values(), *self.shared.values()))
        require(not self.trace.assumptions.conditions and not self.trace.assumptions.on_data)
        return self.trace.with_body(self.lines, results, args=(self.count, *arguments))

    def whole(self, value: Any) -> Any:
        """The subprogram's argument for a value that all rows share."""
        require(not isinstance(value, Size))
        if not isinstance(value, Proxy):
            return value
        require(value.name not in self._makers and isinstance(value, (TensorProxy, NumberProxy)))
        if value.name not in self.shared:
            with self.trace.recording():
                if isinstance(value, TensorProxy):
                    require(all(isinstance(size, int) for size in value.shape))
                    inner: Any = TensorProxy(value.name, like=value, requires_grad=value.requires_grad)
                else:
                    inner = number_proxy(cast(NumberProxy, value).value, value.name)
            self.shared[value.name] = value, inner
        return self.shared[value.name][1]

    def chunk(self, value: TensorProxy, width: Int, slices: Slices = ()) -> TensorProxy:
        """A chunk of a value's rows, as a matrix of this width."""
        require(isinstance(width, int))
        line = self._makers.get(value.name)
        if line is None:
            return self._argument(value, width, slices)
        if (value.name, slices) not in self._values:
            outer, self._location = self._location, line.location
            result = self._computed(line, width, slices)
            self._location = outer
            self._values[value.name, slices] = self.call(ops.detach, result) if Tag.NO_GRAD in line.marks else result
        result = self._values[value.name, slices]
        require(result.shape[1] == width)
        return result

    def _argument(self, value: TensorProxy, width: Int, slices: Slices) -> TensorProxy:
        key = value.name, width, slices
        if key not in self.rows:
            matrix = value
            for line in slices:
                source, starts, ends, steps = line.args
                rank = source.ndim - 1
                matrix = clang.reshape(matrix, (*source.shape[:rank], width))
                matrix = prims.slice(matrix, (*starts[:rank], 0), (*ends[:rank], width), (*steps[:rank], 1))
            matrix = clang.reshape(matrix, (matrix.numel() // width, width))
            with self.trace.recording():
                shape = self.count.as_size(), width
                inner = TensorProxy(value.name, like=value, shape=shape, requires_grad=value.requires_grad)
            self.rows[key] = matrix, inner
        return self.rows[key][1]

    def _computed(self, line: BoundSymbol, width: Int, slices: Slices) -> Any:
        require(isinstance(line.output, TensorProxy) and line.tags.isdisjoint((Tag.RANDOM, Tag.WRITE, Tag.OPAQUE)))
        leaves = list(line.leaves())
        if (operands := product_operands(line)) is not None:
            return self._product(line, operands, slices)
        if all(leaf.sym in (prims.reshape, prims.squeeze, prims.slice) for leaf in leaves):
            return self._rearranged(leaves, width, slices)
        if line.sym.name in _ALONG_ROWS + _PICKING and line.sym is getattr(ops, line.sym.name):
            return self._along_rows(line, slices)
        require(all(Tag.POINTWISE in leaf.tags or leaf.sym in _BESIDE_POINTWISE for leaf in leaves))
        require(not line.is_view or leaves[-1].sym is prims.detach)
        require(
            not any(isinstance(arg, (tuple, list)) for arg in (*line.args, *line.kwargs.values()))
        )  # such as a shape
        args, kwargs = tree_map(lambda arg: self.operand(arg, line.output, width, slices), (line.args, line.kwargs))
        result = self.call(line.sym, *args, **kwargs)
        require(known_same_shape(result.shape, (self.count.as_size(), width)))
        return result

    def operand(self, operand: Any, like: TensorProxy, width: Int, slices: Slices = ()) -> Any:
        """An operand that broadcasts to `like`, as one that broadcasts to a chunk of that."""
        if not isinstance(operand, TensorProxy) or (operand.ndim == 0 and operand.name not in self._makers):
            return self.whole(operand)
        require(operand.ndim > 0)
        own_width = 1 if width == 1 else operand.shape[-1]
        shape = like.shape if width == 1 else (*like.shape[:-1], own_width)
        if operand.name in self._makers:
            require(known_same_shape(operand.shape, shape))
        elif known_equal(operand.numel(), own_width):
            return self.whole(clang.reshape(operand, (1, own_width)))
        else:
            operand = clang.expand(operand, shape)
        return self.chunk(operand, own_width, slices)

    def _product(self, line: BoundSymbol, operands: tuple[Any, ...], slices: Slices) -> TensorProxy:
        *views, product = line.leaves()
        left, right, *bias = operands
        require(left.name not in self._wide)
        right = (
            self.call(views[0].sym, self.whole(views[0].args[0]), *views[0].args[1:]) if views else self.whole(right)
        )
        rows = self._argument(left, left.shape[-1], slices)
        require(left.name not in self._makers and isinstance(left.shape[-1], int))
        result: TensorProxy = self.call(product.sym, rows, right, *map(self.whole, bias))
        return result

    def _rearranged(self, leaves: list[BoundSymbol], width: Int, slices: Slices) -> TensorProxy:
        for leaf in reversed(leaves):
            source = leaf.args[0]
            if width != 1 or leaf.sym is prims.slice:
                require(source.ndim and leaf.output.ndim and source.shape[-1] == width == leaf.output.shape[-1])
            if leaf.sym is prims.slice:
                slices = leaf, *slices
        return self.chunk(leaves[0].args[0], width, slices)

    def _along_rows(self, line: BoundSymbol, slices: Slices) -> Any:
        named = arguments_of(line)
        input = named.pop("input")
        require(is_last_axis(named.pop("dim"), input) and not named.pop("aliases", None))
        require(not any(isinstance(option, Proxy) for option in tree_leaves(named)) or line.sym.name in _PICKING)
        if "keepdim" in named:
            named["keepdim"] = True
        for name in {"index", "indices"} & named.keys():
            require(known_same_shape(named[name].shape[:-1], input.shape[:-1]))
            named[name] = self.chunk(named[name], named[name].shape[-1], slices)
        return self.call(line.sym, self.chunk(input, input.shape[-1], slices), dim=-1, **named)
