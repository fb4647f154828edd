"""Forward rules: each primitive's directional derivative. One that is not here has its grad rule transposed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from thunder_autodiff.function_transforms.tangents import UseGradRule
from thunder_autodiff.rulebook import Derivative, UseDecomposition, contributed_rule
from thunder_autodiff.rules.definition import POINTWISE_OPERATORS, RULES, Function
from thunder_autodiff.rules.functions import renamed
from thunder_core import (
    ForwardRule,
    Symbol,
    Tag,
    TensorProxy,
    Trace,
    current_builder,
    prune,
    put_grad,
    swap_proxies,
    tensors_among,
)
from thunder_prims import clang, prims
from thunder_prims.prims.definition import PRIMITIVES
from thunder_torch_ops import ops
from thunder_torch_ops.autograd_symbols import with_backward
from thunder_torch_ops.transform_symbols import differentiate_by, with_jvp

T = TensorProxy
Tangent = Callable[[Any], T | None]


def forward_rule(*symbols: Symbol) -> Callable[[Function], Function]:
    """Declare the rule of these symbols. It takes the symbol, and then what a `ForwardRule` does."""

    def declare(rule: Function) -> Function:
        RULES.extend(ForwardRule(symbol, functools.partial(rule, symbol)) for symbol in symbols)
        return rule

    return declare


def _or_zeros(tangent: Tangent, value: Any) -> Any:
    found = tangent(value)
    if found is not None:
        return found
    return clang.zeros_like(value) if isinstance(value, T) else 0


def _total(terms: Sequence[T | None]) -> T | None:
    present = tensors_among(terms)
    return functools.reduce(clang.add, present) if present else None


# Linear operators apply to the tangents as they do to the values.


@forward_rule(
    prims.broadcast_in_dim, prims.reshape, prims.transpose, prims.slice, prims.squeeze, prims.flip, prims.sum,
    prims.cumsum, prims.take, prims.take_along_axis, prims.neg, prims.conj, prims.real, prims.imag, prims.device_put,
    prims.convert_element_type,
)  # fmt: skip
def linear_in_first(symbol: Symbol, tangent: Tangent, out: T, a: T, *options: Any) -> Any:
    return symbol(tangent(a), *options)


@forward_rule(prims.restride, prims.assign, prims.with_history, prims.overwriting, differentiate_by)
def unchanged(symbol: Symbol, tangent: Tangent, out: T, a: T, *rest: Any) -> Any:
    return tangent(a)


@forward_rule(prims.add, prims.sub)
def add(symbol: Symbol, tangent: Tangent, out: T, a: Any, b: Any) -> Any:
    second = tangent(b)
    return _total([tangent(a), prims.neg(second) if symbol is prims.sub and second is not None else second])


@forward_rule(prims.where)
def where(symbol: Symbol, tangent: Tangent, out: T, condition: T, a: Any, b: Any) -> Any:
    return symbol(condition, _or_zeros(tangent, a), _or_zeros(tangent, b))


@forward_rule(prims.cat)
def cat(symbol: Symbol, tangent: Tangent, out: T, tensors: Sequence[T], dim: int) -> Any:
    return symbol([_or_zeros(tangent, tensor) for tensor in tensors], dim)


@forward_rule(prims.pad)
def pad(symbol: Symbol, tangent: Tangent, out: T, a: T, value: Any, padding: Any) -> Any:
    return symbol(tangent(a), 0.0, padding)


@forward_rule(prims.slice_scatter)
def slice_scatter(symbol: Symbol, tangent: Tangent, out: T, a: T, source: T, *bounds: Any) -> Any:
    return symbol(_or_zeros(tangent, a), _or_zeros(tangent, source), *bounds)


@forward_rule(prims.index_add, prims.index_copy, prims.scatter, prims.scatter_add)
def update(symbol: Symbol, tangent: Tangent, out: T, a: T, dim: int, index: T, source: T) -> Any:
    return symbol(_or_zeros(tangent, a), dim, index, _or_zeros(tangent, source))


@forward_rule(prims.index_put)
def index_put(symbol: Symbol, tangent: Tangent, out: T, a: T, indices: Any, values: T, accumulate: bool) -> Any:
    return symbol(_or_zeros(tangent, a), indices, _or_zeros(tangent, values), accumulate)


@forward_rule(with_backward)
def custom_backward(
    symbol: Symbol, tangent: Tangent, out: Any, backward: Trace, outputs: Any, *rest: Any, **_: Any
) -> Any:
    return list(map(tangent, outputs))


@forward_rule(with_jvp)
def custom_jvp(symbol: Symbol, tangent: Tangent, out: T, output: T, jvp: Trace, inputs: Any, captured: Any) -> Any:
    """Record the traced `jvp` of an `autograd.Function`, on this call's values."""
    if all(tangent(input) is None for input in inputs):
        return None
    current_builder().grad_enabled = True
    tangents = [_or_zeros(tangent, input) for input in inputs]
    bindings = dict(zip((arg.name for arg in jvp.args), (*captured, *tangents)))
    current_builder().extend(renamed(jvp.body, bindings))
    return swap_proxies(jvp.output, bindings)


# Products are linear in each factor.


def _product_rule(product: Callable[[Any, Any], T], tangent: Tangent, a: Any, b: Any) -> list[T | None]:
    first, second = tangent(a), tangent(b)
    return [None if first is None else product(first, b), None if second is None else product(a, second)]


@forward_rule(prims.mul, prims.matmul)
def product(symbol: Symbol, tangent: Tangent, out: T, a: Any, b: Any) -> Any:
    return _total(_product_rule(symbol, tangent, a, b))


@forward_rule(prims.linear, ops.convolution)
def affine(symbol: Symbol, tangent: Tangent, out: T, input: T, weight: T, bias: T | None, *options: Any) -> Any:
    terms = _product_rule(lambda a, b: symbol(a, b, None, *options), tangent, input, weight)
    if (shift := tangent(bias)) is not None:
        terms.append(shift if symbol is prims.linear else clang.reshape(shift, (-1, *[1] * (out.ndim - 2))))
    return _total(terms)


@forward_rule(ops.bernoulli)
def constant(symbol: Symbol, *args: Any, **kwargs: Any) -> None:
    return None


# Layers have grad rules only to save less, so their decompositions serve.


@forward_rule(
    ops.add, ops.pow, ops.softmax, ops.log_softmax, ops.layer_norm, ops.rms_norm, ops.group_norm, ops.instance_norm,
    ops.batch_norm_with_statistics, ops.cross_entropy, ops.scaled_dot_product_attention, ops.embedding, ops.split,
    ops.chunk, ops.unbind,
)  # fmt: skip
def decomposed(symbol: Symbol, *args: Any, **kwargs: Any) -> Any:
    raise UseDecomposition


_DECLARED = {rule.name for rule in RULES if isinstance(rule, ForwardRule)}
_POINTWISE = (*(symbol for symbol in PRIMITIVES.values() if Tag.POINTWISE in symbol.tags), *POINTWISE_OPERATORS)


@forward_rule(*(symbol for symbol in _POINTWISE if symbol.id not in _DECLARED))
def pointwise(symbol: Symbol, tangent: Tangent, out: T, *args: Any, **kwargs: Any) -> Any:
    """A real pointwise operator has a diagonal Jacobian, so its grad rule takes a tangent as it does a gradient."""
    rule = contributed_rule(symbol.id)
    if not isinstance(rule, Derivative) or any(t.dtype.is_complex for t in tensors_among((out, *args))):
        raise UseGradRule
    if tensors_among(kwargs.values()):
        raise UseGradRule
    terms = []
    for position, operand in enumerate(args):
        if (direction := tangent(operand)) is not None:
            variable = operand.replace(requires_grad=True)  # an object of its own, since an operand may come twice
            direction = clang.expand(clang.convert(direction, out.dtype), out.shape)
            with current_builder().recording() as lines:
                rule.backward(direction, out, *clang.with_item(args, position, variable), **kwargs)
            found = [line.args[1] for line in lines if line.sym is put_grad and line.args[0] is variable]
            current_builder().extend(prune(lines, found, keep=lambda line: Tag.CHECK in line.tags))
            terms += found
    return _total(terms)
